import pytest
from pydantic import ValidationError

from secure_fl.config.learning import TrainingConfig
from secure_fl.config.load import dependent_defaults
from secure_fl.config.model import ModelConfig
from secure_fl.config.study import StudyConfig
from secure_fl.lab.comparison.methods import parse_methods
from tests.config.test_hash import PLAIN


def study(**settings):
    return StudyConfig.model_validate(PLAIN | settings)


def test_defaults_fill_in_only_what_the_study_leaves_open():
    found = study(training={"augmentation": {"rotation": 5}}, model=ModelConfig(width=8))
    assert (found.model.encoder, found.model.decoder, found.model.width) == (
        "adapted",
        "detailed",
        8,
    )
    augmentation = found.training.augmentation
    assert (augmentation.rotation, augmentation.views, augmentation.flip_axes) == (5, None, ())
    assert found.tailoring_rounds == 8
    chosen = " ".join(dependent_defaults(found))
    assert "model.encoder=adapted" in chosen
    assert "rotation" not in chosen
    assert found.model_dump(exclude_unset=True)["training"] == {"augmentation": {"rotation": 5}}


@pytest.mark.parametrize("version", [1, 2])
def test_a_version_changes_neither_the_settings_nor_the_hash(version):
    assert study(version=version) == study()
    assert study(version=version).digest() == study().digest()


@pytest.mark.parametrize(
    "dp",
    [
        {"dp": {"epsilon": 8}},
        {"sites": [*PLAIN["sites"], {"name": "d", "data": "x", "dp": {"epsilon": 8}}]},
    ],
)
def test_dp_at_any_site_keeps_the_frozen_model_and_trains_nothing_alone(dp):
    found = study(**dp)
    assert (found.model, found.training) == (ModelConfig(), TrainingConfig())
    assert (found.model.encoder, found.tailoring_rounds) == ("frozen", 0)
    with pytest.raises(ValidationError, match=r"fca\.tailoring: would train without DP"):
        study(**dp, fca={"tailoring": 0.1})


def test_dynunet_is_augmented_strongly_where_it_has_the_steps_and_slower_when_wide():
    def training(size, width=None, **settings):
        model = {"backbone": "dynunet", "width": width}
        return study(image_size=size, model=model, **settings).training

    strong, mild = study().training.augmentation, TrainingConfig().augmentation
    assert training([16, 16]).augmentation == strong
    assert training([16, 16, 16], training={"steps": 250}).augmentation == strong
    assert training([16, 16, 16]).augmentation == mild
    assert [training([16, 16], n).learning_rate for n in (2, None, 32)] == [0.01, 0.01, 0.0025]


def test_only_the_pixels_of_large_images_are_rounded():
    volumes = {"image_size": [16, 16, 16], "model": {"backbone": "unet"}}
    studies = study(**volumes), study(preprocessing={"fit": "patches"}), study()
    assert [each.preprocessing.bits for each in studies] == [16, 16, 32]


@pytest.mark.parametrize("bad", [{"model": 3}, {"training": {"augmentation": None}}, {"sites": 1}])
def test_a_malformed_section_is_still_a_validation_error(bad):
    with pytest.raises(ValidationError):
        study(**bad)


def test_a_compared_method_gets_the_defaults_that_fit_its_changes():
    unet, private = parse_methods(["study:model.backbone=unet", "study:dp.epsilon=8"], study())
    assert unet.config == study(model={"backbone": "unet"})
    assert private.config == study(dp={"epsilon": 8})
