"""FCA's discriminator: from which source does a unit's activation seem to come?

The score of unit u for source j is the softmax over j of -(mean[u, j] - mean[u, own])^2 / (2 T
variance[u]). The variance is pooled over the accepted sources, and floored. The paper's scores can
be negative and have no temperature T. Here each row is a distribution, because entropy is
otherwise undefined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.update import Vector

Floats = NDArray[np.float64]

_VARIANCE_FLOOR = 1e-4
_MOST_CLIPPED = 0.1
# A difference of noised means counts only beyond three standard deviations of its noise.
_NOISE_ALLOWANCE = 9.0


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """Each unit's pooled activation over the training patients of one site, or a mean of those."""

    mean: Floats
    std: Floats
    noise: float = 0.0
    """The deviation of DP noise in `mean`. Averaged over sites it bounds that of their mean."""
    missing: bool = False
    """A site behind these moments measured none, so they must be ignored."""

    @classmethod
    def of(cls, per_patient: NDArray[np.float32]) -> Self:
        values = per_patient.astype(np.float64)
        return cls(values.mean(0), values.std(0))

    @classmethod
    def unknown(cls, units: int) -> Self:
        return cls(np.zeros(units), np.zeros(units), missing=True)

    def to_vector(self, bound: float) -> Vector:
        """Return the values to upload. The last is `missing`, at full scale to survive a mean."""
        values = np.concatenate([self.mean, self.std, [self.noise, bound * self.missing]])
        values = np.nan_to_num(values)
        # A few stray units are clipped. More mean that the range is wrong: they are left outside
        # it, for the upload to refuse.
        limit = bound if (np.abs(values) > bound).mean() <= _MOST_CLIPPED else 4 * bound
        return np.asarray(values.clip(-limit, limit), np.float32)

    @classmethod
    def from_vector(cls, vector: Vector) -> Self:
        mean, std = np.split(vector[:-2].astype(np.float64), 2)
        return cls(mean, std, float(vector[-2]), bool(vector[-1] > 0))


def scores(sources: Sequence[Moments], temperature: float) -> Floats:
    """(units, sources): the probability that a unit's activation here came from each source.

    The site itself is the first source. Rows are non-negative and sum to 1.
    """
    own = sources[0]
    known = [source for source in sources if not source.missing] or [own]
    variance = np.maximum(np.mean([source.std**2 for source in known], axis=0), _VARIANCE_FLOOR)
    distances = np.stack([_squared_difference(own, source) for source in sources], axis=1)
    # The site's own distance is zero, so no exponent is positive and no row sums to less than 1.
    odds = np.exp(-distances / (2 * temperature * variance[:, None]))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _squared_difference(own: Moments, other: Moments) -> Floats:
    if own.missing or other.missing:
        return np.zeros_like(own.mean)
    allowance = _NOISE_ALLOWANCE * (own.noise**2 + other.noise**2)
    return np.maximum(0.0, (other.mean - own.mean) ** 2 - allowance)


def specificity(score: Floats) -> Floats:
    """For each unit, 1 - entropy / log(sources): 0 if it fits all sources alike, 1 if only one."""
    if score.shape[1] < 2:
        return np.zeros(len(score))
    entropy = -(score * np.log(np.where(score > 0, score, 1.0))).sum(axis=1)
    return np.asarray(np.clip(1 - entropy / np.log(score.shape[1]), 0, 1))
