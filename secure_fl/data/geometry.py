"""Turning arrays that have an affine into the one orientation of `Scan`, and back."""

from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from secure_fl.data.scan import Scan, Unusable, wrong_axes

Affine = NDArray[np.float64]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MILLIMETRES = {
    **dict.fromkeys(("m", "meter"), 1000.0),
    "cm": 10.0,
    "mm": 1.0,
    **dict.fromkeys(("um", "micron", "microns", "\u00b5m", "\\u00B5m"), 1e-3),
    "nm": 1e-6,
}
_RAS = orientations.axcodes2ornt("RAS")


def _orientation(affine: Affine) -> NDArray[Any]:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise Unusable("has a header with zero or undefined spacing or directions. Correct it")
    return np.asarray(orientations.io_orientation(affine))


def check_axes(shape: tuple[int, ...], dims: int) -> None:
    """Refuse a volume in a 2D study, and the reverse. A flat `shape` has an axis of length 1."""
    if (1 in shape) != (dims == 2):
        raise wrong_axes([size for size in shape if size > 1] or shape, dims)


def place(
    array: NDArray[Any],
    affine: Affine,
    dims: int,
    *,
    measured: bool = True,
    colour: bool = False,
    notes: tuple[str, ...] = (),
) -> Scan:
    """Make a `Scan` of (three axes, channels) and a RAS affine, by swapping and reversing axes."""
    check_axes(array.shape[:3], dims)
    turn = _orientation(affine)
    affine = (affine @ orientations.inv_ornt_aff(turn, array.shape[:3]))[:3]
    array = np.moveaxis(orientations.apply_orientation(array, turn), -1, 0)
    if dims == 2:
        array, affine = _as_displayed(array, affine)
    spacing = tuple(np.linalg.norm(affine[:, :-1], axis=0).tolist()) if measured else None
    eight_bit = dims == 2 and array.dtype == np.uint8
    return Scan(array, spacing, affine, colour, eight_bit, notes)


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
