"""The few numbers that a site adds to its cohort's sum, so that each can compare itself at home."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.screening.reading import CHANCE, Reading
from secure_fl.update import WHOLE_BOUND, Source, Vector

Whole = NDArray[np.int64]

_TENTHS = 10
_FEWEST_CASES = 3
_FILLED_EDGE = 0.35


def figures(own: Reading | None, doubted: bool) -> Whole:
    """A site's part of `Pooled`. It is coarse, so that even the site's own would say little."""
    matching = own.matching if own and own.telling.sum() >= _FEWEST_CASES else CHANCE
    filled = own is None or own.edge >= _FILLED_EDGE
    return np.array([1, round(_TENTHS * matching), filled, doubted], np.int64)


@dataclass(frozen=True)
class Pooled:
    """What the other sites' figures add up to."""

    matching: float
    """The mean, over the sites, of their own models' matching on their own patients."""
    filled_edges: float
    """The share of the sites whose masks reach the edges of their images, or may."""
    doubting: float
    """The share that doubted their own labels in the last round."""

    @classmethod
    def of(cls, sources: Sequence[Source]) -> Self | None:
        """None if no sum holds figures."""
        totals = [each.figures for each in sources if each.figures is not None]
        sites, tenths, filled, doubting = np.sum(totals, axis=0).tolist() if totals else [0] * 4
        if sites < 2:
            return None
        return cls(tenths / _TENTHS / sites, filled / sites, doubting / sites)


@dataclass(frozen=True, eq=False, repr=False)
class Scatter:
    """How far updates lie apart. Every tensor counts alike, so that a small head is not lost."""

    sizes: Sequence[int]
    """The length of each tensor in an upload."""
    bound: float

    def size(self, upload: Vector) -> Whole:
        """The one number that a site adds to the sum: its update's mean square, in whole units."""
        units = np.nan_to_num(self._square(upload) * WHOLE_BOUND)
        return np.array([round(min(units, WHOLE_BOUND))], np.int64)

    def share(self, upload: Vector, sources: Sequence[Source]) -> float | None:
        """The share of the scatter about the mean that is this site's, times the number of sites.

        That is 1 for a site like any other, and at most the number of its peers. The peers' own
        scatter is their mean square less the square of their mean, so it needs only their `size`.
        """
        totals = [each.size for each in sources if each.size is not None]
        if not totals or len(totals) < len(sources):
            return None
        peers = sum(each.sites for each in sources)
        mean = sum((each.mean.weights * (each.sites / peers) for each in sources), 0 * upload)
        theirs = max(0.0, sum(totals) / WHOLE_BOUND - peers * self._square(mean))
        away = self._square(upload - mean) * peers / (peers + 1)
        return peers * away / (theirs + away) if away > 0 else 0.0

    def _square(self, weights: Vector) -> float:
        spans = pairwise(np.cumsum([0, *self.sizes]).tolist())
        squares = [np.square(weights[a:b]).mean(dtype=np.float64) for a, b in spans if b > a]
        return float(np.mean(squares)) / self.bound**2 if squares else 0.0
