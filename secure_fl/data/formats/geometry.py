"""Turning arrays that have an affine into the one orientation of `Scan`, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from secure_fl.data.formats.scan import Scan, Uneven, Unusable, wrong_axes

Affine = NDArray[np.float64]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_PREFIXES = {
    **dict.fromkeys(("c", "centi"), 10.0),
    **dict.fromkeys(("m", "milli"), 1.0),
    # ImageJ writes the micro sign as an escape. The Greek letter looks the same.
    **dict.fromkeys(("u", "micro", "\u00b5", "\u03bc", "\\u00b5", "\\u03bc"), 1e-3),
    **dict.fromkeys(("n", "nano"), 1e-6),
    "": 1000.0,
}
_METRES = ("m", "meter", "meters", "metre", "metres")
MILLIMETRES = {
    **{prefix + unit: size for prefix, size in _PREFIXES.items() for unit in _METRES},
    **dict.fromkeys(("micron", "microns"), 1e-3),
}
"""The millimetres in each unit, by its name in lower case."""
_RAS = orientations.axcodes2ornt("RAS")


def _orientation(affine: Affine) -> NDArray[Any]:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise Unusable("has a header with zero or undefined spacing or directions. Correct it")
    return np.asarray(orientations.io_orientation(affine))


def check_axes(shape: tuple[int, ...], dims: int, cropped: bool = False) -> None:
    """Refuse a volume in a 2D study, and the reverse. A flat `shape` has an axis of length 1.

    A mask that may be `cropped` can be a single slice of a volume.
    """
    if (1 in shape) != (dims == 2) and not (cropped and dims == 3):
        raise wrong_axes([size for size in shape if size > 1] or shape, dims)


def turned_slices(uneven: Uneven | None, turn: NDArray[Any]) -> Uneven | None:
    """Follow uneven slices through one of nibabel's changes of orientation."""
    return uneven and uneven.moved(int(turn[uneven.axis, 0]), turn[uneven.axis, 1] < 0)


def place(
    array: NDArray[Any],
    affine: Affine,
    dims: int,
    *,
    measured: bool = True,
    colour: bool = False,
    notes: tuple[str, ...] = (),
    centres: NDArray[np.float64] | None = None,
    others: Iterable[Affine] = (),
) -> Scan:
    """Make a `Scan` of (three axes, channels) and a RAS affine, by swapping and reversing axes.

    `centres` are the places of uneven slices along the third axis. `others` are the affines that
    other libraries may give the same file.
    """
    turn, in_file = _orientation(affine), (affine, *others)
    affine = (affine @ orientations.inv_ornt_aff(turn, array.shape[:3]))[:3]
    array = np.moveaxis(orientations.apply_orientation(array, turn), -1, 0)
    if dims == 2:
        array, affine = _as_displayed(array, affine)
    spacing = tuple(np.linalg.norm(affine[:, :-1], axis=0).tolist()) if measured else None
    eight_bit = dims == 2 and array.dtype == np.uint8
    uneven = turned_slices(None if centres is None else Uneven(2, tuple(centres.tolist())), turn)
    return Scan(
        array, spacing, affine, colour, eight_bit, notes, uneven=uneven, file_affines=in_file
    )


def _as_displayed(array: NDArray[Any], affine: Affine) -> tuple[NDArray[Any], Affine]:
    """Turn a plane to how radiologists view it, which is also how ITK converts a picture."""
    flat = array.shape[1:].index(1)
    across, down = (axis for axis in range(3) if axis != flat)
    plane = np.swapaxes(array.squeeze(flat + 1)[:, ::-1, ::-1], 1, 2)
    corner = affine @ [*(size - 1 for size in array.shape[1:]), 1]
    return plane, np.column_stack([-affine[:, down], -affine[:, across], corner])


def unplace(labels: NDArray[np.uint8], affine: Affine, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Undo `place` for one channel: `affine` and the three axes of `shape` are the file's."""
    turn = _orientation(affine)
    if labels.ndim == 2:
        labels = labels.T[::-1, ::-1].reshape([shape[axis] for axis in np.argsort(turn[:, 0])])
    stored = orientations.apply_orientation(labels, orientations.ornt_transform(_RAS, turn))
    return np.ascontiguousarray(stored)
