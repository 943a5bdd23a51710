"""Changing the grid of an image, a mask or a prediction, in any number of axes."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BAND = 128

Box = tuple[slice, ...]
Bands = tuple[tuple[slice, NDArray[np.float32]], ...]


@lru_cache(maxsize=32)
def _bands(old: int, new: int, sigma: float | None) -> Bands:
    """The (new, old) matrix of a filter, as the blocks along its diagonal that are not zero.

    Without `sigma` it interpolates linearly between pixel centres, widened when shrinking so as
    not to alias. With it, it is a Gaussian.
    """
    step = old / new
    reach = max(step, 1) if sigma is None else 4 * sigma
    bands = []
    for start in range(0, new, _BAND):
        centres = (np.arange(start, min(start + _BAND, new)) + 0.5) * step - 0.5
        used = slice(max(0, int(centres[0] - reach)), min(old, int(centres[-1] + reach) + 2))
        distance = np.minimum(np.abs(np.arange(old)[used] - centres[:, None]) / reach, 1)
        weights = 1 - distance if sigma is None else np.exp(-8 * distance**2) * (distance < 1)
        bands.append((used, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)))
    return tuple(bands)


def _along(array: NDArray[Any], axis: int, bands: Bands) -> NDArray[np.float32]:
    turned = np.ascontiguousarray(np.swapaxes(array, axis, -1))
    parts = [turned[..., used] @ weights.T for used, weights in bands]
    return np.concatenate(parts, axis=-1).swapaxes(axis, -1)


def blur(image: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    """A Gaussian filter over all axes but the first."""
    for axis, size in enumerate(image.shape[1:], start=1):
        image = _along(image, axis, _bands(size, size, sigma))
    return np.ascontiguousarray(image)


def resize(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Stretch the last axes to `shape`."""
    result = np.asarray(array, dtype=np.float32)
    for axis, new in enumerate(shape, start=-len(shape)):
        if result.shape[axis] != new:
            result = _along(result, axis, _bands(result.shape[axis], new, None))
    return np.ascontiguousarray(result)


def strongest(
    maps: Iterable[tuple[int, NDArray[Any]]], shape: tuple[int, ...]
) -> NDArray[np.uint8]:
    """Give each pixel of `shape` the class whose map is highest, holding one map at a time."""
    labels = np.zeros(shape, dtype=np.uint8)
    best = np.full(shape, -np.inf, dtype=np.float32)
    for index, strength in maps:
        resized = resize(strength, shape)
        labels[resized > best] = index
        np.maximum(best, resized, out=best)
    return labels


def resize_labels(
    labels: NDArray[np.uint8], shape: tuple[int, ...], same_ties: bool = True
) -> NDArray[np.uint8]:
    """Each new pixel takes the class that covers most of it.

    Rounding decides between classes that cover equal shares. With `same_ties` it does so as if each
    class had been resized whole, which takes longer.
    """
    if labels.shape == shape:
        return labels
    if labels.ndim < 3:
        return strongest(((int(index), labels == index) for index in np.unique(labels)), shape)
    # An organ fills a small part of a volume, and there may be a hundred.
    result = np.zeros(shape, dtype=np.uint8)
    best = np.zeros(shape, dtype=np.float32)
    everything = tuple(slice(0, size) for size in labels.shape)
    for index, box in {0: everything, **boxes_of(labels)}.items():
        cover, reached = _resized_part(labels[box] == index, box, labels.shape, shape, same_ties)
        result[reached][cover > best[reached]] = index
        np.maximum(best[reached], cover, out=best[reached])
    return result


def boxes_of(labels: NDArray[np.uint8]) -> dict[int, Box]:
    """Return the smallest box around each value but 0, in ascending order."""
    from scipy import ndimage

    # SciPy walks the last axis first, which is slow unless the array lies that way.
    order = 1 if abs(labels.strides[-1]) <= abs(labels.strides[0]) else -1
    found = ndimage.find_objects(labels if order == 1 else labels.T)
    return {value: box[::order] for value, box in enumerate(found, 1) if box}


def loses_a_piece(labels: NDArray[np.uint8], kept: NDArray[np.uint8], ignored: int) -> bool:
    """Whether some connected piece of a class has no pixel of that class in `kept`."""
    from scipy import ndimage

    for value, box in boxes_of(labels).items():
        if value != ignored:
            own = np.ascontiguousarray(labels[box] == value)
            pieces, count = ndimage.label(own, np.ones((3,) * own.ndim))
            if np.count_nonzero(np.bincount(pieces[own & (kept[box] == value)])) < count:
                return True
    return False


def _resized_part(
    part: NDArray[Any], box: Box, old: tuple[int, ...], new: tuple[int, ...], same_ties: bool
) -> tuple[NDArray[np.float32], Box]:
    """As `resize`, of a volume that is 0 outside `box`. Returns only the box that it reaches."""
    values, reached, sizes = part.astype(np.float32), list(box), list(old)
    for axis in (axis for axis in range(3) if old[axis] != new[axis]):
        # `_along` takes a product for each plane, and how that rounds depends on the plane's shape.
        whole = {0, 1, 2} - {0 if axis else 2} if same_ties else {axis}
        margins = [(0, 0)] * 3
        for each in whole:
            margins[each] = reached[each].start, sizes[each] - reached[each].stop
        values = np.pad(values, margins) if np.any(margins) else values
        values = _along(values, axis, _bands(old[axis], new[axis], None))
        used = np.flatnonzero(matrix_of(old[axis], new[axis])[:, box[axis]].any(axis=1))
        reached[axis], sizes[axis] = slice(used[0], used[-1] + 1), new[axis]
        values = values[tuple(reached[a] if a in whole else slice(None) for a in range(3))]
    return values, tuple(reached)


@lru_cache(maxsize=8)
def matrix_of(old: int, new: int) -> NDArray[np.float32]:
    """The (new, old) matrix by which `resize` changes one axis."""
    matrix = np.zeros((new, old), np.float32)
    for number, (used, weights) in enumerate(_bands(old, new, None)):
        matrix[number * _BAND : (number + 1) * _BAND, used] = weights
    return matrix


def interpolated(
    array: NDArray[Any], axis: int, old: NDArray[Any], new: NDArray[Any]
) -> NDArray[np.float32]:
    """Resample one axis linearly, from the ascending places `old` to the places `new`."""
    weights = np.array([np.interp(new, old, unit) for unit in np.eye(len(old))], np.float32)
    return np.moveaxis(np.moveaxis(array.astype(np.float32), axis, -1) @ weights, -1, axis)


def pad(array: NDArray[Any], least: tuple[int, ...], value: float = 0) -> NDArray[Any]:
    """Add `value` evenly on both sides of the last axes, up to `least`."""
    lead = array.ndim - len(least)
    missing = [max(0, want - have) for want, have in zip(least, array.shape[lead:], strict=True)]
    if not any(missing):
        return array
    widths = [(0, 0)] * lead + [(n // 2, n - n // 2) for n in missing]
    return np.pad(array, widths, constant_values=value)


def unpad(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Undo `pad`."""
    extra = [have - want for have, want in zip(array.shape[-len(shape) :], shape, strict=True)]
    kept = [slice(n // 2, n // 2 + size) for n, size in zip(extra, shape, strict=True)]
    return array[(slice(None),) * (array.ndim - len(shape)) + tuple(kept)]
