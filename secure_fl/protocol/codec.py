"""Between a learner's updates and votes, and the slots that are summed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.runtime import QuantisationConfig
from secure_fl.crypto.field import Slots
from secure_fl.crypto.packing import Integers, Packing, SaturationError
from secure_fl.protocol.errors import LocalError
from secure_fl.protocol.strikes import Strikes
from secure_fl.update import Layout, Update, Vector

CLIPPED_UPLOADS_BEFORE_ERROR = 3
# Clipping is for values that stray a little. Beyond this many ranges it would send nonsense.
_MOST_CLIPPED = 2
_SLOTS_A_BLOCK = 1 << 13


@dataclass(frozen=True)
class UpdateCodec:
    """The weights' slots, then the moments'."""

    packing: Packing
    ranges: QuantisationConfig
    layout: Layout

    @property
    def slots(self) -> int:
        return sum(map(self.packing.slots_for, (self.layout.weights, self.layout.moments)))

    def pack(self, update: Update, strikes: Strikes) -> Slots:
        shapes = (self.layout.weights,), (self.layout.moments,)
        if (update.weights.shape, update.moments.shape) != shapes:
            raise LocalError("the update does not have the sizes that its layout gives")
        _check_range("weights", update.weights, self.ranges.weights, strikes)
        _check_range("moments", update.moments, self.ranges.moments, strikes)
        slots = np.empty(self.slots, np.int64)
        for values, bound, span in self._blocks(update):
            slots[span] = self.packing.pack(self.packing.quantise(values, bound))
        return slots

    def mean(self, total: Slots, own: Slots | None = None) -> Update:
        """The mean of the members, without the one that packed `own`.

        Raises `ValueError` unless `total` can be a sum over all members. That check comes before
        `own` is taken out, and nothing fails after it, so a forged sum cannot probe `own`.
        """
        packing, mean = self.packing, self._empty()
        others = packing.members - (own is not None)
        for values, bound, span in self._blocks(mean):
            totals = packing.unpack(total[span], packing.members)
            if own is not None:
                totals -= packing.unpack(own[span], 1)
                totals.clip(-others * packing.limit, others * packing.limit, out=totals)
            values[:] = packing.mean(totals[: len(values)], bound, others)
        return mean

    def _empty(self) -> Update:
        return Update(
            np.empty(self.layout.weights, np.float32), np.empty(self.layout.moments, np.float32)
        )

    def _blocks(self, update: Update) -> Iterator[tuple[Vector, float, slice]]:
        """Views of the values and spans of their slots, in blocks that fit a processor's cache."""
        step, first = _SLOTS_A_BLOCK * self.packing.lanes, 0
        sections = (update.weights, self.ranges.weights), (update.moments, self.ranges.moments)
        for section, bound in sections:
            for start in range(0, len(section), step):
                values = section[start : start + step]
                end = first + self.packing.slots_for(len(values))
                yield values, bound, slice(first, end)
                first = end


def pack_votes(votes: NDArray[np.uint8]) -> Slots:
    if votes.ndim != 1 or not np.isin(votes, (0, 1)).all():
        raise LocalError("votes are a vector of zeros and ones")
    return votes.astype(np.int64)


def vote_totals(slots: Slots, sites: int) -> Integers:
    """The check ignores this site's own vote, which a forged total could otherwise probe."""
    if slots.min(initial=0) < 0 or slots.max(initial=0) > sites:
        raise ValueError("a total of votes is out of range")
    return slots


def _check_range(setting: str, values: Vector, bound: float, strikes: Strikes) -> None:
    # The text may leave the site, so it never says how large a value was.
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    place = f"quantisation.{setting}: the update's {setting}"
    if not np.isfinite(peak):
        raise SaturationError(f"{place} are not finite. Lower the learning rate")
    if peak > _MOST_CLIPPED * bound:
        raise SaturationError(f"{place} lie far outside ±{bound:g}. Raise that setting")
    # A value clipped to the bound in float32 may lie a rounding error above it.
    clipped = peak > max(bound, float(np.float32(bound)))
    strikes.saturated[setting] = strikes.saturated.get(setting, 0) + 1 if clipped else 0
    if strikes.saturated[setting] >= CLIPPED_UPLOADS_BEFORE_ERROR:
        raise SaturationError(
            f"{place} lay outside ±{bound:g} in {CLIPPED_UPLOADS_BEFORE_ERROR} rounds running. "
            "Raise that setting"
        )
