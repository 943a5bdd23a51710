"""New kinds of sum need an entry in two tables, and no change to the wire or the coordinator."""

import numpy as np
import pytest

from secure_fl.audit.evidence import gather
from secure_fl.audit.verify import verify
from secure_fl.federation import programme, work
from secure_fl.federation.messages import Metrics
from secure_fl.federation.programme import SumKind
from secure_fl.jobs import site_job
from secure_fl.protocol.sums import Quantity, Turn
from secure_fl.protocol.wire import describe
from tests.federation.harness import DriverKilled, Rig, once, states
from tests.studies import tiny_study

STUDY = tiny_study(6, training={"steps": 1}, screening="none")
COUNTS = (Quantity("counts", 2, 1000, exact=True),)
NEW = [
    SumKind("census", lambda config: range(1), lambda *_: COUNTS, everyone=True),
    SumKind("tally", lambda config: range(1, 2), lambda *_: COUNTS),
    SumKind(
        "scores",
        lambda config: range(config.rounds, config.rounds + 1),
        lambda *_: (*COUNTS, Quantity("score", 1, 1.0)),
        everyone=True,
    ),
]
FIRST = len(programme.KINDS)
TURNS = {"census": Turn(0, FIRST), "tally": Turn(1, FIRST + 1), "scores": Turn(2, FIRST + 2)}


def counts(site):
    return np.array([1, 3 ** STUDY.site_names.index(site)], np.int32)


@pytest.fixture
def taken(monkeypatch):
    """By site and kind, every set of totals that a job was given."""
    taken = {}

    def make(training, gate, request):
        own = counts(training.learner.site.name)
        for name in request.names:
            gate.secure_sum(name, own if name == "counts" else own[1:] / 243)
        return work.Made()

    def take(training, request):
        totals = {name: vector.tolist() for name, vector in request.arrays.items()}
        taken.setdefault((training.learner.site.name, request.kind), []).append(totals)
        # Only a round of training has figures and a decision, so the gate must drop these.
        return work.Taken(accepted={0: True}, metrics=Metrics(loss=123.456))

    monkeypatch.setattr(programme, "KINDS", [*programme.KINDS, *NEW])
    for kind in NEW:
        monkeypatch.setitem(site_job.WORK, kind.name, site_job.SumWork(make, take))
    return taken


def assert_right_totals(taken, may_miss=False):
    everyone = sum(map(counts, STUDY.site_names)).tolist()
    for site in STUDY.site_names:
        # Of its own cohort a job gets the total of the other members.
        by_cohort = {
            f"{index}/counts": sum(counts(s) for s in cohort if s != site).tolist()
            for index, cohort in enumerate(STUDY.cohort_members)
        }
        mean = [pytest.approx(everyone[1] / 243 / 6, abs=1e-4)]
        expected = {
            "census": {"all/counts": everyone},
            "tally": by_cohort,
            "scores": {"all/counts": everyone, "all/score": mean},
        }
        for kind, totals in expected.items():
            first, *repeats = taken[site, kind]
            assert all(each == first for each in repeats)
            if may_miss and kind == "tally":
                assert first == {name: totals[name] for name in first}
                assert "1/counts" in first or site == "site-b"
            else:
                assert first == totals


@pytest.fixture(scope="module")
def usual_models(tmp_path_factory):
    return states(Rig(tmp_path_factory.mktemp("usual")).simulate(STUDY))


def test_new_sums_give_the_right_totals_over_the_same_wire(tmp_path, usual_models, taken):
    rig = Rig(tmp_path)
    assert states(rig.simulate(STUDY)) == usual_models
    assert_right_totals(taken)
    assert {len(each) for each in taken.values()} == {1}
    said = [describe(m) for each in rig.exchanges if each.party == "site-a" for m in each.parcel]
    kinds = [message.kind for message in said]
    assert set(kinds) == {"hello", "keys", "confirm", "position", "upload", "decision"}
    assert (kinds.count("upload"), kinds.count("decision")) == (5, 2)
    assert not any(b"123.456" in each.reply for each in rig.exchanges)
    verify(gather(tmp_path))


@pytest.mark.parametrize("kind", TURNS)
@pytest.mark.parametrize(
    ("fate", "step"),
    [("dies_after", "contribute"), ("dies_before", "merge"), ("kills_driver", "merge")],
)
def test_new_sums_survive_a_crash(tmp_path, usual_models, taken, kind, fate, step):
    meddle = once(fate, step, TURNS[kind].round, "site-b", slot=TURNS[kind].slot)
    try:
        summary = Rig(tmp_path, meddle).simulate(STUDY)
    except DriverKilled:
        summary = Rig(tmp_path).simulate(STUDY, resume=True)
    assert meddle.struck()
    assert states(summary) == usual_models
    # As with an update, a cohort's sum is not repeated for a site that missed it.
    assert_right_totals(taken, may_miss=kind == "tally")
