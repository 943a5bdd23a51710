"""Scores and their intervals, on plain arrays."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial, stats

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]
Interval = tuple[float, float]

RESAMPLES = 1000


def overlaps(predicted: NDArray[Any], truth: NDArray[Any], classes: int) -> NDArray[np.int64]:
    """For each foreground class, the pixels in both, in the prediction and in the truth."""
    pairs = ((predicted == index, truth == index) for index in range(1, classes))
    return np.array([list(map(np.count_nonzero, (p & t, p, t))) for p, t in pairs], dtype=np.int64)


def dice_of(counts: NDArray[np.int64]) -> Floats:
    """Dice from `overlaps`. A structure that is rightly left out scores 1."""
    total = counts[:, 1] + counts[:, 2]
    return np.where(total > 0, 2 * counts[:, 0] / np.maximum(total, 1), 1.0)


def dice(predicted: NDArray[Any], truth: NDArray[Any], classes: int) -> float:
    """Mean Dice over the foreground classes of two label arrays."""
    return float(dice_of(overlaps(predicted, truth, classes)).mean())


def hd95(predicted: Flags, truth: Flags, spacing: Sequence[float]) -> float:
    """The larger of the two directed 95th-percentile distances between the surfaces.

    If just one mask is empty this is the image's diagonal, so that a miss can never improve a mean.
    """
    if not (predicted.any() and truth.any()):
        one_sided = predicted.any() or truth.any()
        return float(np.linalg.norm(np.multiply(truth.shape, spacing))) if one_sided else 0.0
    (box,) = ndimage.find_objects((predicted | truth).view(np.uint8))
    ours, theirs = (
        np.argwhere(mask ^ ndimage.binary_erosion(mask)) * np.asarray(spacing)
        for mask in (predicted[box], truth[box])
    )
    directed = (spatial.KDTree(b).query(a)[0] for a, b in ((ours, theirs), (theirs, ours)))
    return max(float(np.percentile(distances, 95)) for distances in directed)


def ratio(part: NDArray[Any], total: NDArray[Any]) -> Floats:
    """NaN where the total is zero."""
    return np.asarray(part / np.where(total > 0, total, np.nan), dtype=np.float64)


def mean_of_defined(values: Floats, axis: int = -1) -> Floats:
    """The mean of the values that are not NaN; NaN if there is none."""
    return ratio(np.nansum(values, axis=axis), np.isfinite(values).sum(axis=axis))


def auc(positive: Flags, negative: Flags, probabilities: Floats) -> Floats:
    """For each column, the chance that a positive row outranks a negative one. Ties count half.

    This is Mann and Whitney's U, as a share. It is NaN for a column that lacks either kind.
    """
    ranks = stats.rankdata(np.where(positive | negative, probabilities, np.inf), axis=0)
    count = positive.sum(axis=0)
    wins = (ranks * positive).sum(axis=0) - count * (count + 1) / 2
    return ratio(wins, count * negative.sum(axis=0))


def bootstrap(statistic: Callable[[Rows], Floats], patients: Rows) -> Floats:
    """The low and the high ends of 95% percentile intervals over resampled patients.

    `patients` numbers each row's patient from 0. `statistic` takes the rows of one resample, and
    gives an array of figures. A figure that no resample defines has NaN at both ends.
    """
    rows, count = np.arange(len(patients)), int(patients.max()) + 1
    shape = statistic(rows).shape
    if count < 2:
        return np.full((2, *shape), np.nan)

    def of_patients(drawn: Rows) -> Floats:
        return statistic(rows.repeat(np.bincount(drawn, minlength=count)[patients])).ravel()

    with warnings.catch_warnings():
        # A resample may lack a rare class. SciPy would warn, and give up on the whole interval.
        warnings.simplefilter("ignore", RuntimeWarning)
        values = stats.bootstrap(
            (np.arange(count),),
            of_patients,
            n_resamples=RESAMPLES,
            vectorized=False,
            method="percentile",
            random_state=np.random.default_rng(0),
        ).bootstrap_distribution
        return np.asarray(np.nanpercentile(values, (2.5, 97.5), axis=-1)).reshape(2, *shape)


def wilson(share: float, count: int) -> Interval:
    """Wilson's 95% interval, which unlike the bootstrap keeps its width at 0 and 1."""
    low, high = stats.binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(low), float(high)
