"""Where sliding windows lie, and what each of their pixels weighs. Free of torch."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

OVERLAP = 0.5
SIGMA = 0.125
LEAST_WEIGHT = 1e-3


def spans(size: int, window: int, wanted: slice) -> list[slice]:
    """Return the windows along one axis that touch `wanted`."""
    step = max(1, int(window * (1 - OVERLAP)))
    starts = [*range(0, size - window, step), size - window]
    return [slice(s, s + window) for s in starts if wanted.start - window < s < wanted.stop]


def gaussian(window: Sequence[int]) -> NDArray[np.float32]:
    bells = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (SIGMA * n)) ** 2) for n in window]
    weights = np.maximum(reduce(np.multiply.outer, bells), LEAST_WEIGHT)
    return np.asarray(weights, np.float32)
