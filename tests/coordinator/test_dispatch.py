"""Deadlines, on workers that run side by side under a clock that the test controls."""

import math
from types import SimpleNamespace

import pytest

from secure_fl.coordinator.dispatch import Dispatcher
from secure_fl.federation.messages import Reply, encode_reply
from secure_fl.federation.steps import Contribute
from secure_fl.federation.transport import Answer
from secure_fl.liveness import note_progress
from secure_fl.simulation.in_process import InProcess


class Timed:
    """Each party takes its stated time. Parties with the same first letter share a worker."""

    def __init__(self, reply=None, **durations):
        self.durations, self.now, self.restarted = durations, 0.0, []
        self.progress_until = {}
        self.reply = reply or encode_reply(Reply())
        self.dispatcher = Dispatcher(self, lambda: self.now)

    def ask_all(self, seconds):
        ask = Contribute()
        return [self.dispatcher.submit(party, ask, (), seconds, Reply) for party in self.durations]

    def outcomes(self, tickets, patience=math.inf):
        done = self.dispatcher.as_done(tickets, patience)
        return [(ticket.party, ticket.reply.code, self.now) for ticket in done]

    def worker(self, party):
        return party[0]

    def send(self, party, request, parcels):
        return self.now + self.durations[party], party

    def wait(self, calls, seconds):
        first = min(calls)
        self.now = min(max(first[0], self.now), self.now + seconds)
        return first if first[0] <= self.now else None

    def quiet_for(self, call):
        return max(0, self.now - self.progress_until.get(call[1], -math.inf))

    def answer(self, call):
        return Answer(self.reply, ())

    def restart(self, party):
        self.restarted.append(party)


def test_waiting_for_a_shared_worker_does_not_count_against_a_deadline():
    workers = Timed(a1=8, a2=8, b=9)
    assert workers.outcomes(workers.ask_all(10)) == [
        ("a1", "ok", 8),
        ("b", "ok", 9),
        ("a2", "ok", 16),
    ]


def test_a_frozen_party_is_given_up_at_its_deadline_and_holds_up_no_other_worker():
    workers = Timed(a1=math.inf, a2=1, b=2)
    outcomes = workers.outcomes(workers.ask_all(10))
    assert outcomes == [("b", "ok", 2), ("a1", "late", 10), ("a2", "ok", 11)]
    assert workers.restarted == ["a1"]


def test_a_call_that_outlasts_the_callers_patience_goes_on():
    workers = Timed(a=7)
    tickets = workers.ask_all(10)
    assert workers.outcomes(tickets, patience=3) == []
    assert workers.outcomes(tickets) == [("a", "ok", 7)]


def test_a_reply_that_cannot_be_read_is_a_failure():
    workers = Timed(reply=b'{"version": 2, "code": "ok"}', a=1)
    assert workers.outcomes(workers.ask_all(10)) == [("a", "failed", 1)]


def test_a_deadline_counts_from_the_last_progress():
    workers = Timed(slow=95, hung=math.inf)
    workers.progress_until = {"slow": 90, "hung": 33}
    assert workers.outcomes(workers.ask_all(10)) == [("hung", "late", 43), ("slow", "ok", 95)]


@pytest.mark.parametrize(("work", "code"), [(note_progress, "ok"), (lambda: None, "late")])
def test_a_slow_party_in_the_drivers_process_is_late_only_without_progress(work, code):
    def call(party, request, parcels):
        now.append(100)
        work()
        return encode_reply(Reply()), ()

    now = [0]
    host, clock = SimpleNamespace(call=call, drop=lambda party: None), lambda: now[-1]
    dispatcher = Dispatcher(InProcess(host, clock), clock)
    (ticket,) = dispatcher.as_done([dispatcher.submit("a", Contribute(), (), 10, Reply)])
    assert (ticket.reply.code, len(now)) == (code, 2)


def test_a_party_that_ran_out_of_memory_gets_a_fresh_worker():
    workers = Timed(reply=encode_reply(Reply(code="memory")), a=1)
    assert workers.outcomes(workers.ask_all(10)) == [("a", "memory", 1)]
    assert workers.restarted == ["a"]
