"""Scores and their intervals, on plain arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]

RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 100
_Z_95 = 1.959964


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


def _surface(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The positions of the pixels that share a side with the outside."""
    padded, inner = np.pad(mask, 1), mask.copy()
    for axis in range(mask.ndim):
        for beside in (slice(None, -2), slice(2, None)):
            inner &= padded[tuple(beside if i == axis else slice(1, -1) for i in range(mask.ndim))]
    return np.argwhere(mask & ~inner)


def hd95(predicted: NDArray[np.bool_], truth: NDArray[np.bool_], spacing: Sequence[float]) -> float:
    """The larger of the two directed 95th-percentile distances between the surfaces.

    If just one mask is empty this is the image's diagonal, so that a miss can never improve a mean.
    """
    if not (predicted.any() and truth.any()):
        one_sided = predicted.any() or truth.any()
        return float(np.linalg.norm(np.multiply(truth.shape, spacing))) if one_sided else 0.0
    from scipy.spatial import KDTree

    ours, theirs = (_surface(mask) * np.asarray(spacing) for mask in (predicted, truth))
    directed = (KDTree(b).query(a)[0] for a, b in ((ours, theirs), (theirs, ours)))
    return max(float(np.percentile(distances, 95)) for distances in directed)


# The statistics below take (resamples, cases) weights, and give one value for each resample.


def weighted_mean(values: NDArray[Any], weights: Floats) -> Floats:
    """NaN where no case has weight."""
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ values / weights.sum(axis=1), dtype=np.float64)


def _mean_of_defined(rows: Sequence[Floats]) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(rows, axis=0) / np.isfinite(rows).sum(axis=0))


def recall(truth: NDArray[Any], probabilities: Floats, index: int, weights: Floats) -> Floats:
    return weighted_mean(probabilities.argmax(axis=1) == index, weights * (truth == index))


def class_auc(truth: NDArray[Any], probabilities: Floats, index: int, weights: Floats) -> Floats:
    """The chance that a case of this class outranks one of another; ties count half."""
    order = np.argsort(probabilities[:, index])
    starts = np.unique(probabilities[order, index], return_index=True)[1]
    ranked, is_class = weights[:, order], truth[order] == index
    ours = np.add.reduceat(ranked * is_class, starts, axis=1)
    others = np.add.reduceat(ranked * ~is_class, starts, axis=1)
    beaten = others.cumsum(axis=1) - others / 2
    with np.errstate(invalid="ignore"):
        return np.asarray((ours * beaten).sum(axis=1) / (ours.sum(axis=1) * others.sum(axis=1)))


def balanced_accuracy(truth: NDArray[Any], probabilities: Floats, weights: Floats) -> Floats:
    """Mean recall over the classes that occur."""
    return _mean_of_defined([recall(truth, probabilities, c, weights) for c in np.unique(truth)])


def auc(truth: NDArray[Any], probabilities: Floats, weights: Floats) -> Floats:
    """Mean one-against-the-rest AUC over the classes that occur; NaN if only one does."""
    return _mean_of_defined([class_auc(truth, probabilities, c, weights) for c in np.unique(truth)])


def bootstrap(statistic: Callable[[Floats], Floats], patients: NDArray[np.intp]) -> Interval | None:
    """A 95% percentile interval over resampled patients; `patients` has each case's number."""
    count = int(patients.max()) + 1
    if count < 2:
        return None
    rng, chances = np.random.default_rng(0), np.full(count, 1 / count)
    draws = (
        rng.multinomial(count, chances, _RESAMPLES_AT_ONCE).astype(np.float64)
        for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE)
    )
    values = np.concatenate([statistic(draw[:, patients]) for draw in draws])
    if not np.isfinite(values).any():
        return None
    low, high = np.nanpercentile(values, (2.5, 97.5))
    return float(low), float(high)


def wilson(share: float, count: int) -> Interval:
    """Wilson's 95% interval, which unlike the bootstrap keeps its width at 0 and 1."""
    pull = _Z_95**2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, middle - half), min(1.0, middle + half)
