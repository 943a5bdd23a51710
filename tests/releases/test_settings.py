"""Release 0.2.0 wrote settings-0.2.0.json: some studies as it stored and hashed them."""

import json
from pathlib import Path

import pytest

from secure_fl.config.migration import in_full, old_hashes
from secure_fl.config.study import StudyConfig
from secure_fl.federation.resumed import from_agreed

STUDIES = json.loads(Path(__file__).with_name("settings-0.2.0.json").read_text())


def assert_holds(found, stored):
    """`found` may also have settings that were added later."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


@pytest.mark.parametrize("study", STUDIES)
def test_stored_settings_give_the_hashes_that_approved_them(study):
    assert sorted(old_hashes(study["stored"])) == study["hashes"]


@pytest.mark.parametrize("study", STUDIES)
def test_a_run_and_its_plan_keep_every_value_whatever_the_defaults_are_now(study):
    run = StudyConfig.model_validate(in_full(study["stored"]))
    stored = {key: value for key, value in study["stored"].items() if key != "version"}
    assert_holds(run.model_dump(mode="json", exclude_unset=True), stored)
    assert run.preprocessing.dicom_units == "stored"
    assert run.preprocessing.volume_axes == "patient"
    assert not run.training.augmentation.follow_spacing
    assert from_agreed(in_full(study["hashed"])).digest() == run.digest()
