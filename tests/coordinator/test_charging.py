"""Under DP a round is charged once, whatever fails, and the operator is told what was lost."""

import pytest
import torch

from secure_fl.errors import RunError
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.summary import read_summary
from tests.federation.harness import QuickLearner, Rig, once
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 1, "method": "separate"}


def charged(rig, site):
    entries = read_ledger(rig.site(site) / "ledger").entries
    return [entry.round for entry in entries if entry.release.kind == "gradients"]


def short_of_memory(sites, rounds):
    class ShortOfMemory(QuickLearner):
        def train(self, round_):
            trained = super().train(round_)
            if self.site.name[-1] in sites and round_ in rounds:
                torch.empty(2**58)
            return trained

    return ShortOfMemory


def test_a_deadline_that_is_always_missed_costs_no_budget(tmp_path):
    config = tiny_study(dp=DP)
    rig = Rig(tmp_path, lambda exchange: "freezes" if exchange.at("contribute") else None)
    with pytest.raises(
        RunError, match=r"round 1 failed 3 times.*deadline.*No round is charged twice"
    ):
        rig.simulate(config)
    assert charged(rig, "site-a") == [1]
    rig = Rig(tmp_path)
    summary = rig.simulate(config, resume=True)
    assert (charged(rig, "site-a"), rig.skipped) == ([1, 2], {1: (), 2: ()})
    assert {(s.status, s.rounds, s.lost_rounds) for s in summary.sites.values()} == {
        ("finished", 2, 0)
    }


def test_a_round_that_fails_after_its_charge_stops_the_study_and_is_passed_over_on_resume(tmp_path):
    config, learners = tiny_study(rounds=3, dp=DP), short_of_memory("b", [2])
    with pytest.raises(
        RunError, match=r"site-b ran out of memory.*budget of 1 of the 3 rounds.*--resume"
    ):
        Rig(tmp_path, learners=learners).simulate(config)
    rig = Rig(tmp_path, learners=learners)
    rig.simulate(config, resume=True)
    assert rig.skipped == {2: (0,), 3: ()}
    assert "Round 2 gives no sum, since site-b cannot send" in rig.notices
    assert [charged(rig, site) for site in config.site_names] == [[1, 2, 3]] * 3
    assert [site.lost_rounds for site in read_summary(tmp_path).sites.values()] == [0, 1, 0]


def test_a_study_in_which_no_round_was_trained_fails_and_exports_nothing(tmp_path):
    config, learners = tiny_study(rounds=1, dp=DP), short_of_memory("abc", [1])
    with pytest.raises(RunError, match="lost the privacy budget"):
        Rig(tmp_path, learners=learners).simulate(config)
    rig = Rig(tmp_path)
    with pytest.raises(RunError, match="no round was trained"):
        rig.simulate(config, resume=True)
    assert not any(each.at("finish") for each in rig.exchanges)


def test_a_site_that_dies_after_its_last_merge_costs_nobody_a_round(tmp_path):
    rig = Rig(tmp_path, once("dies_after", "merge", 2, "site-b"))
    summary = rig.simulate(tiny_study(dp=DP))
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("finished", 2)}
    assert charged(rig, "site-b") == [1, 2]


def test_a_site_that_always_fails_stops_paying_while_another_cohort_goes_on(tmp_path):
    rig = Rig(tmp_path, learners=short_of_memory("a", range(9)))
    summary = rig.simulate(tiny_study(6, rounds=5, dp=DP, screening="none"))
    assert charged(rig, "site-a") == [1, 2, 3]
    assert [site.rounds for site in summary.sites.values()] == [0, 5, 5, 5, 5, 5]
    assert "site-a has lost the privacy budget of 3 of the 5 rounds" in rig.notices
