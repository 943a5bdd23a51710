"""How an upload or a sum is cut into parts, each a message with its own tag and pads."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from secure_fl.crypto.ciphertexts import SLOT_MULTIPLE, Piece
from secure_fl.crypto.derive import digest
from secure_fl.crypto.schemes import DEGREE
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import Message, fault

LARGEST_PART = 16 * DEGREE
"""In slots, of which the last holds the tag."""
MOST_PARTS = 16_384

_PREFIX = struct.Struct(">32sHHI")


class Place(NamedTuple):
    """Where in a sum a part belongs, and how many slots it has."""

    layout: bytes
    number: int
    parts: int
    slots: int

    def body(self, row: Iterable[Piece]) -> bytes:
        """The body of the part in this place, from the pieces of its ciphertexts."""
        return b"".join([_PREFIX.pack(*self), *row])


@dataclass(frozen=True, repr=False)
class Part:
    """The body of an upload or a sum."""

    place: Place
    ciphertexts: Piece

    @classmethod
    def of(cls, message: Message) -> Self:
        if len(message.body) < _PREFIX.size:
            raise fault(message, "it is cut short")
        place = Place(*_PREFIX.unpack_from(message.body))
        if not place.number < place.parts <= MOST_PARTS:
            raise fault(message, "its part number is out of range")
        if not 0 < place.slots <= LARGEST_PART or place.slots % SLOT_MULTIPLE:
            raise fault(message, "its number of slots is not allowed")
        return cls(place, message.body[_PREFIX.size :])


@dataclass(frozen=True)
class Subject:
    """A sum in one epoch. A site contributes only one set of values to it."""

    epoch: bytes
    turn: Turn
    cohort: int | None
    """None for a sum over all sites."""
    members: tuple[str, ...]
    """Whose uploads it covers, in the roster's order."""
    layout: bytes
    slots: int

    @property
    def parts(self) -> int:
        return max(1, -(-self.slots // (LARGEST_PART - 1)))

    def span(self, index: int) -> slice:
        return slice(index * (LARGEST_PART - 1), min(self.slots, (index + 1) * (LARGEST_PART - 1)))

    def place(self, index: int) -> Place:
        """A part holds its span of the slots, then zeros, then the tag."""
        span = self.span(index)
        slots = ((span.stop - span.start) // SLOT_MULTIPLE + 1) * SLOT_MULTIPLE
        return Place(self.layout, index, self.parts, slots)

    def nonce(self, index: int) -> bytes:
        """Every pad, and the tag's linear form, derives from this."""
        cohort = -1 if self.cohort is None else self.cohort
        members = digest("members/v1", *self.members)
        return digest(
            "part/v3", self.epoch, *self.turn, cohort, members, self.layout, self.slots, index
        )
