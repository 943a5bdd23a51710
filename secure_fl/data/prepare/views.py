"""Which way round the network sees a volume: with its acquired slices along the last axis.

Only the grid in the patient decides, never the order in which a file stores it. Axes are swapped
and reversed, and always end up right-handed, so no patient is resampled or mirrored.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.data import PreprocessingConfig
from secure_fl.data.cases import Concerns, some
from secure_fl.data.formats.scan import Scan

Vectors = NDArray[np.float64]
View = tuple[float, ...]
"""The RAS direction of each of a volume's axes in turn. Empty if the file states none."""

THICKER = 1.5
"""Slices count as thick from this many times the width of a pixel."""
_ROUNDING = 1e-3
# Any rule jumps somewhere. These jumps lie beside the round angles that people choose, so that a
# header's rounding never decides.
_OBLIQUE = math.cos(math.radians(31))
_AXIAL = math.cos(math.radians(44))
_HEAD = np.array([0.011, 0.007, 1])
_RIGHT_AND_BACK = np.array([1, -0.97, 0])
_TWIST = math.radians(1)
_OTHER_VIEW = math.cos(math.radians(46))


def keeps_slices(preprocessing: PreprocessingConfig) -> bool:
    """Whether volumes are turned by their slices. A plane that a study names is the patient's."""
    return preprocessing.volume_axes == "acquired" and preprocessing.slices == "auto"


def _directions(scan: Scan) -> Vectors:
    """Return a unit vector for each axis, as rows."""
    steps = np.eye(3) if scan.affine is None else scan.affine[:3, :3].T
    return np.asarray(steps / np.linalg.norm(steps, axis=1, keepdims=True))


def _normals(directions: Vectors) -> Vectors:
    """Return the normal of the slices along each axis. Under gantry tilt it is not the axis."""
    normals = np.linalg.inv(directions).T
    return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))


def _acquired_axis(spacing: Sequence[float], normals: Vectors) -> int | None:
    """Return the slice axis, unless the voxels are so near to cubes that it does not matter."""
    thin, middle, thick = (int(axis) for axis in np.argsort(spacing))
    if spacing[thick] >= (THICKER - _ROUNDING) * spacing[middle]:
        return thick
    # Oblique slices have no clear nearest axis in the patient. Their square pixels show them.
    is_square = [
        math.isclose(spacing[a], spacing[middle], rel_tol=_ROUNDING) for a in (thin, thick)
    ]
    odd = thick if is_square[0] else thin
    return odd if sum(is_square) == 1 and np.abs(normals[odd]).max() < _OBLIQUE else None


def _upright(normal: Vectors, axial: bool) -> Vectors:
    """Return where the three axes would ideally run, for slices with this normal of either sign."""
    normal = normal * math.copysign(1, normal[2] if axial else normal @ _RIGHT_AND_BACK)
    across = np.cross([0, 1, 0] if axial else [0, 0, 1], normal)
    across /= np.linalg.norm(across)
    # Slices between sagittal and coronal, as of a heart, may be upright or stand on a corner.
    # Aiming between the two keeps both away from the jump to the next quarter turn.
    angle = _TWIST + (0 if axial else math.pi / 4 * normal[0] * normal[1])
    across = math.cos(angle) * across + math.sin(angle) * np.cross(normal, across)
    return np.array([across, np.cross(normal, across), normal])


@dataclass(frozen=True)
class Turn:
    """From the axes of a `Scan` to those that the network sees. The default changes nothing."""

    order: tuple[int, ...] = ()
    """For each new axis, the scan's."""
    backwards: tuple[int, ...] = ()
    """The new axes that run against the scan's."""

    @classmethod
    def of(cls, scan: Scan, preprocessing: PreprocessingConfig) -> Self:
        if len(scan.shape) != 3 or not keeps_slices(preprocessing):
            return cls()
        directions = _directions(scan)
        normals = _normals(directions)
        acquired = _acquired_axis(scan.spacing or (1, 1, 1), normals)
        last = int(np.abs(normals @ _HEAD).argmax()) if acquired is None else acquired
        ideal = _upright(normals[last], acquired is None or abs(normals[last, 2]) > _AXIAL)
        in_plane = (axis for axis in range(3) if axis != last)
        first, second = sorted(in_plane, key=lambda axis: -abs(directions[axis] @ ideal[0]))
        order = first, second, last
        signs = np.sign(np.sum(directions[list(order)] * ideal, axis=1))
        signs[1] = signs[0] * signs[2] * np.sign(np.linalg.det(directions[list(order)]))
        return cls(order, tuple(np.flatnonzero(signs < 0).tolist()))

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        """Turn an array whose last axes are the scan's."""
        moved = np.moveaxis(array, [axis - 3 for axis in self.order], range(-len(self.order), 0))
        return np.flip(moved, tuple(axis - 3 for axis in self.backwards))

    def undo(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.backwards:  # Copied, since torch refuses an array that runs backwards.
            array = np.flip(array, tuple(axis - 3 for axis in self.backwards)).copy()
        return np.moveaxis(array, range(-len(self.order), 0), [axis - 3 for axis in self.order])

    def scan(self, scan: Scan) -> Scan:
        """Turn a scan whose masks are already placed, and whose units are already converted."""
        if not self.order:
            return scan
        affine, uneven = scan.affine, scan.uneven
        if affine is not None:
            affine = affine[:, [*self.order, 3]]
            for axis in self.backwards:
                affine[:, 3] += affine[:, axis] * (scan.shape[self.order[axis]] - 1)
                affine[:, axis] *= -1
        if uneven:
            axis = self.order.index(uneven.axis)
            uneven = uneven.moved(axis, axis in self.backwards)
        return replace(
            scan,
            array=self.apply(scan.array),
            spacing=scan.spacing and tuple(scan.spacing[axis] for axis in self.order),
            affine=affine,
            padding=None if scan.padding is None else self.apply(scan.padding),
            uneven=uneven,
            first_slice=None,
            measures=tuple(replace(each, line=None) for each in scan.measures),
        )


def view_of(scan: Scan) -> View:
    if scan.affine is None or len(scan.shape) != 3:
        return ()
    return tuple(_directions(scan).round(4).ravel().tolist())


def nearest_axis(scan: Scan, axis: int) -> int | None:
    """Return the patient's axis that the slices along `axis` cut across; None if oblique."""
    normal = np.abs(_normals(_directions(scan))[axis])
    return int(normal.argmax()) if normal.max() >= _OBLIQUE else None


def usual_view(views: Sequence[View]) -> View:
    """Return the view that is most like the others."""
    stated = np.array([view for view in views if view])
    return tuple(stated[(stated @ stated.mean(axis=0)).argmax()].tolist()) if len(stated) else ()


def compare_views(views: Mapping[str, View], kind: str, dims: int, concerns: Concerns) -> None:
    """Warn of the named images or sites that a model sees from another side than the rest."""
    usual = usual_view(list(views.values()))
    others = [
        name
        for name, view in views.items()
        if view and np.multiply(view, usual).reshape(3, 3).sum(axis=1).min() < _OTHER_VIEW
    ]
    if others:
        setting = "volume_axes: patient" if dims == 3 else "slices: axial"
        concerns.warn(
            f"{len(others)} of the {kind} ({some(others, 2)}) have slices that lie or are turned "
            "over 45 degrees from the usual ones, so one model sees different views. Keep to one "
            f"view, or set `preprocessing.{setting}` if the slices are thin and not oblique",
            "other",
        )
