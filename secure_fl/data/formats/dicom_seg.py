"""Reading a DICOM segmentation onto the grid of an image."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats import align
from secure_fl.data.formats.dicom_frames import Frame, frame_affine, parallel_planes
from secure_fl.data.formats.layers import Structure, layered, with_gaps_noted
from secure_fl.data.formats.scan import Geometry, Scan, Uneven, Unusable, by, check_size
from secure_fl.data.formats.seg_pixels import SegPixels

HALF_A_PIXEL = "have a SEG that lies about half a pixel beside them; it is read pixel for pixel"
_SAME_SLICE = 0.01
"""In millimetres."""
_OWN_SERIES = "Pair it with the series that it was drawn on"

Space = Literal["same", "other series", "unstated"]
"""Whether a SEG shares the image's frame of reference, and was then drawn on another series."""


def _unplaced(seg: SegPixels, image: Geometry) -> Scan:
    """Read the SEG of an image that has no position in space, such as a radiograph."""
    shape = (seg.frames[0].header.Rows, seg.frames[0].header.Columns)
    if shape != image.shape:
        raise Unusable(f"is {by(shape)}, but the image is {by(image.shape)}. {_OWN_SERIES}")

    own, places = [], set()
    for frame in seg.frames:
        sources = frame.value("SourceImageSequence") or ()
        uids = frozenset(source.get("ReferencedSOPInstanceUID") for source in sources)
        if not (uids and image.ids.instance) or image.ids.instance in uids:
            if {s.get("SpatialLocationsPreserved") for s in sources} & {"NO", "REORIENTED_ONLY"}:
                raise Unusable("says that its pixels do not match its image's. Export it again")
            own.append(frame)
            places.add((str(frame.plane()), image.ids.instance or uids))
    if len(places) != 1:
        raise Unusable("was drawn on another image. Pair it with that one")
    return layered(seg.structures(own, [0] * len(own)), (*shape, 1), 2)


def _own_grid(frames: Sequence[Frame]) -> tuple[Geometry, NDArray[Any]]:
    """Return the grid of the slices that are stored, which may leave gaps, and each frame's slice.

    The grid's third step is the SEG's own spacing, as far as that can be told.
    """
    planes = parallel_planes(frames)
    normal = np.cross(planes[0, :, 0], planes[0, :, 1])
    normal /= np.linalg.norm(normal)
    order = np.argsort(heights := planes[:, :, 2] @ normal)
    is_new = np.diff(heights[order], prepend=-np.inf) > _SAME_SLICE
    slices = (np.cumsum(is_new) - 1)[np.argsort(order)]
    firsts = planes[order[is_new]]
    offsets = firsts[:, :, 2] - firsts[0, :, 2]
    rise = offsets @ normal
    stated = frames[0].value("SpacingBetweenSlices") or frames[0].value("SliceThickness")
    step = np.diff(rise).min(initial=abs(float(stated or 0)) or np.inf)
    step = step if np.isfinite(step) else 1.0
    # With gantry tilt, slices do not follow each other along their normal.
    direction = offsets[-1] / rise[-1] if len(rise) > 1 else normal
    astray = planes[:, :, 2] - firsts[0, :, 2] - np.outer(rise[slices], direction)
    if np.abs(np.linalg.pinv(planes[0, :, :2]) @ astray.T).max() > align.TOLERANCE:
        raise Unusable("has frames that are shifted sideways against each other. Export it again")
    shape = (frames[0].header.Rows, frames[0].header.Columns, len(rise))
    affine = frame_affine(firsts[0], direction * step)
    return Geometry(shape, affine, Uneven(2, tuple((rise / step).tolist()))), slices


def _thickness(frame: Frame, space: Space) -> float:
    """Return how thick a frame is, or 0 if it stands for just one of the image's slices."""
    sources = frame.value("SourceImageSequence") or []
    # Such a frame copies its slice's thickness, which may be several times the series' spacing.
    if (
        space == "same"
        and len(sources) == 1
        and sources[0].get("SpatialLocationsPreserved") != "NO"
    ):
        return 0
    stated = (frame.value(name) for name in ("SpacingBetweenSlices", "SliceThickness"))
    return min((abs(float(each)) for each in stated if each), default=0)


def _slice_by_slice(
    array: NDArray[Any], own: Geometry, thickness: float, image: Geometry
) -> NDArray[Any] | None:
    """Put each stored slice on the image's slice at its place. Returns None if there is none."""
    array, own = align.turned(array, own, image)
    indices = align.lattice(own, image)
    if indices is None or own.uneven is None:
        return None
    across = own.uneven.axis
    step = np.linalg.norm(np.asarray(image.affine)[:3, across])
    gaps = np.diff(indices[across])
    # Every other slice of the image: a SEG with thicker slices, and not one that leaves gaps.
    thicker = not image.uneven and len(gaps) and gaps.min() > 1 and thickness > 1.5 * step
    in_plane = all((np.diff(each) == 1).all() for a, each in enumerate(indices) if a != across)
    if thicker or not in_plane or not gaps.all():
        return None
    return align.pasted(array, indices, image.shape)


def _without_gaps(array: NDArray[Any], own: Geometry) -> tuple[NDArray[Any], Geometry]:
    """Return the SEG on its own even grid, with the empty slices that it leaves out."""
    centres = own.centres(2)
    gaps, slices = np.diff(centres), np.arange(round(centres[-1]) + 1)
    check_size((*array.shape[:-1], len(slices)))
    nearest = np.searchsorted(centres[:-1] + gaps / 2, slices)
    filled = array[..., nearest] * (np.abs(centres[nearest] - slices) <= 0.5)
    return filled, Geometry(filled.shape[1:], own.affine)


def _in_plane_of(frames: Sequence[Frame], image: Geometry) -> list[Frame]:
    """Keep the frames that lie on a flat image, which is one slice of the outlined series."""
    back = np.linalg.inv(np.asarray(image.affine))[2] * [-1, -1, 1, 1]
    planes = parallel_planes(frames)
    if np.abs(back[:3] @ planes[0, :, :2]).max() > 1e-3:
        raise Unusable(f"has slices that cross the image. {_OWN_SERIES}")
    depths = np.abs(planes[:, :, 2] @ back[:3] + back[3])
    return [frame for frame, depth in zip(frames, depths, strict=True) if depth <= align.TOLERANCE]


def _offset(own: Geometry, image: Geometry) -> NDArray[Any]:
    """Return where a grid's first pixel lies, as fractional indices of the image."""
    place = np.linalg.solve(np.asarray(image.affine), np.asarray(own.affine)[:, 3])
    return np.array([align.to_index(image, axis, place[axis]) for axis in range(3)])


def _recentred(own: Geometry, image: Geometry, axis: int) -> Geometry:
    """Undo a writer's taking a pixel's corner for its centre, if the frames span the image."""
    _, turned = align.turned(np.broadcast_to(False, (1, *own.shape)), own, image)
    shift = _offset(turned, image) * (np.arange(3) != axis)
    spans = np.array_equal(np.delete(turned.shape, axis), np.delete(image.shape, axis))
    if not (spans and align.TOLERANCE < np.abs(shift).max() < 0.5 + align.TOLERANCE):
        return own
    affine = np.array(own.affine)
    affine[:, 3] -= np.asarray(image.affine)[:, :3] @ shift
    return replace(own, affine=affine)


def _placed(
    structures: Iterable[Structure], own: Geometry, first: Frame, image: Geometry, space: Space
) -> Scan:
    mask = layered(structures, own.shape, 2)
    paste = partial(_slice_by_slice, mask.array, own, _thickness(first, space))
    if direct := align.on_lattice(paste, image):
        return replace(mask, array=direct[0], notes=direct[1])
    array, own = _without_gaps(mask.array, own)
    pixels = [np.sort(np.linalg.norm(np.asarray(g.affine)[:3, :3], axis=0)) for g in (own, image)]
    alike = np.allclose(pixels[0], pixels[1], rtol=0.01)
    # With the pixel size of the very series that it names, a SEG beside that grid is misplaced.
    if space == "other series" or (space == "same" and not alike):
        return replace(mask, array=align.resampled(array, own, image), notes=(align.RESAMPLED,))
    try:
        placed = Scan(array, tuple(pixels[0]), np.asarray(own.affine)[:3], segments=mask.segments)
        return align.onto(placed, image)
    except Unusable:
        if (apart := np.abs((_offset(own, image) + 0.5) % 1 - 0.5).max()) <= align.TOLERANCE:
            raise
        raise Unusable(
            f"is shifted by {apart:.1f} pixels or slices against the image's grid. {_OWN_SERIES}"
        ) from None


def read(path: Path, header: Any, image: Geometry, space: Space) -> Scan:
    """Return the segments as layers on the image's grid, with three axes."""
    seg = SegPixels(path, header)
    if len(image.shape) == 2 and (image.affine is None or seg.frames[0].plane() is None):
        return _unplaced(seg, image)
    flat, image = len(image.shape) == 2, align.solid(image)
    if not (frames := _in_plane_of(seg.frames, image) if flat else seg.frames):
        return layered(seg.structures([], []), image.shape, 2)
    stated, slices = _own_grid(frames)
    through = np.linalg.solve(np.asarray(image.affine), np.asarray(stated.affine))[:3, :2]
    axis = int(np.abs(np.cross(*through.T)).argmax())
    same_pixels = np.allclose(np.abs(through).max(axis=0), 1, atol=1e-3)
    own = _recentred(stated, image, axis) if same_pixels and space != "other series" else stated
    place = partial(_placed, own=own, first=frames[0], image=image, space=space)

    def judged(structure: Structure) -> Structure:
        try:
            place([structure])
        except Unusable as error:
            return replace(structure[0], elsewhere=True, fault=str(error)), {}
        return structure

    try:
        mask = place(seg.structures(frames, slices.tolist()))
    except Unusable:
        place([])  # Raises if the grid is at fault, and not some segment that the study may skip.
        mask = place(map(judged, seg.structures(frames, slices.tolist())))
    notes = (*mask.notes, *[HALF_A_PIXEL] * (own is not stated))
    return with_gaps_noted(replace(mask, notes=notes), axis)
