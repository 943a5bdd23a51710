"""Calls to parties: one at a time on each worker, each for as long as it makes progress."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from secure_fl.federation.messages import Reply
from secure_fl.federation.transport import AGGREGATOR, CallId, Handle, Transport
from secure_fl.files.records import Versioned
from secure_fl.liveness import Clock

_LONGEST_WAIT = 60.0

R = TypeVar("R", bound=Reply)


@dataclass(eq=False)
class Ticket(Generic[R]):
    """A call, and once `done` its outcome. Until an answer comes, the reply says `late`."""

    party: str
    request: bytes
    parcels: Sequence[Handle]
    seconds: float
    reply: R
    done: bool = False
    reply_size: int = 0
    parcel: Handle = None

    def take(self) -> Handle:
        """The parcel, which the ticket then no longer keeps alive."""
        parcel, self.parcel = self.parcel, None
        return parcel


@dataclass
class _Flight:
    ticket: Ticket[Any]
    call: CallId
    deadline: float


class Dispatcher:
    def __init__(self, transport: Transport, clock: Clock = time.monotonic) -> None:
        self._transport, self._clock = transport, clock
        self._queues: dict[Hashable, deque[Ticket[Any]]] = defaultdict(deque)
        self._flights: dict[Hashable, _Flight] = {}

    def submit(
        self,
        party: str,
        request: Versioned,
        parcels: Sequence[Handle],
        seconds: float,
        kind: type[R],
    ) -> Ticket[R]:
        """Queue a call. Its `seconds` count from when it begins, and anew from each progress.

        With infinite `seconds` it is never late, and the transport ends it if the party is gone.
        """
        raw = request.model_dump_json().encode()
        ticket = Ticket(party, raw, parcels, seconds, kind(code="late"))
        queue = self._queues[self._transport.worker(party)]
        # The aggregator goes before sites on its worker, so that uploads are added as they come.
        ahead = sum(t.party == AGGREGATOR for t in queue) if party == AGGREGATOR else len(queue)
        queue.insert(ahead, ticket)
        return ticket

    def as_done(
        self, tickets: Iterable[Ticket[R]], patience: float = math.inf
    ) -> Iterator[Ticket[R]]:
        """Each ticket as it ends. Those left after `patience` seconds stay under way."""
        waiting, end = list(tickets), self._clock() + patience
        while waiting:
            if done := next((ticket for ticket in waiting if ticket.done), None):
                waiting.remove(done)
                yield done
            elif self._clock() < end:
                self._advance(end)
            else:
                return

    def idle(self, seconds: float) -> None:
        """Let time pass, until a call ends or the transport has news."""
        self._launch()
        if self._flights:
            self._advance(self._clock() + seconds)
        else:
            self._transport.wait([], seconds)

    def _advance(self, end: float) -> None:
        self._launch()
        flights = self._flights
        worker = min(flights, key=lambda each: flights[each].deadline)
        seconds = max(0.0, min(flights[worker].deadline, end) - self._clock())
        if math.isinf(seconds):
            seconds = _LONGEST_WAIT
        ended = self._transport.wait([flight.call for flight in flights.values()], seconds)
        if ended is not None:
            self._settle(next(each for each in flights if flights[each].call == ended))
        elif self._clock() >= flights[worker].deadline:
            self._extend_or_abandon(worker)

    def _extend_or_abandon(self, worker: Hashable) -> None:
        flight = self._flights[worker]
        if (left := flight.ticket.seconds - self._transport.quiet_for(flight.call)) > 0:
            flight.deadline = self._clock() + left
            return
        # A late answer is never read, so an old upload can never be used.
        del self._flights[worker]
        flight.ticket.done = True
        self._transport.restart(flight.ticket.party)

    def _launch(self) -> None:
        for worker, queue in self._queues.items():
            if queue and worker not in self._flights:
                ticket = queue.popleft()
                parcels, ticket.parcels = ticket.parcels, ()
                call = self._transport.send(ticket.party, ticket.request, parcels)
                self._flights[worker] = _Flight(ticket, call, self._clock() + ticket.seconds)

    def _settle(self, worker: Hashable) -> None:
        flight = self._flights.pop(worker)
        ticket, answer = flight.ticket, self._transport.answer(flight.call)
        kind, ticket.done = type(ticket.reply), True
        if answer is None:
            ticket.reply = kind(code="died")
            self._transport.restart(ticket.party)
            return
        try:
            ticket.reply = kind.model_validate_json(answer.reply)
        except ValidationError:
            ticket.reply = kind(code="failed")
        else:
            ticket.reply_size, ticket.parcel = len(answer.reply), answer.parcel
        if ticket.reply.code in ("memory", "gpu_fault"):
            # Only a fresh process has all its memory back, or can use a GPU after a fault.
            self._transport.restart(ticket.party)
