"""What a secure sum is: when it happens, who is in it, and what it adds. All of it is public."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_fl.crypto.derive import digest, frame
from secure_fl.protocol.errors import LocalError

Values = Mapping[str, NDArray[Any]]
"""A vector for each quantity of a sum, by name."""

STEP_SLOTS = range(16, 2**15)
"""A round's turns in these slots are the joint steps of the next round."""

_FLOAT32 = np.finfo(np.float32)


class Turn(NamedTuple):
    """A place in a study. The slot numbers the sums within a round."""

    round: int
    slot: int

    @property
    def belongs_to(self) -> int:
        """The round that this turn is a part of."""
        return self.round + (self.slot in STEP_SLOTS)


@dataclass(frozen=True)
class Quantity:
    """A vector of values in [-bound, bound]."""

    name: str
    length: int
    bound: float
    exact: bool = False
    """Whether the values are whole numbers, summed without rounding. Others go to a grid."""
    sensitivity: float = 0.0
    """The furthest that adding or removing a patient moves exact values. 0 if none can."""

    def __post_init__(self) -> None:
        least = 0 if self.exact else float(_FLOAT32.tiny)
        if self.length < 0 or not least <= self.bound <= float(_FLOAT32.max):
            raise LocalError(f"{self.name!r} needs a length and a positive, finite bound")


@dataclass(frozen=True)
class Sum:
    """One secure sum. Giving two sets of values to one sum in one epoch reveals both."""

    turn: Turn
    cohort: int | None
    """None for every site of the study."""
    quantities: tuple[Quantity, ...]
    context: bytes
    """What else the members must agree on, such as a hash of the parameters' names."""

    def __post_init__(self) -> None:
        if len({quantity.name for quantity in self.quantities}) < len(self.quantities):
            raise LocalError("two quantities of a sum have the same name")

    @property
    def layout(self) -> bytes:
        """Enters every nonce, so no sum opens if two members mean different things by it."""
        entries = (
            frame("quantity/v1", q.name, q.length, struct.pack(">d", q.bound), q.exact)
            for q in self.quantities
        )
        return digest("layout/v2", self.context, *entries)


def widest(members: int) -> int:
    """The largest bound that an exact sum of so many sites can have."""
    return (2**39 - 1) // members


def check_values(quantities: Sequence[Quantity], values: Values) -> None:
    """Raise `LocalError` unless the values fit. Its text may leave the site, and holds none."""
    names = [quantity.name for quantity in quantities]
    if set(values) != set(names):
        raise LocalError(f"a sum needs values for exactly these names: {names}")
    for quantity in quantities:
        name, bound, vector = quantity.name, quantity.bound, values[quantity.name]
        if vector.shape != (quantity.length,) or vector.dtype.kind not in "biuf":
            raise LocalError(f"{name!r} must be a vector of {quantity.length} numbers")
        peak = np.maximum(float(vector.max(initial=0)), -float(vector.min(initial=0)))
        if not np.isfinite(peak):
            raise LocalError(f"{name!r} holds a value that is not finite")
        # A value clipped to the bound in float32 may lie a rounding error above it.
        if peak > (bound if quantity.exact else max(bound, float(np.float32(bound)))):
            raise LocalError(f"{name!r} holds a value outside ±{bound:g}")
        if quantity.exact and vector.dtype.kind == "f" and (vector != np.rint(vector)).any():
            raise LocalError(f"{name!r} holds a value that is not a whole number")
