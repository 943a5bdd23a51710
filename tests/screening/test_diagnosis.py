"""The second opinion on made-up predictions, in which the kind of fault is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from secure_fl.data.samples import IGNORED
from secure_fl.screening.diagnosis import TO_DOUBT, consensus, diagnose
from secure_fl.screening.doubts import Doubts
from secure_fl.screening.pooled import Pooled, Scatter, figures
from secure_fl.screening.reasons import Reason
from secure_fl.tasks.table import task_of
from secure_fl.training.readings import glimpse, reading_of
from secure_fl.update import Source, Update
from tests.studies import tiny_study

LEARNING = Pooled(matching=0.95, filled_edges=0, doubting=0)
THREE = ["background", "liver", "spleen"]


def blobs(shape, count=16, classes=2, seed=0):
    rng, masks = np.random.default_rng(seed), np.zeros((count, *shape), np.int64)
    for mask in masks:
        for value in range(1, classes):
            starts = [rng.integers(1, size - size // 3) for size in shape]
            mask[*(slice(a, a + size // 4) for a, size in zip(starts, shape, strict=True))] = value
    return masks


def read(seen, labels, confidence=5.0, **study):
    """A reading by a model that sees `seen`, with some noise."""
    per_pixel = "task" not in study
    shape = {"image_size": labels.shape[1:]} if per_pixel else {}
    config = tiny_study(**shape, **study)
    task = task_of(config, config.sites[0])
    if per_pixel:
        truth = task.holds[:, seen].swapaxes(0, 1)
    else:
        truth = np.eye(len(task.classes))[seen] if seen.ndim == 1 else seen
    logits = confidence * (truth - 0.5 + 0.2 * np.random.default_rng(1).normal(size=truth.shape))
    glimpses = glimpse(task, torch.tensor(logits), torch.tensor(labels.copy())).numpy()
    return reading_of(task, glimpses, range(len(labels)))


def verdict(reading, own=1.0, pooled=LEARNING):
    reason = diagnose(reading, lambda: own, pooled, TO_DOUBT)
    return reason and reason.kind


@pytest.mark.parametrize("shape", [(24, 24), (100, 100), (16, 16, 8)], ids=str)
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (None, lambda masks: masks),
        ("exchanged", lambda masks: np.array([0, 2, 1])[masks]),
        ("exchanged", lambda masks: (masks + 1) % 3),
        ("flipped", lambda masks: masks[..., ::-1]),
        ("transposed", lambda masks: masks.swapaxes(1, 2)),
        ("transposed", lambda masks: np.rot90(masks, axes=(1, 2))),
        ("shifted", lambda masks: np.roll(masks, masks.shape[1] // 8, 1)),
        ("unlearnable", lambda masks: np.roll(masks, 1, 0)),
    ],
)
def test_each_kind_of_wrong_mask_is_named(shape, kind, change):
    masks = blobs(shape, classes=3)
    own = 0.5 if kind == "unlearnable" else 1
    assert verdict(read(masks, change(masks), classes=THREE), own) == kind


def test_the_classes_that_are_exchanged_are_named_among_many():
    masks, names = blobs((32, 32), classes=6), ["background", *"abcde"]
    reading = read(masks, np.array([0, 1, 4, 3, 2, 5])[masks], classes=names)
    text = diagnose(reading, lambda: 1, None, TO_DOUBT).text
    assert "`b` is what they call `d`, and `d` is what they call `b`" in text


def test_inverted_masks_are_told_from_images_of_the_opposite_contrast():
    masks = blobs((24, 24))
    assert verdict(read(masks, 1 - masks), pooled=None) == "inverted"
    assert verdict(read(1 - masks, masks)) is None


def test_masks_that_fill_their_images_are_inverted_only_if_nobody_elses_do():
    masks = blobs((24, 24))
    useless, sound = read(0 * masks, 1 - masks), read(1 - masks, 1 - masks)
    assert verdict(useless) == "inverted"
    assert verdict(useless, pooled=Pooled(0.95, 1 / 3, 0)) is None
    assert verdict(sound) is None


def test_transposed_masks_are_named_by_a_model_that_has_the_contrast_wrong():
    masks = blobs((24, 24))
    assert verdict(read(1 - masks, masks.swapaxes(1, 2))) == "transposed"


def test_a_site_that_the_peers_model_fails_is_cleared_by_learning_its_own_data():
    lost = read(blobs((24, 24), seed=1), blobs((24, 24)))
    assert verdict(lost, own=0.9) is None
    assert verdict(lost, own=0.5) == "unlearnable"
    assert verdict(lost, own=0.5, pooled=Pooled(0.6, 0, 0)) is None
    assert verdict(lost, own=0.5, pooled=None) is None


def test_a_structure_that_lies_elsewhere_than_the_model_expects_is_no_shift():
    usual = np.zeros((16, 32, 32), np.int64)
    usual[:, 4:14, 4:14] = 1
    rng = np.random.default_rng(0)
    here = np.stack([ndimage.shift(each, rng.integers(4, 8, 2), order=0) for each in usual])
    assert verdict(read(usual, here)) is None


def test_few_patients_and_a_model_that_is_hardly_trained_accuse_nobody():
    masks = blobs((24, 24), classes=3)
    swapped = np.array([0, 2, 1])[masks]
    assert verdict(read(masks[:3], swapped[:3], classes=THREE)) is None
    assert verdict(read(masks, swapped, confidence=0.1, classes=THREE)) is None
    assert verdict(read(masks, 0 * masks, classes=THREE), own=0.5) is None


def test_ignored_pixels_regions_and_classes_that_a_site_leaves_out_are_understood():
    masks, regions = blobs((24, 24), classes=3), {"both": THREE[1:], "spleen": THREE[2:]}
    swapped, hidden = np.array([0, 2, 1])[masks], np.arange(24) > 15
    for study in ({}, {"regions": regions}):
        for labels, kind in ((masks, None), (swapped, "exchanged")):
            scribbled = np.where(hidden, IGNORED, labels)
            assert verdict(read(masks, scribbled, classes=THREE, **study)) == kind
    only_liver = {"classes": THREE, "at": {0: {"annotates": ["liver"]}}}
    assert verdict(read(masks, masks * (masks == 1), **only_liver)) is None
    assert verdict(read(masks, (masks == 1).swapaxes(1, 2) * 1, **only_liver)) == "transposed"


def test_wrong_classes_and_findings_of_whole_images_are_named():
    rng, study = np.random.default_rng(0), {"task": "classification", "classes": list("abc")}
    classes, findings = rng.integers(0, 3, 90), rng.integers(0, 2, (60, 3))
    assert verdict(read(classes, classes, **study)) is None
    assert verdict(read(classes, np.array([1, 0, 2])[classes], **study)) == "exchanged"
    assert verdict(read(classes[:9], np.array([1, 0, 2])[classes[:9]], **study)) is None
    assert verdict(read(classes, rng.permutation(classes), **study), own=0.5) == "unlearnable"
    study["task"] = "multilabel"
    assert verdict(read(findings, findings, **study)) is None
    assert verdict(read(findings, findings[:, [1, 0, 2]], **study)) == "exchanged"
    assert verdict(read(findings, findings ^ [0, 1, 0], **study)) == "negated"


def test_one_peer_model_that_bears_the_labels_out_outweighs_the_rest():
    masks = blobs((24, 24))
    agrees, differs = read(masks, masks), read(masks.swapaxes(1, 2), masks)
    useless = read(0 * masks, masks)

    def says(*opinions):
        found = consensus(opinions, lambda: 1, LEARNING, TO_DOUBT)
        return found and found[0].kind

    assert says((3, differs), (2, useless)) == "transposed"
    assert says((2, differs), (3, useless)) is None
    assert says((4, differs), (1, agrees)) is None


def test_a_doubt_must_last_and_a_clear_look_earns_a_rest():
    doubts, flipped, unlearnable = Doubts(), Reason("flipped"), Reason("unlearnable")
    looks = enumerate([flipped, None, flipped, unlearnable, unlearnable], 1)
    assert [doubts.after_look(n, each, True) for n, each in looks] == [None] * 4 + [flipped]
    assert doubts.next_look == 4


def test_one_number_from_each_peer_gives_a_sites_share_of_the_scatter():
    updates = np.random.default_rng(0).normal(0.3, 0.05, (4, 200)).astype(np.float32)
    updates[0] *= 2
    scatter, squares = Scatter([100, 100], 4.0), np.square(updates - updates.mean(0)).sum(1)
    for site, own in enumerate(updates):
        others = np.delete(updates, site, 0)
        total = sum(int(scatter.size(each)[0]) for each in others)
        peers = Source(0, 3, Update(others.mean(0), np.zeros(0)), total)
        assert scatter.share(own, [peers]) == pytest.approx(4 * squares[site] / squares.sum(), 1e-3)


@pytest.mark.parametrize(("images", "tenths"), [(2, 5), (6, 10)])
def test_a_site_with_two_patients_counts_in_the_yardstick_if_they_have_images_enough(
    images, tenths
):
    masks = blobs((24, 24), images)
    reading = replace(read(masks, masks), patients=np.arange(images) % 2)
    assert figures(reading, doubted=False)[1] == tenths
