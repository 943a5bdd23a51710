"""A site's side of the sums of one epoch."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from secure_fl.crypto.ciphertexts import MOST_SEEDS, Piece, members_in
from secure_fl.crypto.derive import derive
from secure_fl.crypto.identity import Identity
from secure_fl.crypto.schemes import scheme_for
from secure_fl.crypto.secret_key import Zeros
from secure_fl.crypto.tags import BadTag
from secure_fl.protocol.codec import Codec
from secure_fl.protocol.errors import LocalError, PeerError, SumRejected
from secure_fl.protocol.keys import EpochKeys
from secure_fl.protocol.parts import MOST_PARTS, Part, Subject
from secure_fl.protocol.sums import Sum, Turn, Values, check_values
from secure_fl.protocol.wire import Kind, Message, fault, receive, sign


@dataclass(eq=False, repr=False)
class Opened:
    """A verified sum: the mean of each quantity in float32, or if exact its total in int64."""

    members: int
    others: Values | None
    """Over the members other than this site. None without its own values, or without others."""
    whole: Values | None
    """Over all the members. None unless it was asked for, or the site gave no values."""
    digest: bytes
    """SHA-256 of the slots, for receipts."""


class Session:
    """Made by a finished handshake. The caller must give each sum one set of values only."""

    def __init__(self, identity: Identity, keys: EpochKeys) -> None:
        self.name, self.epoch = keys.site, keys.epoch
        self.cohort = self.epoch.roster.cohort_of(self.name)
        self.members = self.epoch.members(self.cohort)
        self.halted = False
        """A sum was rejected, and only a new epoch lets this site decrypt again."""
        self._identity, self._keys = identity, keys
        self._zeros: dict[tuple[Subject, int], Zeros] = {}
        """Under the parts of the last contribution. They only make opening its sum faster."""

    def receipt(self, turn: Turn, sum_hash: bytes) -> bytes:
        """A hash of a sum under the epoch's key, so that the aggregator cannot test a guess."""
        return derive(self._keys.receipt_secret, "receipt/v2", *turn, sum_hash)

    def sign(self, kind: Kind, turn: Turn, body: bytes) -> bytes:
        if kind not in (Kind.POSITION, Kind.DECISION):
            raise LocalError("only a position or a decision is signed as it is given")
        return self._sign(kind, turn, body, self.cohort if kind is Kind.POSITION else None)

    def contribute(self, sum_: Sum, values: Values) -> Iterator[bytes]:
        """The only path by which values leave a site. Parts are encrypted as they are taken.

        `values` is not copied, and must stay as it is until the last part has been taken.
        """
        subject, codec = self._prepare(sum_, values)
        self._zeros.clear()
        return (self._protect(subject, codec, values, index) for index in range(subject.parts))

    def open(self, sum_: Sum, parts: Sequence[bytes], own: Values | None, *, whole: bool) -> Opened:
        """Decrypt and verify a sum. `own` is what this site contributed to it."""
        if self.halted:
            raise LocalError(f"site {self.name!r} has rejected a sum. Start a new epoch")
        subject, codec = self._prepare(sum_, own)
        rows, members, slots_hash = self._rows(subject, parts), subject.members, hashlib.sha256()
        others = codec.empty() if own is not None and len(members) > 1 else None
        everyone = codec.empty() if whole or own is None else None
        # Reactions to many crafted sums would leak the key, so any error leaves the site halted.
        self.halted = True
        try:
            for index, row in enumerate(rows):
                span, zeros = subject.span(index), self._zeros.pop((subject, index), None)
                if own is not None and len(members) == 1:
                    total = codec.pack(own, span)
                else:
                    total = self._keys.reveal(subject, index, row, zeros)
                slots_hash.update(total.astype("<i8", copy=False).data)
                if others is not None:
                    codec.write(total, span, own, out=others)
                if everyone is not None:
                    codec.write(total, span, None, out=everyone)
        except (BadTag, ValueError):
            raise self._rejection(sum_) from None
        self.halted = False
        return Opened(len(members), others, everyone, slots_hash.digest())

    def _prepare(self, sum_: Sum, own: Values | None) -> tuple[Subject, Codec]:
        if not self.epoch.is_complete(sum_.cohort):
            raise LocalError(f"this epoch lacks members of the sum of {_whose(sum_)}")
        members = self.epoch.members(sum_.cohort)
        if own is not None:
            if self.name not in members:
                raise LocalError(f"site {self.name!r} is not in the sum of {_whose(sum_)}")
            check_values(sum_.quantities, own)
        codec = Codec(sum_.quantities, len(members))
        subject = Subject(self.epoch.id, sum_.turn, sum_.cohort, members, sum_.layout, codec.slots)
        if subject.parts > MOST_PARTS:
            raise LocalError("the sum is too large to send. Share fewer parameters")
        return subject, codec

    def _protect(self, subject: Subject, codec: Codec, values: Values, index: int) -> bytes:
        row, zeros = self._keys.protect(subject, index, codec.pack(values, subject.span(index)))
        if 1 < len(subject.members) <= MOST_SEEDS:
            self._zeros[subject, index] = zeros
        return self._sign(Kind.UPLOAD, subject.turn, subject.place(index).body(row), subject.cohort)

    def _rows(self, subject: Subject, parts: Sequence[bytes]) -> list[Piece]:
        """Make the checks that involve no secret, so that failing them reveals nothing."""
        if len(parts) != subject.parts:
            raise PeerError(f"the aggregator sent {len(parts)} of a sum's {subject.parts} parts")
        scheme, rows = scheme_for(len(subject.members)), []
        for index, data in enumerate(parts):
            message = receive(data, self.epoch.roster, Kind.SUM, epoch=subject.epoch)
            part = Part.of(message)
            if (message.turn, message.cohort) != (subject.turn, subject.cohort):
                raise fault(message, "it is for another turn or cohort")
            if part.place != subject.place(index):
                raise fault(message, "it has another layout, or its parts are mixed up")
            try:
                members_in(scheme, part.place.slots, part.ciphertexts)
            except ValueError as error:
                raise fault(message, str(error)) from None
            rows.append(part.ciphertexts)
        return rows

    def _rejection(self, sum_: Sum) -> SumRejected:
        """One text for every cause: which check failed, and where, depends on secrets."""
        return SumRejected(
            f"round {sum_.turn.round}: the sum of {_whose(sum_)} is not that of valid uploads, so "
            f"site {self.name!r} needs a new epoch to decrypt. Check the aggregator and the sites "
            "in that sum",
            sum_.cohort,
        )

    def _sign(self, kind: Kind, turn: Turn, body: bytes, cohort: int | None) -> bytes:
        return sign(Message(kind, self.epoch.id, body, self.name, turn, cohort), self._identity)


def _whose(sum_: Sum) -> str:
    return "all sites" if sum_.cohort is None else f"cohort {sum_.cohort}"
