import math

import numpy as np
import pytest
from scipy import stats

from secure_fl.data.samples import IGNORED, Grid, Origin, Sample, Split
from secure_fl.evaluation import metrics
from secure_fl.evaluation.evaluate import score
from secure_fl.evaluation.examples import telling_images
from secure_fl.evaluation.images import (
    ClassificationEvaluation,
    FindingsScore,
    ImageScore,
    MultilabelEvaluation,
)
from secure_fl.tasks.measures import auc
from secure_fl.tasks.table import task_of
from tests.data.files import study

EMPTY = np.zeros((6, 8), np.uint8)
BOX = np.pad(np.ones((2, 2), np.uint8), ((1, 3), (1, 5)))


def scored(*patients, spacing=(2.0, 0.5), names=None, **settings):
    """Each patient is a list of (truth, prediction)."""
    pairs = [(str(number), *pair) for number, own in enumerate(patients) for pair in own]
    grid, positions = Grid((6, 8), (6, 8), spacing), iter(range(len(pairs)))
    split = Split(
        [Sample(EMPTY[None], truth) for _, truth, _ in pairs],
        tuple(tuple(next(positions) for _ in own) for own in patients),
        tuple(
            Origin(names[i] if names else "file", patient, grid, truth.copy)
            for i, (patient, truth, _) in enumerate(pairs)
        ),
    )
    return score(task_of(study(".", **settings)), split, (p for *_, p in pairs))


def test_perfect_missed_false_alarm_and_both_empty_follow_the_rule_and_all_count():
    evaluation = scored([(BOX, BOX)], [(BOX, EMPTY)], [(EMPTY, BOX)], [(EMPTY, EMPTY)])
    diagonal = math.hypot(12, 4)
    assert [p.dice[0] for p in evaluation.patients] == [1, 0, 0, 1]
    assert [p.hd95[0] for p in evaluation.patients] == pytest.approx([0, diagonal, diagonal, 0])
    summary, organ = evaluation.summary(), evaluation.by_class()["organ"]
    assert (summary["dice"], summary["hd95"]) == pytest.approx((0.5, diagonal / 2))
    assert [organ[name] for name in ("found", "missed", "false_alarm", "both_empty")] == [1] * 4


def test_hd95_is_in_millimetres_along_each_axis_or_says_that_it_is_in_pixels():
    down, across = ([(BOX, np.roll(BOX, 3, axis))] for axis in (0, 1))
    assert [p.hd95[0] for p in scored(down, across).patients] == [6.0, 1.5]
    summary = scored(down, spacing=None).summary()
    assert (summary["hd95"], summary["hd95_unit"], summary["hd95_interval"]) == (3, "pixels", None)


def test_a_patient_counts_once_and_empty_slices_do_not_flatter_them():
    half = np.roll(BOX, 1, 1)
    evaluation = scored([(BOX, half)] + [(EMPTY, EMPTY)] * 9, [(BOX, BOX)])
    assert evaluation.score == 0.75
    assert evaluation.patients[0].hd95 == [0.5]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spacing", [(0.7, 1.3), (0.7, 0.9, 3.0)])
def test_dice_and_hd95_agree_with_monai(spacing):
    import monai
    import torch

    a, b = np.random.default_rng(0).random((2, *(14,) * len(spacing))) < 0.6
    b[:5] = False
    tensors = [torch.from_numpy(mask[None, None]) for mask in (a, b)]
    distance = monai.metrics.compute_hausdorff_distance(
        *tensors, True, percentile=95, spacing=spacing
    )
    assert metrics.hd95(a, b, spacing) == pytest.approx(float(distance), rel=1e-5)
    both, *each = metrics.overlap(a, b)
    assert 2 * both / sum(each) == pytest.approx(float(monai.metrics.compute_dice(*tensors)))


def test_auc_counts_ties_as_mann_and_whitney_do():
    rng = np.random.default_rng(0)
    truth, probabilities = rng.integers(3, size=60), rng.random((60, 3)).round(1)
    ours, others = probabilities[truth == 1, 1], probabilities[truth != 1, 1]
    expected = stats.mannwhitneyu(ours, others).statistic / (len(ours) * len(others))
    own = truth[:, None] == np.arange(3)
    assert auc(own, ~own, probabilities)[1] == pytest.approx(expected)


def test_intervals_match_references_and_repeated_images_do_not_narrow_them():
    reference = stats.binomtest(11, 11).proportion_ci(method="wilson")
    assert metrics.wilson(1.0, 11) == pytest.approx(reference, abs=1e-6)
    values = np.random.default_rng(0).normal(size=200)

    def interval(copies):
        repeated, patients = values.repeat(copies), np.arange(200).repeat(copies)
        return metrics.bootstrap(lambda rows: repeated[rows].mean(1), patients)

    usual = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert interval(1) == pytest.approx(usual, abs=0.02)
    assert interval(5) == pytest.approx(interval(1))


def classified(site, *pairs):
    images = (
        ImageScore(f"{site}{i}", "f", t, np.eye(3)[p].tolist()) for i, (t, p) in enumerate(pairs)
    )
    return ClassificationEvaluation(("a", "b", "c"), tuple(images))


def test_balanced_accuracy_weighs_the_classes_that_occur_alike():
    common, both = classified("x", *[(0, 0)] * 9), classified("x", *[(0, 0)] * 9, (1, 0))
    assert common.summary()["auc"] is None
    summary = both.summary()
    assert (summary["accuracy"], summary["balanced_accuracy"], summary["auc"]) == (0.9, 0.5, 0.5)
    assert both.by_class()["b"]["predicted_as"] == {"a": 1, "b": 0, "c": 0}


def test_sensitivity_and_precision_count_only_patients_who_have_or_get_the_structure():
    wide = BOX | np.roll(BOX, 2, 1)
    evaluation = scored([(BOX, wide)], [(BOX, EMPTY)], [(EMPTY, BOX)], [(EMPTY, EMPTY)])
    assert [p.sensitivity[0] for p in evaluation.patients] == [1, 0, None, None]
    assert [p.precision[0] for p in evaluation.patients] == [0.5, None, 0, None]
    assert (evaluation.summary()["sensitivity"], evaluation.summary()["precision"]) == (0.5, 0.25)
    assert scored([(EMPTY, EMPTY)]).summary()["sensitivity"] is None


def test_lesions_are_counted_whatever_their_size():
    truth, predicted = BOX.copy(), np.roll(BOX, 1, 0)
    truth[5, 7] = truth[4, 6] = predicted[0, 7] = predicted[5, 4] = 1
    evaluation = scored([(truth, predicted)], [(BOX, BOX)])
    organ = evaluation.by_class()["organ"]
    counts = ("lesions", "lesions_found", "predicted_lesions", "false_lesions")
    assert [organ[name] for name in counts] == [3, 2, 4, 2]
    summary = evaluation.summary()
    assert (summary["lesion_sensitivity"], summary["lesion_precision"]) == pytest.approx(
        (2 / 3, 0.5)
    )


def test_what_is_predicted_under_an_ignored_value_counts_for_nothing():
    truth = np.where(np.arange(8) > 4, IGNORED, BOX).astype(np.uint8)
    assert scored([(truth, BOX | np.roll(BOX, 4, 1))]).summary() == scored([(BOX, BOX)]).summary()


def test_specks_in_empty_slices_do_not_swamp_hd95():
    speck = np.pad(np.ones((1, 1), np.uint8), ((0, 5), (0, 7)))
    (patient,) = scored([(BOX, np.roll(BOX, 1, 1))] + [(EMPTY, speck)] * 9).patients
    assert (patient.hd95, patient.false_lesions) == ([0.5], [9])


def test_slices_are_scored_as_the_volume_that_their_names_spell():
    slices = [(BOX, BOX), (EMPTY, EMPTY), (BOX, EMPTY), (EMPTY, EMPTY)]
    names = ["s9", "s11", "s10", "s8"]
    volume = {"evaluation": {"slices_as_volume": True, "slice_spacing": 3}}
    (patient,) = scored(slices, names=names, **volume).patients
    assert (patient.hd95, patient.lesions, patient.lesions_found) == ([3], [1], [1])
    assert patient.dice == scored(slices).patients[0].dice


def test_examples_show_the_slices_and_patients_that_hold_the_structure():
    masks = [EMPTY] * 8 + [BOX, BOX | np.roll(BOX, 3, 1), EMPTY]
    split = Split([Sample(EMPTY[None], mask) for mask in masks], (*zip(range(7)), (7, 8, 9, 10)))
    assert telling_images(task_of(study(".")), split) == [9, 0, 1, 2, 3, 4]


def test_each_finding_has_its_own_figures_over_the_images_where_it_is_known():
    labels = [[1, None], [1, 0], [0, 1], [0, 0]]
    chances = [[0.9, 0.99], [0.4, 0.2], [0.6, 0.7], [0.1, 0.1]]
    images = tuple(
        FindingsScore(str(i), "f", *row) for i, row in enumerate(zip(labels, chances, strict=True))
    )
    evaluation = MultilabelEvaluation(("a", "b"), ("a", "b"), images)
    assert evaluation.summary()["auc_by_class"] == {"a": 0.75, "b": 1}
    first, second = evaluation.by_class().values()
    assert (first["sensitivity"], first["specificity"], first["precision"]) == (0.5, 0.5, 0.5)
    assert (second["present"], second["absent"], second["precision"]) == (1, 2, 1)


def test_an_interval_resamples_patients_with_unequal_numbers_of_images():
    right = [ImageScore("many", str(i), 0, [0.9, 0.1]) for i in range(3)]
    evaluation = ClassificationEvaluation(("a", "b"), (*right, ImageScore("one", "f", 0, [0, 1])))
    summary = evaluation.summary()
    assert (summary["balanced_accuracy"], summary["balanced_accuracy_interval"]) == (0.75, [0, 1])
    swapped = ClassificationEvaluation(("a", "b"), evaluation.images[::-1])
    assert swapped.summary() == summary


def test_two_spellings_of_an_id_are_one_patient_in_the_intervals():
    grid, label = Grid((6, 8), (6, 8), None), np.array(1, np.uint8)
    origins = tuple(Origin(f"{n}.png", spelt, grid, None) for n, spelt in enumerate(("7", "007")))
    split = Split([Sample(EMPTY[None], label)] * 2, ((0, 1),), origins)
    evaluation = score(task_of(study(".", task="classification")), split, iter(np.eye(2)[[1, 1]]))
    assert [image.patient for image in evaluation.images] == ["7", "7"]
    assert evaluation.summary()["accuracy_interval"] == list(metrics.wilson(1, 1))
