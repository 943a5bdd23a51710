import json

import pytest

from secure_fl.config.reading import Reading
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.federation.resumed import from_agreed

PLAIN = {
    "classes": ["a", "b"],
    "image_size": [32, 32],
    "sites": [{"name": name, "data": "x"} for name in "abc"],
}
EVERY_SITE_SETTING = {
    "task": "classification",
    "cohorts": [["c", "a"], ["b"]],
    "allow_peer_visibility": True,
    "sites": [
        {
            "name": "a",
            "data": "x",
            "part": "1/2",
            "label_map": {0: "a", "x": "b"},
            "dp": {"epsilon": 2},
            "resources": {"cpus": 1},
        },
        {"name": "b", "data": "y", "fault": "noise", "shift": "blur"},
        {"name": "c", "data": "z"},
    ],
}


def study(**settings):
    return StudyConfig.model_validate(PLAIN | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        EVERY_SITE_SETTING,
        {"model": {"decoder": "shallow", "weights": "org/name"}, "dp": {"epsilon": 3}},
        {"model": {"encoder": "frozen", "decoder": None}, "fca": {"tailoring": 0}},
    ],
)
def test_the_hashed_settings_give_the_same_hash_when_read_back(settings):
    stored = json.loads(json.dumps(study(**settings).agreed()))
    assert from_agreed(stored).digest() == study(**settings).digest()


def test_the_hash_covers_every_setting_except_where_and_how_fast_a_study_runs():
    agreed = study().agreed()
    left_out = {"version", "engine", "deadlines", "resources", "tensorboard"}
    assert StudyConfig.model_fields.keys() - agreed.keys() == left_out
    own = {"data", "resources", *Reading.model_fields}
    assert SiteConfig.model_fields.keys() - agreed["sites"][0].keys() == own
    assert agreed["training"] == study().training.model_dump(mode="json")


def test_stating_a_default_keeps_the_hash():
    stated = study(rounds=20, training={"batch_size": 2, "augmentation": {"rotation": 25}})
    assert stated.digest() == study().digest() != study(training={"batch_size": 4}).digest()


def test_the_hash_does_not_depend_on_where_local_weights_lie():
    here, there = (study(model={"weights": path}).digest() for path in ("/x/y", "/z"))
    assert here == there != study().digest()
