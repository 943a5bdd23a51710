"""The hashes here were computed by release 0.1.0. Hospitals pin them, so never update one."""

import pytest

from secure_fl.config.study import StudyConfig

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
PINNED = {
    "9660cb9b91681f2ecdd5c14fc2983f44afada95dbe06b58b8d8c186af5bf4224": {},
    "6ac61503dd678b20e0858700cc94e194f63a03b655d6e140b0788c3df09fdda8": {
        "model": {"decoder": "shallow", "weights": "/x/y"},
        "dp": {"epsilon": 3},
    },
    "cae516b54528c11d08aab482f7f41987e488bae80c884f65af9f99813cb64456": EVERY_SITE_SETTING,
}


@pytest.mark.parametrize("digest", PINNED)
def test_a_version_1_study_keeps_its_hash_whether_or_not_it_names_the_version(digest):
    for version in ({}, {"version": 1}):
        assert StudyConfig.model_validate(PLAIN | PINNED[digest] | version).digest().hex() == digest


@pytest.mark.parametrize("digest", PINNED)
def test_version_2_has_a_hash_of_its_own_that_its_hashed_settings_give_again(digest):
    study = StudyConfig.model_validate(PLAIN | PINNED[digest] | {"version": 2})
    settings = study.agreed()
    settings["sites"] = [site | {"data": "elsewhere"} for site in settings["sites"]]
    assert StudyConfig.model_validate(settings).digest() == study.digest() != bytes.fromhex(digest)


def test_version_2_set_back_to_the_defaults_of_version_1_keeps_its_hash_when_read_back():
    old = {
        "model": {"encoder": "frozen", "decoder": None},
        "training": {"foreground_share": 0, "augmentation": {"gamma": 0}},
        "fca": {"tailoring": 0},
    }
    study = StudyConfig.model_validate(PLAIN | old | {"version": 2})
    settings = study.agreed() | {"sites": PLAIN["sites"]}
    assert StudyConfig.model_validate(settings) == study
    assert study.digest() != StudyConfig.model_validate(PLAIN | {"version": 2}).digest()
