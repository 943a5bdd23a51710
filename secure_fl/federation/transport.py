"""How the driver reaches the sites and the aggregator. Each engine implements `Transport`.

A *party* is a site or the aggregator. A *worker* is a process that keeps one `Host` and runs one
call at a time; several simulated sites may share it. A call carries a small request and returns a
small reply, both of which the driver reads. Protocol messages travel beside them in *parcels*,
which the driver holds only as handles and passes on unopened.

Queueing, deadlines, retries and rejoining are the driver's work, so an engine has none of them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

AGGREGATOR = "(aggregator)"
"""The aggregator's name as a party. No site can be called this."""

Handle = object
"""An engine's reference to a parcel. The parcel is freed with the last reference."""

CallId = Hashable
"""An engine's token for a call that is under way."""


@dataclass(frozen=True)
class Answer:
    """What `Host.call` returned."""

    reply: bytes
    parcel: Handle


class Transport(Protocol):
    """No method may block for longer than it is told to, or raise because a worker died."""

    def worker(self, party: str) -> Hashable:
        """The worker that hosts `party`. The driver keeps at most one call under way on each."""

    def send(self, party: str, request: bytes, parcels: Sequence[Handle]) -> CallId:
        """Begin `Host.call(party, request, parcels)` there, exactly once, and return at once."""

    def wait(self, calls: Sequence[CallId], seconds: float) -> CallId | None:
        """One of `calls` that has ended, well or badly, or None if none does in time.

        A paused study passes no calls. The transport may then return early, when a site is back.
        """

    def quiet_for(self, call: CallId) -> float:
        """The seconds since a call last showed progress. Infinite if it has shown none."""

    def answer(self, call: CallId) -> Answer | None:
        """The outcome of a call that has ended, or None if its worker died. Asked once."""

    def restart(self, party: str) -> None:
        """Abandon the call under way at `party`, which died or is late, and replace its worker.

        The old worker must end, since it holds the party's locks. Other parties on it may be
        lost too; the driver finds that out at their next call.
        """

    def close(self) -> None:
        """End every worker. Safe to call twice."""
