"""Measures that validation and the test share. An undefined figure is NaN."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Figures = NDArray[np.float64]
Flags = NDArray[np.bool_]


def ratio(part: NDArray[Any], total: NDArray[Any]) -> Figures:
    return np.asarray(part / np.where(total > 0, total, np.nan), dtype=np.float64)


def mean_of_defined(values: Figures, axis: int = -1) -> Figures:
    return ratio(np.nansum(values, axis=axis), np.isfinite(values).sum(axis=axis))


def auc(positive: Flags, negative: Flags, probabilities: Figures) -> Figures:
    """For each column, the chance that a positive row outranks a negative one. Ties count half.

    This is Mann and Whitney's U, as a share. Rows that are neither do not count.
    """
    # Imported here: it takes half a second, which `predict` should not pay.
    from scipy.stats import rankdata

    ranks = rankdata(np.where(positive | negative, probabilities, np.inf), axis=-2)
    count = positive.sum(axis=-2)
    wins = (ranks * positive).sum(axis=-2) - count * (count + 1) / 2
    return ratio(wins, count * negative.sum(axis=-2))
