"""Real values to integers, and integers to lanes that a sum cannot overflow."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.crypto.field import Slots
from secure_fl.crypto.schemes import scheme_for

Vector = NDArray[Any]
Lanes = NDArray[np.float64]
"""Whole numbers: a row for each lane, and a column for each slot."""

_LEAST_LIMIT = 2**15 - 1
# Lanes in a slot, and the number of values that each can hold, most lanes first.
_LAYOUTS = ((3, 205_940), (2, 2**20), (1, 2**40))


@dataclass(frozen=True)
class Packing:
    """A slot is a number of `lanes` digits in base `radix`, each a signed integer plus `limit`."""

    members: int
    lanes: int
    radix: int
    limit: int
    """The largest magnitude of an integer. The grid is symmetric, so zero is exact."""
    bound: float | None
    """The value that `limit` stands for. None where the values are the integers themselves."""

    @classmethod
    def rounded(cls, members: int, bound: float) -> Self:
        """As many lanes as leave every value a grid of 16 bits."""
        prime = scheme_for(members).prime
        layouts = (cls(members, n, r, (r - 1) // (2 * members), bound) for n, r in _LAYOUTS)
        return next(p for p in layouts if p.radix**p.lanes <= prime and p.limit >= _LEAST_LIMIT)

    @classmethod
    def whole(cls, members: int, bound: float) -> Self:
        """One whole number a slot."""
        lanes, radix = _LAYOUTS[-1]
        if 2 * int(bound) * members >= radix:
            raise ValueError(f"an exact sum of {members} sites could overflow. Lower its bound")
        return cls(members, lanes, radix, int(bound), None)

    def slots_for(self, count: int) -> int:
        return -(-count // self.lanes)

    def quantise(self, values: Vector) -> Lanes:
        """Round finite values to the grid over [-bound, bound], clipping those outside.

        Consecutive values share a slot, lowest lane first. Zeros fill the last slot.
        """
        lanes = np.empty((self.lanes, self.slots_for(len(values))), np.float64)
        lanes[:, -1:] = 0
        for index, lane in enumerate(lanes):
            column = values[index :: self.lanes]
            lane[: len(column)] = column
        lanes *= 1 if self.bound is None else self.limit / self.bound
        lanes.clip(-self.limit, self.limit, out=lanes)
        return np.rint(lanes, out=lanes)

    def pack(self, values: Vector) -> Slots:
        """Quantise, and join the lanes. Every step is exact: no number reaches 2^53."""
        *lower, slots = self.quantise(values)
        for lane in reversed(lower):
            slots *= self.radix
            slots += lane
        slots += self.limit * sum(self.radix**lane for lane in range(self.lanes))
        return np.asarray(slots, np.int64)

    def unpack(self, total: Slots) -> Lanes:
        """The integers in a sum over all the members. `ValueError` if it cannot be one."""
        digits = np.empty((self.lanes, len(total)), np.float64)
        digits[0] = total
        for lower, higher in pairwise(digits):
            # Exact: a quotient can only round up to a whole number if the slot is near 2^53.
            np.floor(np.divide(lower, self.radix, out=higher), out=higher)
            np.subtract(lower, higher * self.radix, out=lower)
        if digits[-1].min(initial=0) < 0 or digits.max(initial=0) > 2 * self.limit * self.members:
            raise ValueError("a lane is out of range")
        digits -= self.limit * self.members
        return digits

    def write(self, total: Slots, own: Vector | None, out: Vector) -> None:
        """Write the mean of the members' values, or the total of whole numbers, without `own`.

        Raises `ValueError` unless `total` can be a sum over all members. That check comes before
        `own` is taken out, and nothing fails after it, so a forged sum cannot probe `own`.
        """
        lanes, sites = self.unpack(total), self.members - (own is not None)
        if own is not None:
            lanes -= self.quantise(own)
            lanes.clip(-self.limit * sites, self.limit * sites, out=lanes)
        lanes *= 1 if self.bound is None else self.bound / self.limit / sites
        for index, lane in enumerate(lanes):
            column = out[index :: self.lanes]
            column[:] = lane[: len(column)]
