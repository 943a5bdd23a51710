import pytest
from pydantic import ValidationError

from secure_fl.config.defaults import describe
from secure_fl.config.model import ModelConfig
from secure_fl.config.study import StudyConfig
from secure_fl.lab.comparison.methods import parse_methods
from tests.config.test_hash import PLAIN


def study(**settings):
    return StudyConfig.model_validate(PLAIN | {"version": 2} | settings)


def test_version_2_fills_in_only_what_the_study_leaves_open():
    found = study(training={"augmentation": {"rotation": 5}}, model=ModelConfig(width=8))
    assert (found.model.encoder, found.model.decoder, found.model.width) == (
        "adapted",
        "detailed",
        8,
    )
    augmentation = found.training.augmentation
    assert (augmentation.rotation, augmentation.views, augmentation.flip_axes) == (5, None, ())
    assert found.tailoring_rounds == 8
    assert "model.encoder=adapted" in describe(found)
    assert "rotation" not in describe(found)


@pytest.mark.parametrize(
    "dp",
    [
        {"dp": {"epsilon": 8}},
        {"sites": [*PLAIN["sites"], {"name": "d", "data": "x", "dp": {"epsilon": 8}}]},
    ],
)
def test_dp_at_any_site_keeps_the_frozen_model_and_trains_nothing_alone(dp):
    assert study(**dp).model_dump() == study(**dp, version=1).model_dump() | {"version": 2}
    with pytest.raises(ValidationError, match=r"fca\.tailoring: would train without DP"):
        study(**dp, fca={"tailoring": 0.1})


def test_only_version_2_rounds_pixels_and_only_those_of_large_images():
    volumes = {"image_size": [16, 16, 16], "model": {"backbone": "unet"}}
    studies = study(**volumes), study(preprocessing={"fit": "patches"}), study()
    assert [each.preprocessing.bits for each in studies] == [16, 16, 32]
    assert study(**volumes, version=1).preprocessing.bits == 32


def test_version_1_is_told_of_version_2():
    assert study(version=1).model.encoder == "frozen"
    assert "`version: 2`" in describe(study(version=1))


@pytest.mark.parametrize("bad", [{"model": 3}, {"training": {"augmentation": None}}, {"sites": 1}])
def test_a_malformed_section_is_still_a_validation_error(bad):
    with pytest.raises(ValidationError):
        study(**bad)


def test_a_compared_method_gets_the_defaults_that_fit_its_changes():
    unet, private = parse_methods(["study:model.backbone=unet", "study:dp.epsilon=8"], study())
    assert unet.config == study(model={"backbone": "unet"})
    assert private.config == study(dp={"epsilon": 8})
    (newer,) = parse_methods(["study:version=2"], study(version=1))
    assert newer.config == study()
