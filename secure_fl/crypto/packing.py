"""Real values to integers, and integers to lanes that a cohort's sum cannot overflow."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.crypto.field import Slots
from secure_fl.crypto.schemes import scheme_for
from secure_fl.errors import ConfigError

Integers = NDArray[np.int64]

FEWEST_LEVELS = 2**16 - 1
# Lanes in a slot, and the number of values that each can hold, most lanes first.
_LAYOUTS = ((3, 205_940), (2, 2**20), (1, 2**40))


class SaturationError(ConfigError):
    """An update does not fit the public quantisation ranges."""


@dataclass(frozen=True)
class Packing:
    """A slot is a number of `lanes` digits in base `radix`, each a signed integer plus `limit`."""

    members: int
    lanes: int
    radix: int

    @classmethod
    def for_cohort(cls, members: int) -> Self:
        """As many lanes as leave every value a grid of 16 bits."""
        prime = scheme_for(members).prime
        fitting = (cls(members, lanes, radix) for lanes, radix in _LAYOUTS if radix**lanes <= prime)
        return next(packing for packing in fitting if 2 * packing.limit + 1 >= FEWEST_LEVELS)

    @property
    def limit(self) -> int:
        """The largest magnitude of an integer. The grid is symmetric, so zero is exact."""
        return (self.radix - 1) // (2 * self.members)

    def slots_for(self, count: int) -> int:
        return -(-count // self.lanes)

    def quantise(self, values: NDArray[np.float32], bound: float) -> Integers:
        """Round finite values to the grid over [-bound, bound], clipping those outside."""
        scaled = values.astype(np.float64)
        scaled *= self.limit / bound
        scaled.clip(-self.limit, self.limit, out=scaled)
        return np.rint(scaled, out=scaled).astype(np.int64)

    def mean(self, totals: Integers, bound: float, sites: int) -> NDArray[np.float32]:
        return (totals * (bound / self.limit / sites)).astype(np.float32)

    def pack(self, integers: Integers) -> Slots:
        """Consecutive integers share a slot, lowest digit first. Zeros fill the last slot."""
        if max(integers.max(initial=0), -int(integers.min(initial=0))) > self.limit:
            raise ValueError("an integer does not fit its lane")
        places = [self.radix**lane for lane in range(self.lanes)]
        slots = np.full(self.slots_for(len(integers)), self.limit * sum(places), np.int64)
        for lane, place in enumerate(places):
            digits = integers[lane :: self.lanes]
            slots[: len(digits)] += digits * place
        return slots

    def unpack(self, slots: Slots, sites: int) -> Integers:
        """The totals in a sum of `sites` packed vectors. `ValueError` if it cannot be one."""
        digits = np.empty((len(slots), self.lanes), np.int64)
        for lane in range(self.lanes - 1):
            higher = slots // self.radix
            digits[:, lane] = slots - higher * self.radix
            slots = higher
        digits[:, -1] = slots
        if digits.min(initial=0) < 0 or digits.max(initial=0) > 2 * self.limit * sites:
            raise ValueError("a lane is out of range")
        digits -= self.limit * sites
        return digits.ravel()
