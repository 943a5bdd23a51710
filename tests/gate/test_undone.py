"""A site never contributes a value that its peers can predict."""

import numpy as np
import pytest

from secure_fl.errors import RunError
from secure_fl.protocol.wire import describe
from tests.federation.harness import QuickLearner, Rig, entries
from tests.studies import tiny_study


def failing_in(*rounds, how="nan"):
    class Failing(QuickLearner):
        def _fit(self, round_):
            if self.site.name != "site-a" or round_ not in rounds:
                return super()._fit(round_)
            if how == "nan":
                super()._fit(round_)
                self._parameters.write(self.weights() * np.float32("nan"))
            return None

    return Failing


def senders(rig, round_):
    sent = (m for e in rig.exchanges if e.at("contribute", round_) for m in e.parcel)
    return {describe(message).sender for message in sent}


@pytest.mark.parametrize(
    ("how", "dp"),
    [("nan", None), ("still", None), ("nan", {"epsilon": 8, "steps": 1, "method": "separate"})],
)
def test_a_round_that_one_site_undid_gives_no_sum_and_the_study_goes_on(tmp_path, how, dp):
    rig = Rig(tmp_path, learners=failing_in(2, how=how))
    summary = rig.simulate(tiny_study(rounds=3, dp=dp))
    assert senders(rig, 2) == {"site-b", "site-c"}
    assert rig.skipped == {1: (), 2: (0,), 3: ()}
    assert "Round 2 gives no sum, since site-a undid" in rig.notices
    assert "tried again" not in rig.notices
    assert [line["reason"] for line in entries(rig.site("site-a"), "held_back")] == ["undone"]
    assert {site.rounds for site in summary.sites.values()} == {3}


def test_a_site_that_always_undoes_its_training_stops_the_study_by_name(tmp_path):
    rig = Rig(tmp_path, learners=failing_in(*range(1, 7)))
    with pytest.raises(RunError, match="can have no sum"):
        rig.simulate(tiny_study(rounds=6))
    assert not entries(rig.out / "aggregator", "sums")[-1]["summed"]
    assert rig.notices.count("since site-a undid") == 3


def test_its_cohort_still_merges_the_other_cohorts_sums(tmp_path):
    rig = Rig(tmp_path, learners=failing_in(1, 2))
    rig.simulate(tiny_study(6, screening="none"))
    assert rig.skipped == {1: (0,), 2: (0,)}
    for site in ("site-a", "site-b"):
        assert [line["accepted"] for line in entries(rig.site(site), "merged")] == [{"1": True}] * 2


def test_a_site_with_no_mate_to_expose_sends_its_last_model(tmp_path):
    rig = Rig(tmp_path, learners=failing_in(2))
    rig.simulate(tiny_study(2, cohort_size=1, allow_peer_visibility=True))
    assert rig.skipped == {1: (), 2: ()}


def test_under_absence_continue_the_others_go_on_without_it(tmp_path):
    rig = Rig(tmp_path, learners=failing_in(*range(1, 5)))
    rig.simulate(tiny_study(4, rounds=4, absence="continue"))
    assert rig.skipped == {1: (0,), 2: (0,), 3: (), 4: ()}
