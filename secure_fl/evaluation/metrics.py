"""Scores and their intervals, on plain arrays.

Accuracy and recall get Wilson's interval, with the number of patients as the sample size. The
other intervals are percentiles of 1,000 resamples of patients.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial, stats

from secure_fl.tasks.measures import Figures, Flags

Rows = NDArray[np.intp]
Interval = tuple[float, float]

RESAMPLES = 1000
NO_ROW = -1
_RESAMPLES_AT_ONCE = 100


def overlap(predicted: Flags, truth: Flags) -> tuple[int, ...]:
    """Count the pixels in both masks, in the prediction and in the truth."""
    return tuple(int(np.count_nonzero(mask)) for mask in (predicted & truth, predicted, truth))


def lesions(predicted: Flags, truth: Flags) -> tuple[int, int, int, int]:
    """Count the true lesions, those found, the predicted lesions, and the false ones among those.

    A lesion is a connected part of a mask; touching at a corner connects. It is found, or is not
    false, if it shares a pixel with the other mask.
    """
    if not (predicted.any() or truth.any()):
        return 0, 0, 0, 0
    predicted, truth = _cropped(predicted, truth)
    corners = np.ones((3,) * truth.ndim)
    (ours, claimed), (theirs, true) = (ndimage.label(mask, corners) for mask in (predicted, truth))
    confirmed, found = (len(np.unique(parts[predicted & truth])) for parts in (ours, theirs))
    return true, found, claimed, claimed - confirmed


def _cropped(predicted: Flags, truth: Flags) -> tuple[Flags, Flags]:
    (box,) = ndimage.find_objects((predicted | truth).view(np.uint8))
    return predicted[box], truth[box]


def hd95(
    predicted: Flags, truth: Flags, spacing: Sequence[float], shape: Sequence[int] = ()
) -> float:
    """The larger of the two directed 95th-percentile distances between the surfaces.

    If just one mask is empty this is the image's diagonal, so that a miss can never improve a mean.
    `shape` is the image's, if the masks are crops.
    """
    if not (predicted.any() and truth.any()):
        diagonal = float(np.linalg.norm(np.multiply(shape or truth.shape, spacing)))
        return diagonal if predicted.any() or truth.any() else 0.0
    ours, theirs = (
        np.argwhere(mask ^ ndimage.binary_erosion(mask)) * np.asarray(spacing)
        for mask in _cropped(predicted, truth)
    )
    directed = (spatial.KDTree(b).query(a)[0] for a, b in ((ours, theirs), (theirs, ours)))
    return max(float(np.percentile(distances, 95)) for distances in directed)


def bootstrap(statistic: Callable[[Rows], Figures], patients: Rows) -> Figures:
    """The low and the high ends of 95% percentile intervals over resampled patients.

    `patients` numbers each row's patient from 0. `statistic` takes (resamples, rows), in which
    shorter resamples are filled up with `NO_ROW`, and gives (resamples, ...). A figure that no
    resample defines has NaN at both ends.
    """
    rows, count = np.arange(len(patients)), int(patients.max()) + 1
    shape = statistic(rows[None]).shape[1:]
    if count < 2:
        return np.full((2, *shape), np.nan)

    def of_patients(drawn: Rows, axis: int) -> Figures:
        times = [np.bincount(each, minlength=count)[patients] for each in np.atleast_2d(drawn)]
        chosen = np.full((len(times), max(each.sum() for each in times)), NO_ROW)
        for resample, each in zip(chosen, times, strict=True):
            resample[: each.sum()] = rows.repeat(each)
        return statistic(chosen).reshape(*drawn.shape[:-1], -1).T

    with warnings.catch_warnings():
        # A resample may lack a rare class. SciPy would warn, and give up on the whole interval.
        warnings.simplefilter("ignore", RuntimeWarning)
        values = stats.bootstrap(
            (np.arange(count),),
            of_patients,
            n_resamples=RESAMPLES,
            batch=_RESAMPLES_AT_ONCE,
            vectorized=True,
            method="percentile",
            random_state=np.random.default_rng(0),
        ).bootstrap_distribution
        return np.asarray(np.nanpercentile(values, (2.5, 97.5), axis=-1)).reshape(2, *shape)


def picked(flags: Flags, rows: Rows) -> Flags:
    """Pick rows of `flags` into (resamples, rows, classes). `NO_ROW` gives false."""
    return np.asarray(flags[rows] & (rows != NO_ROW)[..., None])


def wilson(share: float, count: int) -> Interval:
    """Wilson's 95% interval, which unlike the bootstrap keeps its width at 0 and 1."""
    low, high = stats.binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(low), float(high)
