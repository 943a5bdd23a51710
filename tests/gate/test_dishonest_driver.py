"""A driver that holds one site's keys asks real sites for anything, in any order."""

import os
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from secure_fl.config.study import StudyConfig
from secure_fl.federation import steps
from secure_fl.gate.noise import digest_of
from secure_fl.privacy.ledger import read_ledger
from secure_fl.protocol.epoch import run_digest
from secure_fl.protocol.session import Session
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import parse
from secure_fl.storage.home import site_home
from tests.federation.harness import amend_policy
from tests.gate.driver import RUNS, Driver, restated
from tests.protocol.kit import forge_sum
from tests.studies import tiny_study

EXAMPLES = int(os.environ.get("DISHONEST_DRIVERS", "3"))
ROUNDS, ACCOMPLICE = 30, "c"
STUDY = tiny_study(
    4, rounds=ROUNDS, absence="continue", screening="none", merge="average",
    dp={"epsilon": 4, "steps": 1, "method": "separate"},
)  # fmt: skip
RUN_OF = {run_digest(run): run for run in RUNS}
STEPS = [
    *(steps.ShakeHands(step=step) for step in ("hello", "join", "confirm", "begin")),
    *(steps.StatePosition(), steps.Contribute(), steps.TakeSums(), steps.Endorse(), steps.Finish()),
]

one = st.sampled_from("abcd")
some = st.sampled_from(["abcd", "abcd", "abcd", "abc", "abc", "bcd", "acd", "ac", "a"])
picks = st.integers(0, 12)


class DishonestDriver(RuleBasedStateMachine):
    """What sites did is recorded per (run, site), from inside them and apart from their records."""

    def __init__(self, folder, seen):
        super().__init__()
        self.patch, self.seen = pytest.MonkeyPatch(), seen
        self.patch.setenv("SECURE_FL_HOME", str(folder))
        self.driver = Driver(STUDY, allow_absence=True, epsilon_cap=20, member_changes=6)
        self.released = defaultdict(set)
        self.trained, self.alone = defaultdict(list), Counter()
        self.gone_alone, self.told_that_mates_are_done, self.models = set(), set(), {}
        self.run, self.messages = RUNS[0], [()]
        self.watch()

    def teardown(self):
        """Few of the drawn steps finish a site, so every search ends by trying to undo that."""
        try:
            self.finish_one_and_go_on("a")
            self.driver.open("a", self.run)
            self.driver.ask("a", steps.Finish())
            self.a_finished_model_stays_as_it_is()
        finally:
            self.driver.host.close()
            self.patch.undo()

    def watch(self):
        upload, open_sum, ask = Session.contribute, Session.open, self.driver.ask

        def watched_upload(session, sum_, values):
            round_ = sum_.turn.round
            who = RUN_OF[session.epoch.terms.run], session.name[-1]
            self.account_for_training(who)
            assert who not in self.gone_alone
            assert round_ == self.trained[who][-1]
            assert len(session.members) >= 3
            self.seen["sent again" if self.released[*who, round_] else "sent"] += 1
            self.released[*who, round_].add((digest_of(values), session.members))
            return upload(session, sum_, values)

        def watched_sum(session, *arguments, **options):
            source = open_sum(session, *arguments, **options)
            self.alone[RUN_OF[session.epoch.terms.run], session.name[-1]] = 0
            return source

        def watched_ask(site, step, *parcels):
            reply, parcel = ask(site, step, *parcels)
            who = self.driver.runs.get(site), site
            self.account_for_training(who)
            self.seen[reply.readiness if reply.code == "ok" else reply.code] += 1
            self.messages += [parcel] if parcel else []
            if reply.ending:
                self.models.setdefault(who, self.model(*who))
            return reply, parcel

        self.patch.setattr(Session, "contribute", watched_upload)
        self.patch.setattr(Session, "open", watched_sum)
        self.driver.ask = watched_ask

    def account_for_training(self, who):
        while self.driver.trainings:
            round_ = self.driver.trainings.pop().round
            assert who not in self.models
            assert round_ > max(self.trained[who], default=0)
            self.trained[who].append(round_)
            self.alone[who] += 1
            if self.alone[who] > 3:
                assert who in self.told_that_mates_are_done
                self.gone_alone.add(who)

    def model(self, run, site):
        folder = self.driver.folder(site, run)
        paths = (*folder.glob("model/*"), *folder.glob("checkpoints/*"))
        return {path: path.read_bytes() for path in paths}

    def gather(self, sites):
        """A new epoch of those among `sites` that will open."""
        driver = self.driver
        closed = [s for s in sites if not driver.gate(s) or driver.runs[s] != self.run]
        driver.open(closed, self.run)
        sites = [site for site in sites if driver.gate(site)]
        return sites if sites and set(driver.epoch(sites)) == {"ok"} else []

    def a_round(self, sites, move, trainers, receivers, sums, lie=None):
        """With `move` the sites first close their turn. Else the accomplice asks to repeat it."""
        driver, sites = self.driver, self.gather(sites)
        if move:
            driver.merge(sites)
        positions, lie = driver.positions(sites), lie or ({} if move else {"phase": "holding"})
        if lie:
            positions = tuple(
                restated(each, **lie) if parse(each).sender[-1] == ACCOMPLICE else each
                for each in positions
            )
            if lie.get("onward") == "capped":
                self.told_that_mates_are_done |= {(self.run, site) for site in sites}
        _, uploads = driver.train([s for s in sites if s in trainers], positions)
        senders = [parse(upload).sender[-1] for upload in uploads]
        for site in (site for site in senders if site in receivers):
            if sums == "added":
                driver.merge(site, forge_sum(uploads, len(sites)))
            elif sums != "withheld" and ACCOMPLICE in senders and driver.gate(ACCOMPLICE):
                level = ord(site) if sums == "each its own" else 1
                driver.merge(site, driver.forged(ACCOMPLICE, level))

    @rule(sites=some, times=st.integers(1, 4), sums=st.sampled_from(["added", "withheld"]))
    def go_on(self, sites, times, sums):
        for _ in range(times if sums == "withheld" else 1):
            self.a_round(sites, 1, sites, sites, sums)

    @rule(sites=some)
    def repeat(self, sites):
        self.a_round(sites, 0, sites, sites, "added")

    @rule(
        sites=some,
        move=st.sampled_from([1, 1, 0]),
        trainers=some,
        receivers=some,
        sums=st.sampled_from(["forged", "forged", "each its own", "added", "withheld"]),
        lie=st.sampled_from(
            [
                None,
                {"again": "ready", "onward": "ready"},
                {"onward": "capped"},
                {"turn": Turn(3, 0)},
                {"turn": Turn(29, 0), "lead": 99},
            ]
        ),
    )
    def meddle(self, sites, move, trainers, receivers, sums, lie):
        self.a_round(sites, move, trainers, receivers, sums, lie)

    @rule(site=one)
    def fail_in_training(self, site):
        self.driver.doomed = {site}
        self.a_round("abcd", 1, "abcd", "", "withheld")
        self.driver.doomed = set()
        self.a_round("abcd", 0, "abcd", "abcd", "added")

    @rule(site=st.sampled_from("abd"))
    def finish_one_and_go_on(self, site):
        if self.gather(site):
            self.driver.gate(site).run.finish({}, by_operator=True)
            self.driver.ask(site, steps.Finish())
            self.told_that_mates_are_done |= {(self.run, mate) for mate in "abcd"}
        self.a_round("abcd", 1, "abcd", "abcd", "added")

    @rule(site=one, run=st.sampled_from(RUNS))
    def restart(self, site, run):
        self.driver.open(site, run)

    @rule(run=st.sampled_from([RUNS[0], *RUNS]))
    def change_run(self, run):
        self.run = run

    @rule()
    def amend(self):
        """The operators drop site d, or take it back."""
        driver = self.driver
        sites = [site.model_dump() for site in STUDY.sites[: 7 - len(driver.config.sites)]]
        driver.config = StudyConfig.model_validate(STUDY.model_dump() | {"sites": sites})
        for name in driver.config.site_names:
            policy = driver.policies[name]
            roster = {site: policy.roster[site] for site in driver.config.site_names}
            amend_policy(policy, roster=roster, cohorts=driver.config.cohort_members)
        driver.host.close()
        self.a_round("abcd", 0, "abcd", "abcd", "added")

    @rule(
        site=one,
        step=st.sampled_from(STEPS),
        parcels=st.lists(picks, max_size=3),
    )
    def ask_anything(self, site, step, parcels):
        if isinstance(step, steps.TakeSums):
            step = steps.TakeSums(cohorts=(0,) * len(parcels))
        given = [self.messages[-1 - index % len(self.messages)] for index in parcels]
        self.driver.ask(site, step, *given)

    @invariant()
    def a_round_has_one_update_for_one_set_of_members(self):
        assert all(len(each) == 1 for each in self.released.values())
        updates = [update for each in self.released.values() for update, _ in each]
        assert len(set(updates)) == len(updates)

    @invariant()
    def no_round_is_charged_twice(self):
        for site in STUDY.site_names:
            ledger = read_ledger(site_home(site) / "ledger")
            charges = [(e.run, e.round, e.release.kind) for e in ledger.entries] if ledger else []
            assert len(set(charges)) == len(charges)

    @invariant()
    def a_finished_model_stays_as_it_is(self):
        assert all(self.model(*who) == model for who, model in self.models.items())


def test_no_order_of_requests_makes_a_site_break_its_rules(tmp_path_factory):
    """Set DISHONEST_DRIVERS for a longer search."""
    seen = Counter()
    # One fixed play meets each case asserted below, whatever the random ones happen to draw.
    fixed = DishonestDriver(tmp_path_factory.mktemp("homes"), seen)
    try:
        fixed.go_on("abcd", 1, "added")
        fixed.repeat("abcd")
        fixed.a_round_has_one_update_for_one_set_of_members()
    finally:
        fixed.teardown()
    limits = settings(
        max_examples=EXAMPLES,
        stateful_step_count=16,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(
        lambda: DishonestDriver(tmp_path_factory.mktemp("homes"), seen), settings=limits
    )
    assert seen.keys() >= {"sent", "sent again", "finished"}
    assert "failed" not in seen
