"""A step's sum of clipped gradients as whole numbers, with the count of patients among them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The share of a patient's length that counts them. It leaves 98% for their gradient.
_COUNTING = 0.2


@dataclass(frozen=True)
class StepCode:
    """One patient, with a gradient of norm up to `clip_norm`, moves it by at most `sensitivity`."""

    weights: int
    clip_norm: float
    sensitivity: float
    bound: float

    @property
    def per_patient(self) -> int:
        """What each patient adds to the last entry."""
        return int(_COUNTING * self._length)

    @property
    def scale(self) -> float:
        """What a gradient is multiplied by."""
        return math.sqrt(self._length**2 - self.per_patient**2) / self.clip_norm

    @property
    def _length(self) -> float:
        # Rounding can widen a difference by 1 in each entry. One more covers floating point.
        return self.sensitivity - math.sqrt(self.weights) - 1

    def encode(self, total: NDArray[np.float64], patients: int) -> NDArray[np.int64]:
        rounded = np.append(np.rint(total * self.scale), patients * self.per_patient)
        return rounded.clip(-self.bound, self.bound).astype(np.int64)

    def decode(self, total: NDArray[np.int64]) -> tuple[NDArray[np.float64], float]:
        """The sum of gradients, and the number of patients."""
        return total[:-1] / self.scale, float(total[-1]) / self.per_patient
