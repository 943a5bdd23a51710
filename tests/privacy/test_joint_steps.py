"""Whole studies in which every step is a noised secure sum."""

import json
import math

import numpy as np
import pytest

from secure_fl.audit.evidence import gather
from secure_fl.audit.verify import verify
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.protocol.session import Session
from secure_fl.protocol.sums import STEP_SLOTS
from secure_fl.reports.plan import plan
from secure_fl.storage.checkpoints import Checkpoints
from secure_fl.storage.metrics import read_metrics
from secure_fl.training.descent import Descent
from secure_fl.training.joint import JointLearner
from tests.federation.harness import DriverKilled, Rig, once
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 2, "sample_rate": 1}
SHARED = DP | {"noise": "shared"}
SECOND = STEP_SLOTS[1]


def weights(rig, site):
    stored = Checkpoints(rig.site(site))
    arrays = stored.read(stored.rounds()[-1]).arrays
    return np.concatenate([a.ravel() for n, a in sorted(arrays.items()) if n.startswith("model/")])


def ledger(rig, site):
    return read_ledger(rig.site(site) / "ledger")


def reasons(rig, site):
    return [{v.cohort: v.reason for v in each.decisions} for each in read_metrics(rig.site(site))]


def hold_one_model(rig, sites):
    return all(np.array_equal(weights(rig, site), weights(rig, sites[0])) for site in sites)


@pytest.mark.parametrize(("dp", "shares"), [(DP, 1), (SHARED, 3)])
def test_all_sites_end_with_one_model_and_spend_their_budget(tmp_path, dp, shares):
    config = tiny_study(5, dp=dp, at={4: {"role": "test_only"}}, global_model=True)
    rig = Rig(tmp_path, learners=None)
    summary = rig.simulate(config)
    assert hold_one_model(rig, config.site_names)
    for site in config.site_names[:4]:
        releases = ledger(rig, site).releases()
        assert [(each.count, each.shares) for each in releases] == [(2, shares)] * 2
        assert 7.9 < summary.sites[site].epsilon == epsilon(releases, 1e-5) <= 8
        assert reasons(rig, site) == [{0: "in_step"}] * 2
        assert (rig.site(site) / "global").is_dir()
        assert not list(rig.site(site).glob("gradient*"))
    # The simulation reads the scores from the sites' folders. No site has sent any.
    assert all("dice" in site.metrics for site in summary.sites.values())
    assert "dice" in json.loads((tmp_path / "summary.json").read_text())["sites"]["site-a"]
    said = [json.loads(each.reply).get("metrics") or {} for each in rig.exchanges]
    assert {key for each in said for key in each if each[key] is not None} == {"epsilon"}
    audit, planned = verify(gather(tmp_path)), plan(config, tmp_path / "plan")
    assert [check.problems for check in audit.checks if check.problems] == []
    assert not [row for row in audit.planned_and_actual if row.differs]
    alone = audit.sites["site-a"].spending.epsilon_alone
    assert alone == planned.budgets[0].epsilon_alone
    if shares > 1:
        assert alone == epsilon(releases, 1e-5, alone=True) > 15
        cards = [(rig.site("site-a") / f / "README.md").read_text() for f in ("model", "global")]
        for text in (*cards, str(audit.who_could_learn), str(planned.who_could_learn)):
            assert f"If all the others do, epsilon is {math.ceil(100 * alone) / 100:g}." in text


@pytest.mark.parametrize(("dp", "variances"), [(DP, 4), (SHARED | {"colluders": 2}, 2)])
def test_patients_count_equally_and_the_total_has_the_planned_noise(
    tmp_path, monkeypatch, dp, variances
):
    applied, given, apply = [], {}, Descent.apply

    def each_patient_pulls_the_same_way(self, drawn):
        total = np.zeros(len(self._trainer.parameters.initial))
        total[0] = len(drawn) * 0.099 * (1 if len(drawn) > 20 else -1)
        given[len(drawn)] = total[0]
        return total

    def watched(self, mean, deviation, step):
        applied.append((mean, deviation))
        apply(self, mean, deviation, step)

    monkeypatch.setattr(Descent, "clipped_sum", each_patient_pulls_the_same_way)
    monkeypatch.setattr(Descent, "apply", watched)
    sizes = {index: {"data": f"phantom:{index}:{n}"} for index, n in enumerate((90, 5, 7, 10))}
    rig = Rig(tmp_path)
    rig.simulate(tiny_study(4, at=sizes, rounds=1, dp=dp | {"epsilon": 1000, "clip_norm": 0.1}))
    mean, deviation = applied[-1]
    patients, multiplier = sum(given), ledger(rig, "site-a").releases()[0].noise_multiplier
    assert mean[0] == pytest.approx(sum(given.values()) / patients, rel=0.05)
    assert deviation == pytest.approx(0.1 * multiplier * variances**0.5 / patients, rel=0.05)
    assert mean[1:].std() == pytest.approx(deviation, rel=0.15)


@pytest.mark.parametrize("fault", ["sign_flip", "noise", "random", "nan"])
def test_no_honest_site_takes_in_a_broken_sum(tmp_path, monkeypatch, fault):
    taken, step = [], JointLearner.step

    def watched(self, index, sums):
        step(self, index, sums)
        taken.append(set(self._course.counts))

    monkeypatch.setattr(JointLearner, "step", watched)
    config, rig = (
        tiny_study(6, patients=4, rounds=1, dp=DP, at={0: {"fault": fault}}),
        Rig(tmp_path),
    )
    rig.simulate(config)
    assert len(taken) == 6 * 2
    assert all(each == {"1/3"} for each in taken)
    assert hold_one_model(rig, config.site_names[1:])
    for site in config.site_names[1:]:
        assert reasons(rig, site) == [{0: "other_model", 1: "in_step"}]


def test_a_sum_beyond_clipping_and_noise_is_rejected(tmp_path, monkeypatch):
    gradient = JointLearner.gradient

    def unclipped(self, step):
        values = gradient(self, step)
        values["gradient"][:-1] += 2**21 * (self.site.name == "site-a")
        return values

    monkeypatch.setattr(JointLearner, "gradient", unclipped)
    rig = Rig(tmp_path)
    rig.simulate(tiny_study(6, patients=4, dp=DP, rounds=1))
    assert reasons(rig, "site-b") == reasons(rig, "site-f") == [{0: "too_large", 1: "in_step"}]


@pytest.mark.parametrize(
    ("fate", "step"),
    [("dies_after", "contribute"), ("dies_before", "merge"), ("kills_driver", "merge")],
)
def test_a_step_that_is_repeated_has_the_same_noise_and_no_second_charge(
    tmp_path, monkeypatch, fate, step
):
    sent, contribute = {}, Session.contribute

    def watched(self, sum_, values):
        if "gradient" in values:
            sent.setdefault((self.name, sum_.turn), []).append(values["gradient"].tobytes())
        return contribute(self, sum_, values)

    monkeypatch.setattr(Session, "contribute", watched)
    config, meddle = tiny_study(dp=SHARED), once(fate, step, 1, "site-b", slot=SECOND)
    try:
        (rig := Rig(tmp_path, meddle)).simulate(config)
    except DriverKilled:
        Rig(tmp_path).simulate(config, resume=True)
    assert meddle.struck()
    assert len(sent["site-b", (1, SECOND)]) > 1
    assert len({each for repeats in sent.values() for each in repeats}) == len(sent) == 3 * 4
    assert hold_one_model(rig, config.site_names)
    assert [entry.round for entry in ledger(rig, "site-b").entries] == [1, 2]


@pytest.mark.parametrize("absent", [("site-d",), ("site-d", "site-e", "site-f")])
def test_sites_that_have_missed_steps_catch_up_and_spoil_nothing(tmp_path, absent):
    def meddle(exchange):
        begun = any(each.at("contribute", slot=None) for each in rig.exchanges)
        finished = sum(hasattr(event, "skipped") for event in rig.events)
        return "dies_before" if begun and finished < 2 and exchange.party in absent else None

    config, rig = tiny_study(6, dp=DP | {"epsilon": 100}, rounds=4), Rig(tmp_path, meddle)
    rig.simulate(config)
    assert rig.skipped == {1: (1,), 2: (1,), 3: (), 4: ()}
    assert "caught_up" in reasons(rig, "site-d")[0].values()
    assert reasons(rig, "site-a")[-1] == {0: "in_step", 1: "in_step"}
    assert set(reasons(rig, "site-d")[-1].values()) == {"in_step", "caught_up"}
    assert hold_one_model(rig, config.site_names[:3])
    apart = np.abs(weights(rig, "site-d") - weights(rig, "site-a")).max()
    assert apart < 1e-3


def test_after_an_extension_all_sites_still_take_the_same_steps(tmp_path, probe, monkeypatch):
    """The noise rises by another factor at site-a, and site-d, which only tests, has none."""
    monkeypatch.setattr("secure_fl.jobs.finish.keep_in_house", lambda *_: None)
    rig = Rig(tmp_path, learners=None)
    for rounds, usual, own in ((2, 3, 3), (3, 3.3, 5)):
        at = {0: {"dp": DP | {"epsilon": own}}, 3: {"role": "test_only"}}
        settings = {"model": probe, "image_size": [24, 24], "dp": DP | {"epsilon": usual}}
        rig.simulate(tiny_study(4, rounds=rounds, at=at, **settings), resume=rounds > 2)
    for site in ("site-b", "site-d"):
        assert np.array_equal(weights(rig, site), weights(rig, "site-a"))
        assert reasons(rig, site) == [{0: "in_step"}] * 3
