"""An aggregator that drops, delays, duplicates, reorders, replays and alters messages."""

from collections import Counter, defaultdict
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from secure_fl.crypto import pads
from secure_fl.crypto.secret_key import SecretKey
from secure_fl.lab.benchmarks.crypto_study import BareStudy
from secure_fl.protocol.errors import LocalError, PeerError, ProtocolError, SumRejected
from secure_fl.protocol.sums import Quantity, Turn
from secure_fl.protocol.wire import parse
from tests.protocol.kit import (
    flip,
    forge_sum,
    is_exact,
    random_values,
    relabel,
    shift_sum,
    sum_of,
    update_of,
)

QUANTITIES = (*update_of(9, 2), Quantity("counts", 2, 100, exact=True))
SIZES = (3, 2)
# Taken modulo the length of a list, counting back from its newest entry.
picks = st.integers(0, 30)
bits = st.none() | st.integers(0, 2**20)


def pick(items, index):
    return items[-1 - index % len(items)]


class Adversary(RuleBasedStateMachine):
    def __init__(self, outcomes):
        super().__init__()
        self.outcomes, self.study = outcomes, BareStudy(*SIZES)
        self.hidden_by_pad, self.decryptions, self.halted = defaultdict(set), 0, set()
        self.uploads, self.sums, self.truth, self.handshake_messages = [], [], {}, []
        self.patch = pytest.MonkeyPatch()
        self.watch()
        self.round = 1
        self.enter(*self.study.open_epoch())

    def watch(self):
        uniform, decrypt = pads.uniform, SecretKey.decrypt

        def draw_pad(key, *rest):
            self.hidden_by_pad[self.uploading[-1], key].add(self.uploading)
            return uniform(key, *rest)

        def count_decryption(*arguments):
            self.decryptions += 1
            return decrypt(*arguments)

        self.patch.setattr(pads, "uniform", draw_pad)
        self.patch.setattr(SecretKey, "decrypt", count_decryption)

    def teardown(self):
        self.patch.undo()

    def enter(self, aggregator, sessions):
        self.aggregator, self.sessions = aggregator, sessions
        aggregator.begin(Turn(self.round, 0))
        self.collect(self.round)

    def collect(self, round_):
        self.fresh = []
        for session in self.sessions:
            self.ask(session, round_)

    def ask(self, session, round_):
        """The site has one set of values for each sum, which no other sum has."""
        self.uploading = session.epoch.id, round_, session.name
        values = self.truth.setdefault(self.uploading, random_values(QUANTITIES, len(self.truth)))
        with suppress(LocalError):
            (part,) = session.contribute(sum_of(round_, session.cohort, QUANTITIES), values)
            self.uploads.append(part)
            self.fresh.append(part)

    @rule()
    def next_round(self):
        self.round += 1
        self.enter(self.aggregator, self.sessions)

    @rule(site=picks, back=st.integers(0, 2))
    def ask_again(self, site, back):
        self.ask(pick(self.sessions, site), self.round - back)

    @rule(absent=st.sets(st.integers(0, 4), max_size=1))
    def restart_and_repeat_the_round(self, absent):
        present = [s for i, s in enumerate(self.study.roster.sites) if i not in absent]
        self.enter(*self.study.open_epoch(present))

    @rule(step=st.integers(0, 2), index=picks, bit=bits)
    def meddle_with_a_handshake(self, step, index, bit):
        """Swap one message for any earlier one, or alter it: no site may finish."""
        handshakes = [self.study.handshake(site) for site in self.study.roster.sites]

        def relay(number, messages):
            earlier = list(self.handshake_messages)
            self.handshake_messages += messages
            if number == step:
                replay = bit is None and earlier
                messages[-1] = pick(earlier, index) if replay else flip(messages[-1], bit or 0)
            return messages

        def answers(name, argument):
            for handshake in handshakes:
                with suppress(ProtocolError):
                    yield getattr(handshake, name)(argument)

        keys = relay(1, list(answers("join", relay(0, [h.hello for h in handshakes]))) or [b"none"])
        assert not list(answers("finish", relay(2, list(answers("confirm", keys)) or [b"none"])))

    @rule(order=st.permutations(range(5)), extra=st.lists(st.tuples(picks, bits), max_size=3))
    def add_in_any_order_among_stale_and_altered_uploads(self, order, extra):
        strays = [(pick(self.uploads, index), bit) for index, bit in extra]
        parts = [part if bit is None else flip(part, bit) for part, bit in strays]
        for part in parts + [pick(self.fresh, index) for index in order]:
            with suppress(PeerError):
                self.aggregator.add(part)
        for cohort, (total,) in self.aggregator.sums().items():
            self.sums.append(total)
            self.offer(pick(self.sessions, order[0]), cohort, total, honest=True)

    @rule(site=picks, cohort=st.integers(0, 1), members=st.lists(picks, min_size=1, max_size=4))
    def forge(self, site, cohort, members):
        header = {"epoch": self.aggregator.epoch.id, "turn": Turn(self.round, 0), "cohort": cohort}
        total = forge_sum([pick(self.uploads, index) for index in members], 3, **header)
        self.offer(pick(self.sessions, site), cohort, total)

    @rule(site=picks, index=picks, renamed=st.booleans(), bit=bits, shift=st.integers(0, 2))
    def replay_or_alter(self, site, index, renamed, bit, shift):
        if not self.sums:
            return
        total = pick(self.sums, index)
        cohort = parse(total).cohort
        if renamed:
            total = relabel(total, epoch=self.aggregator.epoch.id, turn=Turn(self.round, 0))
        total = shift_sum(total, 3, [shift]) if shift else total
        self.offer(pick(self.sessions, site), cohort, total if bit is None else flip(total, bit))

    def offer(self, session, cohort, total, honest=False):
        before, place = self.decryptions, (session.epoch.id, session.name)
        barred, members = place in self.halted, self.study.roster.cohorts[cohort]
        truth = {site: self.truth.get((session.epoch.id, self.round, site)) for site in members}
        own = truth.pop(session.name, None)
        try:
            opened = session.open(sum_of(self.round, cohort, QUANTITIES), [total], own, whole=False)
        except SumRejected:
            assert not honest
            self.halted.add(place)
            self.outcomes["rejected"] += 1
        except (PeerError, LocalError):
            assert self.decryptions == before
            self.outcomes["barred" if barred else "refused"] += 1
        else:
            found = opened.others if own else opened.whole
            assert is_exact(found, truth.values(), SIZES[cohort], QUANTITIES)
            self.outcomes["merged"] += 1
        assert not (barred and self.decryptions > before)

    @invariant()
    def no_pad_hides_two_sets_of_values(self):
        assert set(map(len, self.hidden_by_pad.values())) == {1}


def test_no_site_merges_a_wrong_sum_reuses_a_pad_or_decrypts_after_a_failed_tag():
    outcomes = Counter()
    # One fixed play meets every outcome, whatever the random ones happen to draw.
    fixed = Adversary(outcomes)
    try:
        fixed.add_in_any_order_among_stale_and_altered_uploads(order=range(5), extra=[])
        for renamed in (False, True, True):
            fixed.next_round()
            fixed.replay_or_alter(site=0, index=0, renamed=renamed, bit=None, shift=0)
    finally:
        fixed.teardown()
    limits = settings(max_examples=10, stateful_step_count=25)
    run_state_machine_as_test(lambda: Adversary(outcomes), settings=limits)
    assert set(outcomes) == {"merged", "rejected", "refused", "barred"}
