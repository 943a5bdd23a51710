import json

import pytest
from pydantic import ValidationError

from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.planning.complete import completed, unplanned
from tests.studies import open_study

PICTURES = Plan(image_size=(96, 96), backbone="resnet18")
PATCHES = Plan(image_size=(32, 32), fit="patches", backbone="unet", batch_size=8, steps=30)


def stored(config):
    return StudyConfig.model_validate(json.loads(config.model_dump_json()))


@pytest.mark.parametrize("plan", [PICTURES, PATCHES])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dp": {"epsilon": 3}},
        {"model": {"backbone": "resnet18"}, "training": {"augmentation": {"zoom": 0.1}}},
        {"regions": {"all": ["organ"]}, "channels": 1, "planning": {"device": "gpu"}},
    ],
)
def test_a_study_is_completed_alike_from_its_file_and_from_storage(settings, plan):
    study = open_study(**settings)
    full = completed(study, plan)
    assert (study.needs_survey, full.needs_survey, full.surveys) == (True, False, True)
    assert stored(study).digest() == study.digest() != full.digest()
    assert completed(stored(study), plan).digest() == full.digest()
    assert completed(stored(full), plan).digest() == full.digest()
    assert unplanned(stored(full)).digest() == study.digest()


def test_a_completed_study_gets_the_defaults_of_one_that_was_written_so():
    written = open_study(image_size=[96, 96]).model_dump(exclude={"planning"})
    assert completed(open_study(), PICTURES).model_dump(exclude={"planning"}) == written


def test_a_stated_default_wins_and_the_hash_says_so():
    study = open_study(preprocessing={"fit": "resize"}, training={"batch_size": 4})
    full = completed(stored(study), PATCHES)
    assert (full.preprocessing.fit, full.training.batch_size) == ("resize", 4)
    assert full.training.steps == 30
    assert study.digest() != open_study().digest()


def test_no_setting_that_was_approved_is_dropped_for_being_left_off_the_record():
    settings = open_study(model={"local": ["head.*"]}).model_dump()
    settings["planning"]["stated"] = []
    assert completed(StudyConfig.model_validate(settings), PICTURES).model.local == ("head.*",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": [8]}, "at least 2"),
        ({"image_size": [8, 8], "planning": {"device": "gpu"}}, "has no effect"),
        ({"planning": {"plan": {"image_size": [8, 8]}}}, "after the survey"),
        ({"planning": {"dims": 3}, "preprocessing": {"slices": "axial"}}, "only 2D"),
        ({"task": "classification", "preprocessing": {"fit": "patches"}}, "no class"),
    ],
)
def test_contradictions_are_refused_before_the_survey(settings, message):
    with pytest.raises(ValidationError, match=message):
        open_study(**settings)
