"""What a study is said to take of a site's lifetime cap."""

import pytest

from secure_fl.privacy.budget import cap_share
from secure_fl.privacy.plan import site_plan
from tests.studies import tiny_study

DP = {"epsilon": 4, "steps": 1, "sample_rate": 1}


def test_a_later_release_is_priced_for_the_test_patients_whose_budget_it_uses():
    training = tiny_study(dp=DP, merge="average")
    fields = {"rounds": 0, "results": {"of_run": "20260312-091500-5f1c22d0"}}
    release = training.model_validate(training.model_dump() | fields)
    spent = site_plan(training, "site-a").releases_from(1)
    share = cap_share(release, "site-a", 8, spent)
    assert (share.before, share.after) == (0, pytest.approx(4, abs=0.02))
    assert "spends 50%" in share.sentence and "for test patients" in share.sentence
    assert not cap_share(release, "site-a", 3.5, spent).affordable
    assert "patients" not in cap_share(training, "site-a", 8, spent).sentence
