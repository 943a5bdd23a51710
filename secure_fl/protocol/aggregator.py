"""The aggregator's side of one epoch. It holds no secret, and cannot import decryption."""

from collections.abc import Sequence
from dataclasses import replace

from secure_fl.crypto.addition import CiphertextSum
from secure_fl.crypto.schemes import scheme_for
from secure_fl.protocol.epoch import agree_epoch
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.parts import Part, Place
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import Kind, Message, encode, fault, receive


class Aggregator:
    """In each turn: `begin`, `add` each part as it arrives, then `sums`."""

    def __init__(self, roster: Roster, config: bytes, hellos: Sequence[bytes]) -> None:
        self.epoch = agree_epoch(roster, config, hellos)
        self._open: Turn | None = None
        self._sums: dict[int | None, _Sum] = {}

    def begin(self, turn: Turn) -> None:
        """Forget all earlier parts, also those of the same turn."""
        self._open = turn
        complete = filter(self.epoch.is_complete, (*range(len(self.epoch.roster.cohorts)), None))
        self._sums = {cohort: _Sum(self.epoch.members(cohort)) for cohort in complete}

    def add(self, part: bytes) -> None:
        """Add a part of an upload. After a `PeerError` the turn can go on."""
        message = receive(part, self.epoch.roster, Kind.UPLOAD, epoch=self.epoch.id)
        if message.turn != self._open:
            raise fault(message, f"its turn in round {message.turn.round} is not open")
        total = self._sums.get(message.cohort)
        if total is None or message.sender not in total.arrived:
            raise fault(message, "it is not for a complete cohort that the site is in")
        total.add(message)

    def sums(self) -> dict[int | None, list[bytes]]:
        """The sums that cover all their members, by cohort. Later uploads are refused."""
        self._open = None
        return {cohort: parts for cohort, total in self._sums.items() if (parts := total.result())}

    def missing(self) -> tuple[str, ...]:
        """The sites of the epoch that have not delivered a full, valid upload in this turn."""
        delivered = {site for total in self._sums.values() for site in total.delivered()}
        return tuple(site for site in self.epoch.sites if site not in delivered)


class _Sum:
    """One sum. A part is kept as bytes from the moment its last member arrives."""

    def __init__(self, members: Sequence[str]) -> None:
        self._scheme = scheme_for(len(members))
        self.arrived: dict[str, set[int]] = {site: set() for site in members}
        self._places: dict[int, Place] = {}
        self._running: dict[int, CiphertextSum] = {}
        self._finished: dict[int, bytes] = {}
        self._at_fault: set[str] = set()

    def add(self, message: Message) -> None:
        """The signature has verified, so a malformed part is its sender's own doing."""
        try:
            part = Part.of(message)
            repeated = part.place.number in self.arrived[message.sender]
            if not repeated:
                self._add(message, part)
        except PeerError:
            self._at_fault.add(message.sender)
            self._running.clear()
            self._finished.clear()
            raise
        if repeated:
            raise fault(message, "that part has already been added")

    def delivered(self) -> set[str]:
        first = next(iter(self._places.values()), None)
        complete = {s for s, seen in self.arrived.items() if first and len(seen) == first.parts}
        return complete - self._at_fault

    def result(self) -> list[bytes] | None:
        if len(self.delivered()) < len(self.arrived):
            return None
        return [self._finished[number] for number in range(len(self._finished))]

    def _add(self, message: Message, part: Part) -> None:
        place, first = part.place, next(iter(self._places.values()), part.place)
        same_sum = (place.layout, place.parts) == (first.layout, first.parts)
        if not same_sum or self._places.setdefault(place.number, place) != place:
            raise fault(message, "its layout differs from another member's")
        self.arrived[message.sender].add(place.number)
        if self._at_fault:
            return
        if place.number not in self._running:
            self._running[place.number] = CiphertextSum(self._scheme, place.slots)
        try:
            self._running[place.number].add(part.ciphertexts)
        except ValueError as error:
            raise fault(message, str(error)) from None
        if all(place.number in seen for seen in self.arrived.values()):
            body = place.body(self._running.pop(place.number).pieces())
            total = replace(message, kind=Kind.SUM, sender="", body=body)
            self._finished[place.number] = encode(total)
