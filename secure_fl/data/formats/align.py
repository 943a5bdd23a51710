"""Putting a mask on the grid of its image, where a viewer would show the two lined up.

A header may also be plain wrong, and then a viewer shows them apart. So a mask on another grid is
accepted only if that grid was evidently made from the image's.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from secure_fl.data.formats.geometry import Affine, turned_slices
from secure_fl.data.formats.scan import Geometry, Scan, Unusable, by

TOLERANCE = 0.25
"""How far a pixel may lie from its place, in pixels. Headers round their numbers."""
ONE_SIDED = "and their masks do not both state an orientation; see that they line up"
CROPPED = "have a mask that covers only a part of them; the rest is taken as background"
SLICE_FOR_SLICE = "have tilted or uneven slices and a mask that does not; it is read slice by slice"
RESAMPLED = "have a mask on another grid, which is resampled to theirs"
OTHER_AFFINE = (
    "have a mask that lies on another transform or unit of their header, as ITK or nibabel saves "
    "it; it is read voxel for voxel"
)
_REMEDY = "Save the mask on the grid of its image"
_MARGIN = 3
"""The most empty pixels that a crop to a structure's extent leaves around it."""

Placed = tuple[NDArray[Any], tuple[str, ...]]
"""(channels, three axes) on the image's grid, and notes for the user."""


def solid(geometry: Geometry) -> Geometry:
    """Give a geometry three axes and a square affine. A flat one is a slice about 1 mm thick."""
    affine = np.asarray(geometry.affine)[:3]
    if len(geometry.shape) == 2:
        normal = np.cross(affine[:, 0], affine[:, 1])
        thickness = max(1, *np.linalg.norm(affine[:, :2], axis=0))
        affine = np.insert(affine, 2, normal * thickness / np.linalg.norm(normal), axis=1)
    square = np.vstack([affine, [0, 0, 0, 1]])
    return replace(geometry, shape=(*geometry.shape, 1)[:3], affine=square)


def _between(source: Geometry, target: Geometry) -> Affine:
    return np.linalg.solve(np.asarray(target.affine), np.asarray(source.affine)).astype(np.float64)


def to_index(geometry: Geometry, axis: int, places: NDArray[Any]) -> NDArray[Any]:
    """Turn places along an axis, in the affine's units, into fractional indices."""
    if not (geometry.uneven and geometry.uneven.axis == axis):
        return places
    centres = geometry.centres(axis)
    before = np.minimum(places - centres[0], 0) / (centres[1] - centres[0])
    beyond = np.maximum(places - centres[-1], 0) / (centres[-1] - centres[-2])
    return np.asarray(np.interp(places, centres, np.arange(len(centres))) + before + beyond)


def _directions(geometry: Geometry) -> NDArray[Any]:
    steps = np.asarray(geometry.affine)[:3, :3]
    return np.asarray(steps / np.linalg.norm(steps, axis=0))


def turned(array: NDArray[Any], mask: Geometry, image: Geometry) -> tuple[NDArray[Any], Geometry]:
    """Swap and reverse the axes of a solid mask until they run most like the image's."""
    cosines = np.eye(4)
    cosines[:3, :3] = _directions(image).T @ _directions(mask)
    turn = orientations.io_orientation(cosines)
    affine = mask.affine @ orientations.inv_ornt_aff(turn, mask.shape)
    array = np.moveaxis(orientations.apply_orientation(np.moveaxis(array, 0, -1), turn), -1, 0)
    return array, Geometry(array.shape[1:], affine, turned_slices(mask.uneven, turn))


def lattice(mask: Geometry, image: Geometry) -> list[NDArray[Any]] | None:
    """Return, for each axis, the image's index at each of a turned mask's pixels.

    Returns None unless the mask's pixels lie on the image's, or on its grid carried further.
    """
    matrix, centres = _between(mask, image), [mask.centres(axis) for axis in range(3)]
    middle = np.array([(each[0] + each[-1]) / 2 for each in centres])
    reach, found = np.array([each[-1] for each in centres]) - middle, []
    for axis in range(3):
        across = matrix[axis, :3] * (np.arange(3) != axis)
        places = matrix[axis, axis] * centres[axis] + across @ middle + matrix[axis, 3]
        indices = to_index(image, axis, places)
        if np.abs(indices - np.rint(indices)).max() + np.abs(across) @ reach > TOLERANCE:
            return None
        found.append(np.rint(indices).astype(np.intp))
    return found


def _outside() -> Unusable:
    return Unusable(f"marks pixels that lie outside the image. See that it is its mask. {_REMEDY}")


def pasted(
    array: NDArray[Any], indices: list[NDArray[Any]], shape: tuple[int, ...]
) -> NDArray[Any]:
    """Put (channels, *axes) at `indices` of an empty grid."""
    inside = [(each >= 0) & (each < size) for each, size in zip(indices, shape, strict=True)]
    kept = array[np.ix_(np.ones(len(array), dtype=np.bool_), *inside)]
    if np.count_nonzero(kept) < np.count_nonzero(array):
        raise _outside()
    result = np.zeros((len(array), *shape), dtype=array.dtype)
    places = (each[within] for each, within in zip(indices, inside, strict=True))
    result[np.ix_(np.arange(len(array)), *places)] = kept
    return result


def _is_crop(array: NDArray[Any], starts: list[int], shape: tuple[int, ...]) -> bool:
    """Tell a cropped or padded mask from one that was moved, or resized under the old header."""
    sizes = array.shape[1:]
    if any(start and own == size for start, own, size in zip(starts, sizes, shape, strict=True)):
        return False
    cut = [axis for axis in range(3) if sizes[axis] != shape[axis]]
    in_a_corner = all(starts[axis] in (0, shape[axis] - sizes[axis]) for axis in cut)
    if not in_a_corner or (len(cut) == 1 and 1 < sizes[cut[0]] < shape[cut[0]]):
        return True
    # Only the structure itself can now show that the mask was cropped to it.
    for axis in cut:
        marked = np.flatnonzero(np.any(array, axis=tuple({0, 1, 2, 3} - {axis + 1})))
        if not (len(marked) and 1 < sizes[axis] < shape[axis]):
            return False
        if (marked[0] if starts[axis] else sizes[axis] - 1 - marked[-1]) > _MARGIN:
            return False
    return True


def _is_tilted(geometry: Geometry) -> bool:
    return not np.allclose(_directions(geometry).T @ _directions(geometry), np.eye(3), atol=1e-3)


def _slice_for_slice(mask: Geometry, image: Geometry) -> bool:
    """Whether the mask has the image's slices, on the square and even grid that ITK gives them."""
    if mask.shape != image.shape or mask.uneven:
        return False
    if not (image.uneven or _is_tilted(image) != _is_tilted(mask)):
        return False
    error = _between(mask, image)[:3] - np.eye(4)[:3]
    for axis in [image.uneven.axis] if image.uneven else range(3):
        in_plane = np.abs(np.delete(error[:, :3] * mask.shape, axis, axis=1)).max()
        ends = (error[:, 3] + end * error[:, axis] for end in (0, mask.shape[axis] - 1))
        # ITK steps by the distance between slices, taken along the table or along their normal.
        gaps, step = np.diff(image.centres(axis)), 1 + error[axis, axis]
        slack = 1.01 / min(abs(np.linalg.det(_directions(each))) for each in (mask, image))
        steps_alike = gaps.min(initial=1) / slack <= step <= gaps.max(initial=1) * slack
        if steps_alike and max(in_plane, min(np.abs(end).max() for end in ends)) <= TOLERANCE:
            return True
    return False


def _squared(image: Geometry) -> Iterator[Geometry]:
    """Yield the grids that ITK may give a tilted or uneven series: square, from its first slice."""
    if image.first_slice is None or not (image.uneven or _is_tilted(image)):
        return
    (axis, first), affine = image.first_slice, np.asarray(image.affine)
    true, normal = affine[:3, axis], np.cross(*np.delete(affine[:3, :3], axis, axis=1).T)
    along = normal * (normal @ true) / (normal @ normal)
    for step in (along * np.linalg.norm(true) / np.linalg.norm(along), along):
        square = affine.copy()
        square[:3, axis], square[:3, 3] = step, affine[:3, 3] + first * (true - step)
        yield Geometry(image.shape, square)


def on_lattice(paste: Callable[[Geometry], NDArray[Any] | None], image: Geometry) -> Placed | None:
    """Try `paste` on the image's grid, and then on ITK's versions of it."""
    for grid in (image, *_squared(image)):
        if (array := paste(grid)) is not None:
            return array, (SLICE_FOR_SLICE,) * (grid is not image)
    return None


def _corners(geometry: Geometry) -> NDArray[Any]:
    ends = (geometry.centres(axis)[[0, -1]] for axis in range(3))
    return np.array([[*corner, 1] for corner in itertools.product(*ends)]).T


def _has_same_field(mask: Geometry, image: Geometry) -> bool:
    """Whether the mask's grid is the box around the image, as resampling the image would make."""
    matrix = _between(image, mask)[:3]
    box, own = matrix @ _corners(image), _corners(mask)[:3]
    slack = np.maximum(1, np.abs(matrix[:, :3]).sum(axis=1))
    off = np.maximum(*(np.abs(end(box, axis=1) - end(own, axis=1)) for end in (np.min, np.max)))
    same_pixels = np.allclose(matrix[:, :3], np.eye(3), atol=0.01)
    return mask.shape != image.shape and not same_pixels and bool((off <= slack).all())


def resampled(array: NDArray[Any], mask: Geometry, image: Geometry) -> NDArray[Any]:
    """Give each of the image's pixels the value of the mask's nearest one."""
    forward, backward = _between(mask, image)[:3], _between(image, mask)[:3]
    marked = np.nonzero(np.any(array, axis=0))
    points = np.array([mask.centres(axis)[marked[axis]] for axis in range(3)])
    for axis, size in enumerate(image.shape):
        at = to_index(image, axis, forward[axis, :3] @ points + forward[axis, 3])
        slack = 0.5 + np.abs(forward[axis, :3]).sum()
        if at.min(initial=0) < -slack or at.max(initial=0) > size - 1 + slack:
            raise _outside()
    result = np.zeros((len(array), *image.shape), dtype=array.dtype)
    plane = np.array(np.meshgrid(image.centres(1), image.centres(2), indexing="ij"))
    for index, centre in enumerate(image.centres(0)):
        start = backward[:, 0] * centre + backward[:, 3]
        places = np.tensordot(backward[:, 1:3], plane, axes=1) + start[:, None, None]
        nearest = np.floor([to_index(mask, a, places[a]) + 0.501 for a in range(3)]).astype(np.intp)
        inside = ((nearest >= 0) & (nearest < np.reshape(mask.shape, (3, 1, 1)))).all(axis=0)
        result[:, index, inside] = array[(slice(None), *nearest[:, inside])]
    return result


def difference(other: Geometry, image: Geometry) -> str:
    """Say how a grid that does not match the image's differs from it."""
    sizes = f"is {by(other.shape)}, but the image is {by(image.shape)}"
    if other.shape != image.shape:
        return sizes
    corners = [np.asarray(each.affine) @ _corners(each) for each in map(solid, (other, image))]
    apart = np.linalg.norm(corners[0] - corners[1], axis=0).max()
    return f"has another affine than the image, and lies up to {apart:.3g} mm from it"


def is_same_grid(other: Geometry, image: Geometry) -> bool:
    """Whether two grids have the same pixels in the same order, but for rounding."""
    if other.shape != image.shape or other.affine is None or image.affine is None:
        return other.shape == image.shape
    if np.array_equal(other.affine, image.affine) and other.uneven == image.uneven:
        return True
    indices = lattice(solid(other), solid(image))
    return indices is not None and all((each == np.arange(len(each))).all() for each in indices)


def _placed(array: NDArray[Any], mask: Geometry, image: Geometry) -> Placed | None:
    array, mask = turned(array, mask, image)
    if _slice_for_slice(mask, image):
        return array, (SLICE_FOR_SLICE,)

    def paste(grid: Geometry) -> NDArray[Any] | None:
        indices = lattice(mask, grid)
        if not (indices and all((np.diff(each) == 1).all() for each in indices)):
            return None
        is_crop = _is_crop(array, [int(each[0]) for each in indices], grid.shape)
        return pasted(array, indices, grid.shape) if is_crop else None

    if placed := on_lattice(paste, image):
        partial = any(own < size for own, size in zip(mask.shape, image.shape, strict=True))
        return placed[0], (*placed[1], *[CROPPED] * partial)
    return (resampled(array, mask, image), (RESAMPLED,)) if _has_same_field(mask, image) else None


def _readings(mask: Geometry, image: Geometry) -> list[tuple[Geometry, tuple[str, ...]]]:
    """Return where the mask lies if it was made on each of the image's affines, likeliest first."""
    readings: list[tuple[Geometry, tuple[str, ...]]] = [(mask, ())]

    def is_the_masks(affine: Affine) -> bool:
        close = 1e-3 * np.abs(affine[:3, :3]).max()
        return any(np.allclose(own, affine, atol=close) for own in mask.file_affines[:1])

    for other in image.file_affines[1:] if mask.affine is not None else ():
        used = image.file_affines[0]
        if np.isfinite(other).all() and np.linalg.det(other) and not np.allclose(other, used):
            back = (used @ np.linalg.inv(other))[:3]
            moved = back[:, :3] @ np.asarray(mask.affine)
            moved[:, -1] += back[:, 3]
            # A mirrored transform covers the same box as the one in use, so both would fit.
            first = is_the_masks(other) and not is_the_masks(used)
            at = 0 if first else len(readings)
            readings.insert(at, (replace(mask, affine=moved), (OTHER_AFFINE,)))
    return readings


def onto(mask: Scan, image: Geometry) -> Scan:
    """Return the mask on the image's grid. Raises `Unusable` if they do not line up."""
    for own, notes in _readings(mask.geometry, image):
        placed = None
        if is_same_grid(own, image):
            placed = mask.array, (ONE_SIDED,) * ((own.affine is None) != (image.affine is None))
        elif own.affine is not None and image.affine is not None and (mask.spacing or notes):
            placed = _placed(mask.array.reshape(-1, *solid(own).shape), solid(own), solid(image))
        if placed:
            array, notes = placed[0].reshape(-1, *image.shape), (*notes, *placed[1])
            return replace(mask, array=array, affine=image.affine, uneven=image.uneven, notes=notes)
    raise Unusable(f"{difference(mask.geometry, image)}. {_REMEDY}")
