"""Sites, the aggregator and the driver are killed at every step."""

import itertools
import os
import random
import signal
from collections import Counter
from typing import get_args

import pytest

from secure_fl.errors import RunError
from secure_fl.federation.aggregator_steps import AggregatorStep, OpenAggregator
from secure_fl.federation.steps import OpenSite, SiteStep
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.journal import read_journal
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.run_state import read_run_state
from tests.federation.harness import DriverKilled, Rig, entries, states
from tests.studies import tiny_study

# A global model rules out the vote, so no one study takes every step. The steps of results
# and of findings about labels are interrupted in their own tests.
STEPS = [
    step
    for kind in (OpenSite, *get_args(SiteStep), OpenAggregator, *get_args(AggregatorStep))
    for step in get_args(kind.model_fields["step"].annotation)
    if step not in ("endorse", "findings", "pool", "release")
]
IN_A_TURN = ["start_turn", "contribute", "add", "close_turn", "sum", "merge"]
EVERY_ROUND = ["position", *IN_A_TURN, "decisions"]
# Losing a party in one of these puts the vote off to a later round, which changes the result.
VOTING = [f"vote {step}" for step in IN_A_TURN]
BINARY = {"merge": "fca_binary", "fca": {"warmup_rounds": 1, "specificity": 0}, "rounds": 3}
PARTY_FATES = ["dies_before", "dies_after", "freezes"]


def step_of(exchange):
    step = exchange.request["step"]
    return f"vote {step}" if exchange.slot and step in IN_A_TURN else step


class Chaos:
    """Deals each of `fates` once at each of `steps`, in a seeded round and at a seeded site."""

    def __init__(self, steps, fates, seed=0):
        self.waiting = {step: list(fates) for step in steps}
        self._rng, self._begun = random.Random(seed), False
        self._rounds = {step: self._rng.choice([2, 3]) for step in steps if step in EVERY_ROUND}
        # A driver that died just before it stored round 2 never knows that round 3 is due.
        self._rounds["position"] = 2

    def __call__(self, exchange):
        step, round_ = step_of(exchange), exchange.round
        # Before the first round there is no run to lose.
        self._begun |= step == "contribute"
        if not (self._begun and self.waiting.get(step)) or round_ < self._rounds.get(step, 0):
            return None
        if exchange.party in ("site-a", "site-b") and self._rng.random() < 0.5:
            return None
        return self.waiting[step].pop()

    @property
    def spared(self):
        return [step for step, fates in self.waiting.items() if fates]


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("calm"))
    return rig, states(rig.simulate(tiny_study(**BINARY)))


def resume_until_finished(rig, config):
    for attempt in range(100):
        try:
            return rig.simulate(config, resume=attempt > 0)
        except DriverKilled:
            pass
        except RunError as error:
            assert "--resume" in str(error)
    raise AssertionError("the run never finished")


def assert_sound(rig, config):
    """No pad was used twice, and every journal verifies."""
    # Pads derive from the epoch and the turn; a tiny update has one part.
    uses = Counter((m.sender, m.epoch, m.round, m.slot) for m in rig.masked_messages())
    assert set(uses.values()) == {1}
    for folder in [rig.out / "aggregator", *map(rig.site, config.site_names)]:
        assert "finished" in {entry.event for entry in read_journal(folder)}


def test_the_study_under_test_takes_every_step(calm):
    assert set(map(step_of, calm[0].exchanges)) == {*STEPS, *VOTING}


@pytest.mark.parametrize("fate", ["kills_driver", *PARTY_FATES])
def test_deaths_at_every_step_leave_the_same_models_as_an_undisturbed_run(tmp_path, calm, fate):
    chaos = Chaos(STEPS + VOTING * (fate == "kills_driver"), [fate], fate)
    rig, config = Rig(tmp_path, chaos), tiny_study(**BINARY)
    assert states(resume_until_finished(rig, config)) == calm[1]
    assert not chaos.spared
    assert_sound(rig, config)
    for name in config.site_names:
        assert [each.round for each in read_metrics(rig.site(name))] == [1, 2, 3]


def test_deaths_during_the_vote_put_it_off_until_all_agree(tmp_path):
    chaos = Chaos(VOTING, ["dies_after", "dies_before"])
    rig, config = Rig(tmp_path, chaos), tiny_study(**BINARY | {"rounds": 10}, screening="none")
    resume_until_finished(rig, config)
    assert not chaos.spared
    assert_sound(rig, config)
    first, *others = (entries(rig.site(name), "mask_adopted") for name in config.site_names)
    assert len(first) == 1
    assert others == [first, first]


def test_whoever_dies_epsilon_never_falls_and_each_round_is_charged_once(tmp_path):
    chaos = Chaos(EVERY_ROUND, ["dies_after", "kills_driver"])
    config = tiny_study(rounds=5, dp={"epsilon": 8, "steps": 1}, screening="none")
    charges = {name: [] for name in config.site_names}

    def meddle(exchange):
        if exchange.at("contribute"):
            ledger = read_ledger(rig.site(exchange.party) / "ledger")
            charges[exchange.party].append(len(ledger.entries))
        return chaos(exchange)

    rig = Rig(tmp_path, meddle)
    summary = resume_until_finished(rig, config)
    assert not chaos.spared
    assert_sound(rig, config)
    for name, counts in charges.items():
        assert counts == sorted(counts)
        recorded = [each["epsilon"] for each in entries(rig.site(name), "dp")]
        assert recorded == sorted(recorded)
        releases = read_ledger(rig.site(name) / "ledger").releases()
        assert summary.sites[name].epsilon == epsilon(releases, 1e-5) <= 8
        assert summary.sites[name].status == "finished"
        assert sum(release.kind == "gradients" for release in releases) == config.rounds


def test_with_two_cohorts_a_run_goes_on_through_deaths_at_every_step(tmp_path):
    chaos = Chaos(STEPS + VOTING, ["dies_after"])
    rig, config = Rig(tmp_path, chaos), tiny_study(6, **BINARY | {"rounds": 9}, screening="none")
    assert resume_until_finished(rig, config).rounds_completed == 9
    assert not chaos.spared
    assert any(rig.skipped.values())
    assert_sound(rig, config)


@pytest.mark.parametrize("fate", ["dies_after", "kills_driver"])
def test_a_study_that_goes_on_without_sites_ends_through_deaths_at_every_step(tmp_path, fate):
    chaos = Chaos(STEPS, [fate], fate)
    config = tiny_study(4, rounds=5, absence="continue", screening="none")
    summary = resume_until_finished(rig := Rig(tmp_path, chaos), config)
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("finished", 5)}
    assert not chaos.spared
    assert_sound(rig, config)


@pytest.mark.parametrize("fate", ["dies_after", "kills_driver"])
def test_deaths_at_every_step_leave_every_site_the_last_rounds_global_model(tmp_path, fate):
    chaos = Chaos([*STEPS, "endorse"], [fate], fate)
    config = tiny_study(rounds=4, global_model=True, screening="none")
    resume_until_finished(rig := Rig(tmp_path, chaos, learners=None), config)
    assert not chaos.spared
    assert_sound(rig, config)
    for site in map(rig.site, config.site_names):
        assert entries(site, "global_model")[-1] == {"round": 4, "cohorts": [0]}
    assert len({path.read_bytes() for path in tmp_path.glob("sites/*/global/weights.*")}) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigkill_in_the_middle_of_writing_loses_nothing(tmp_path, calm):
    config, rng, stopped_after = tiny_study(**BINARY), random.Random(0), set()
    for attempt in itertools.count():
        writes = 105 + 10 * attempt + rng.randrange(40)
        if not (child := os.fork()):
            _run_until_killed(Rig(tmp_path), config, writes, resume=attempt > 0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            break
        assert status == -signal.SIGKILL
        stopped_after.add(read_run_state(tmp_path).completed)
    assert len(stopped_after) >= 2
    assert states(Rig(tmp_path).simulate(config, resume=True)) == calm[1]


def _run_until_killed(rig, config, writes, resume):
    count = itertools.count()

    def fsync(descriptor):
        if next(count) == writes:
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync
    try:
        rig.simulate(config, resume=resume)
        os._exit(0)
    finally:
        os._exit(1)
