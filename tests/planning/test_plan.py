import hashlib
import math

import numpy as np
import pytest

from secure_fl.config.job_limits import beyond_any_limit
from secure_fl.errors import ConfigError
from secure_fl.planning.bins import CHANNELS, SENSITIVITY, UNIT, survey_length
from secure_fl.planning.complete import completed
from secure_fl.planning.plan import explained, plan_from, reasons
from secure_fl.planning.scales import SCALES, is_private
from secure_fl.planning.tally import Channel, tally
from tests.planning.kit import COHORTS, MRI, PICTURE, cohort, ct, image, total_of
from tests.studies import open_study

GPU = {"device": "gpu"}
DP = {"epsilon": 3}
THICK = image((200, 220, 10), (1.5, 1.5, 8))
THIN = image((160, 160, 120), (1, 1, 1.2))
X_RAY = image((900, 1200), channels=(PICTURE,))


def planned(images, **settings):
    study = open_study(**settings)
    images = images if isinstance(images, list) else [images] * 60
    return completed(study, plan_from(total_of(images, study), study))


def test_pictures_are_resized_in_proportion_for_a_pretrained_encoder():
    study = planned(X_RAY)
    assert (study.image_size, study.model.backbone) == ((96, 64), "resnet18")
    assert (study.preprocessing.fit, study.preprocessing.intensity) == ("resize", "auto")
    assert planned(X_RAY, planning=GPU).image_size == (1216, 896)


def test_a_thin_structure_keeps_its_pixels_in_a_larger_image_or_else_in_patches():
    vessels = planned(image((600, 600), thickness=4))
    assert (vessels.image_size, vessels.preprocessing.fit) == ((288, 288), "resize")
    assert planned(image((4000, 4000), thickness=4)).preprocessing.fit == "patches"


def test_thick_slices_are_2d_on_a_cpu_and_3d_on_a_gpu():
    cpu, gpu = planned(THICK), planned(THICK, planning=GPU)
    assert (cpu.model.backbone, cpu.preprocessing.spacing) == ("dynunet", (1.5, 1.5))
    assert (cpu.image_size, cpu.preprocessing.intensity) == ((224, 192), "auto")
    assert (gpu.model.backbone, gpu.preprocessing.spacing) == ("dynunet", (1.5, 1.5, 8))


def test_only_thin_grey_slices_are_stacked_with_their_neighbours():
    def stacked(images, **settings):
        return planned(images, planning={"dims": 2}, **settings).preprocessing.neighbours

    assert stacked(THIN)
    assert stacked(image(THIN.sides, THIN.spacing, (ct(),)), model={"backbone": "resnet18"})
    assert not stacked(THIN, preprocessing={"neighbours": False})
    assert not stacked(THIN, channels=1)
    assert not any(map(stacked, (THICK, X_RAY, image(THIN.sides, THIN.spacing, (MRI,) * 3))))


def test_a_cpu_coarsens_a_large_scan_only_as_far_as_its_thinnest_structure_allows():
    def spacing(thickness):
        scan = image((512, 512, 400), (0.8, 0.8, 1), thickness=thickness)
        return planned(scan).preprocessing.spacing

    assert spacing(2) == (0.8, 0.8, 1)
    assert 1 < spacing(5)[0] <= 2 < spacing(40)[0]


def test_one_patient_without_a_spacing_or_with_a_flat_image_is_still_served():
    assert planned([THIN] * 50 + [image(THIN.sides)]).preprocessing.spacing is None
    assert len(planned([THIN] * 50 + [X_RAY]).image_size) == 2


def test_ct_gets_the_window_of_the_pooled_foreground_and_other_channels_a_z_score():
    pet = Channel("SUV", 4.0)
    scans = [image(THIN.sides, THIN.spacing, (pet, ct(low, low + 200))) for low in (-100, 100)]
    study = planned(scans * 20)
    assert (study.channels, study.preprocessing.intensity) == (2, "zscore")
    assert study.preprocessing.windows == (None, (-100, 300))


def test_ct_slices_get_one_window_for_the_three_channels_of_the_network():
    study = planned(image(THICK.sides, THICK.spacing, (ct(),)))
    assert (study.input_channels, study.preprocessing.windows) == (3, ((-50, 200),))


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_images_without_masks_are_resized_as_a_whole(task):
    flat, volume = planned(X_RAY, task=task, planning=GPU), planned(THICK, task=task)
    assert (flat.image_size, flat.model.backbone) == ((384, 288), "resnet18")
    assert (volume.image_size, volume.model.backbone) == ((88, 96, 8), "unet")
    assert not (flat.preprocessing.patches or volume.preprocessing.patches)


def test_many_channels_get_a_network_that_takes_them():
    study = planned(image((256, 256), channels=(MRI,) * (CHANNELS + 4)))
    assert (study.input_channels, study.model.backbone) == (CHANNELS + 4, "dynunet")


def test_many_outputs_leave_room_for_a_smaller_patch():
    classes = [f"class-{index}" for index in range(120)]
    few = planned(THIN, planning=GPU, classes=classes, regions={"all": classes[1:]})
    assert math.prod(planned(THIN, planning=GPU, classes=classes).image_size) < math.prod(
        few.image_size
    )


def test_the_rest_adapts_to_what_the_study_states():
    usual = planned(THIN, planning=GPU)
    pixels = math.prod(usual.image_size)
    assert (
        math.prod(planned(THIN, planning=GPU, training={"batch_size": 8}).image_size) < pixels / 3
    )
    assert math.prod(planned(THIN, planning=GPU, model={"width": 16}).image_size) > pixels
    assert len(planned(THIN, model={"backbone": "resnet18"}).image_size) == 2
    assert len(planned(THIN, model={"encoder": "trained"}).image_size) == 2
    assert len(planned(THICK, model={"backbone": "segresnet"}).image_size) == 3
    assert len(planned(THICK, planning={"dims": 3}).image_size) == 3
    assert planned(THIN, preprocessing={"fit": "resize"}).preprocessing.spacing is None
    assert planned(THIN, preprocessing={"slices": "coronal"}).preprocessing.spacing == (1.2, 1)
    coarse = planned(THIN, preprocessing={"fit": "patches", "spacing": [4, 4, 4]})
    assert coarse.image_size == (40, 40, 32)
    assert planned(THIN, training={"epochs": 2}).training.steps is None
    scan = image(THIN.sides, THIN.spacing, (ct(),))
    assert planned(scan, preprocessing={"intensity": "auto"}).preprocessing.window is None


def test_less_time_gives_less_work_and_more_rounds_get_no_more_of_it():
    def work(**settings):
        study = planned(THIN, **settings)
        return math.prod(study.image_size) * study.training.steps * study.rounds

    assert work(planning={"hours": 0.1}) < work() / 5
    assert work(rounds=200) < 1.3 * work()


def test_limits_that_cannot_be_kept_are_named():
    study = open_study(training={"batch_size": 4096}, planning={"gigabytes": 2, "dims": 3})
    assert "beyond the limits" in reasons(total_of([THIN], study), study)["planning"]


def test_settings_that_contradict_each_other_are_a_config_error():
    study = open_study(preprocessing={"slices": "axial"}, planning={"dims": 2}, channels=2)
    study = study.model_copy(update={"task": "classification"})
    with pytest.raises(ConfigError, match="no plan suits"):
        plan_from(tally([], study), study)


def test_every_choice_has_a_reason():
    study = open_study()
    for key, _, reason in explained(total_of(cohort("abdominal CT"), study), study):
        assert reason.endswith("."), key


@pytest.mark.parametrize("dp", [None, DP])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"planning": {"device": "gpu", "gigabytes": 1024, "hours": 10_000}},
        {"task": "classification", "planning": {"gigabytes": 2, "hours": 0.01}},
        {"channel_names": ["CT", "PET"], "planning": {"dims": 3}},
        {"channels": 1, "preprocessing": {"fit": "patches"}},
    ],
)
def test_any_total_gives_a_valid_study(settings, dp):
    study, rng = open_study(dp=dp, **settings), np.random.default_rng(0)
    length, most = survey_length(2, is_private(study)), np.iinfo(np.int64).max
    totals = [np.full(length, value) for value in (0, -1, most, -most - 1)]
    totals += [
        rng.integers(-most, most, length) * (rng.random(length) < p) for p in (0.01, 0.1, 1) * 3
    ]
    for total in totals:
        assert not beyond_any_limit(completed(study, plan_from(total, study)))


def test_a_total_of_another_length_is_refused():
    with pytest.raises(ValueError, match="entries"):
        plan_from(np.zeros(3, np.int64), open_study())


def test_no_patient_moves_the_private_survey_by_more_than_its_sensitivity():
    study = open_study(dp=DP)
    for images in [X_RAY], [THICK, THIN, X_RAY] * 500, cohort("abdominal CT"):
        assert UNIT < np.linalg.norm(tally([images], study)) <= SENSITIVITY


def noised(images, study, deviation, seed):
    total = total_of(images, study)
    return total + np.random.default_rng(seed).normal(0, deviation * UNIT, len(total)).astype(int)


def test_a_noised_survey_finds_ct_among_enough_patients_and_never_invents_it():
    study = open_study(dp=DP)
    lung = image((512, 512, 300), (0.7, 0.7, 1), (ct(-950, -300),))
    for seed in range(20):
        plan = plan_from(noised([lung] * 300, study, 20, seed), study)
        assert plan.window == ((-1000, 400),)
        assert plan_from(noised([X_RAY] * 20, study, 60, seed), study).window is None


def test_under_dp_masks_are_learnt_in_2d_and_the_training_is_left_alone():
    study = planned(THIN, dp=DP)
    assert (study.image_size, study.preprocessing.fit) == ((96, 96), "resize")
    written = open_study(dp=DP, image_size=[96, 96])
    assert (study.model, study.training, study.dp) == (written.model, written.training, written.dp)


def test_a_bin_stands_for_a_value_that_lies_in_it():
    for scale in SCALES.values():
        assert all(scale.index(scale.value(index)) == index for index in range(0, 768, 7))


def test_plans_are_the_same_on_every_processor():
    """Change the hash only with the recipe: sites of one release must agree."""
    plans = []
    for planning in {}, GPU:
        study = open_study(planning=planning)
        plans += [plan_from(total_of(cohort(name), study), study) for name in COHORTS]
    text = "".join(plan.model_dump_json() for plan in plans)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "bfa3d5e86873dea4", text


@pytest.mark.parametrize("channels", [{"channels": 2}, {"channel_names": ["CT", "PET"]}])
def test_under_dp_only_the_surveyed_channel_gets_a_window(channels):
    study = planned(image(THIN.sides, THIN.spacing, (ct(), MRI)), dp=DP, **channels)
    assert study.preprocessing.windows == ((-200, 300), None)
