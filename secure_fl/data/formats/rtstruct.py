"""Filling the contours of a DICOM RT structure set on the slices of an image.

Overlapping contours give their union, unless they are CLOSEDPLANAR_XOR. Points and open lines mark
nothing, and a slab's thickness and offset are not applied. A structure in another frame of
reference is left out, and one that lies between or beyond the slices is refused.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.align import TOLERANCE, solid, to_index
from secure_fl.data.formats.geometry import LPS_TO_RAS
from secure_fl.data.formats.layers import Structure, layered, with_gaps_noted
from secure_fl.data.formats.scan import Geometry, Scan, Segment, Unusable

OVERLAP = "have contours that overlap on a slice. They are read as their union, and not as holes"
OPEN = "have points or open lines, which have no inside and mark nothing"
POINTS_LOST = "have contours with fewer points than they state. Export them in Implicit VR"
SLABS = (
    "state a slab that is offset, or thicker than a slice. Each contour marks only its own slice"
)
_WHOLE_SERIES = "Pair it with the whole series that it was drawn on"
_ON_THE_LINE = 0.02
"""In pixels. Contours are written with few decimals."""

Points = NDArray[np.float64]
"""(points, axes), as fractional indices."""


@dataclass(frozen=True, eq=False, repr=False)
class _Contour:
    points: Points
    closed: bool
    xor: bool
    notes: tuple[str, ...]


def _runs(first: NDArray[Any], stop: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return every whole number in each range [first, stop), and the range that it is from."""
    counts = np.maximum(stop - first, 0).astype(np.intp)
    owner = np.repeat(np.arange(len(counts)), counts)
    along = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    return (first[owner] + along).astype(np.intp), owner


def _crossings(starts: Points, ends: Points, rows: int, reach: float) -> tuple[Any, Any]:
    """Return the row and column at which edges cross each row, when lengthened by `reach`."""
    low, high = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    row, edge = _runs(*np.ceil([low - reach, high + reach]).clip(0, rows))
    start, run = starts[edge], (ends - starts)[edge]
    share = (row - start[:, 0]) / np.where(run[:, 0], run[:, 0], np.inf)
    return row, start[:, 1] + share.clip(0, 1) * run[:, 1]


def _inside(contour: Points, shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the flat positions of the pixels whose centres lie inside a contour."""
    row, column = _crossings(contour, np.roll(contour, -1, axis=0), shape[0], 0)
    turns = np.sort(row * shape[1] + np.ceil(column).clip(0, shape[1]))
    return _runs(turns[::2], turns[1::2])[0]


def _on_lines(contours: Sequence[Points], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    starts = np.concatenate(contours)
    ends = np.concatenate([np.roll(contour, -1, axis=0) for contour in contours])
    marked = np.zeros(shape, np.bool_)
    for view, order in ((marked, [0, 1]), (marked.T, [1, 0])):
        row, column = _crossings(starts[:, order], ends[:, order], len(view), _ON_THE_LINE)
        nearest = np.rint(column)
        hit = (np.abs(column - nearest) <= _ON_THE_LINE) & (nearest >= 0) & (nearest < len(view.T))
        view[row[hit], nearest[hit].astype(np.intp)] = True
    return marked


def _depths(contours: Sequence[Points], insides: Sequence[NDArray[np.intp]]) -> NDArray[np.intp]:
    """Return how deep each contour is nested in larger ones."""
    sides = ((c[:, 0], np.roll(c[:, 1], 1) - np.roll(c[:, 1], -1)) for c in contours)
    areas = np.abs([rows @ widths for rows, widths in sides])
    boxes = np.array([[*-c.min(axis=0), *c.max(axis=0)] for c in contours])
    depths = np.zeros(len(contours), np.intp)
    for i in np.argsort(-areas).tolist():
        larger = (areas > 1.001 * areas[i]) & (boxes >= boxes[i] - _ON_THE_LINE).all(axis=1)
        around = (
            j for j in np.flatnonzero(larger).tolist() if np.isin(insides[i], insides[j]).all()
        )
        depths[i] = max((depths[j] + 1 for j in around), default=0)
    return depths


def fill(
    contours: Sequence[Points], shape: tuple[int, ...], xor: bool = False
) -> tuple[NDArray[np.bool_], bool]:
    """Mark the pixels whose centres lie in or on the contours, and say whether any two overlap.

    A contour inside another is a hole. Two that merely overlap add up, unless `xor` cuts the
    overlap out. Some programs draw along the edges of pixels and others through the centres of the
    outermost ones; this gives back the pixels of both.
    """
    lines, filled = _on_lines(contours, shape).ravel(), np.zeros(shape, np.bool_).ravel()
    insides = [own[~lines[own]] for own in (_inside(contour, shape) for contour in contours)]
    depths, overlap = _depths(contours, insides), False
    for i in np.argsort(depths):
        before, solid = filled[insides[i]], depths[i] % 2 == 0
        overlap |= not xor and bool((before == solid).any())
        filled[insides[i]] = ~before if xor else solid
    return (filled | lines).reshape(shape), overlap


def _contour(item: Any, image: Geometry, matrix: NDArray[Any]) -> _Contour:
    """Read one item of a `ContourSequence`. `matrix` leads from its points to the image's grid."""
    # pydicom is slow at so many numbers, and leaves as bytes those that Explicit VR stores as UN.
    data = item.get_item("ContourData").value if "ContourData" in item else None
    numbers = data.rstrip(b"\0 \\").split(b"\\") if data and isinstance(data, bytes) else data
    stored = np.array(numbers or [], float).reshape(-1, 3)
    if not np.isfinite(stored).all():
        raise Unusable("has contour points that are not numbers. Export it again")
    places = matrix[:, :3] @ stored.T + matrix[:, 3:]
    points = np.transpose([to_index(image, axis, places[axis]) for axis in range(3)])
    # Any other type has an inside, such as the INTERPOLATED_PLANAR that is not the standard's.
    kind = str(item.get("ContourGeometricType")).upper()
    meets_itself = len(stored) > 3 and np.allclose(stored[0], stored[-1], rtol=0, atol=0.01)
    closed = not kind.startswith(("POINT", "OPEN")) or (kind == "OPEN_PLANAR" and meets_itself)
    notes = [OPEN] * (not closed)
    # Some programs count each coordinate as a point.
    stated = int(item.get("NumberOfContourPoints") or 0)
    notes += [POINTS_LOST] * (stated > len(stored) + 1 and stated != stored.size)
    if thickness := item.get("ContourSlabThickness"):
        offset = matrix[:, :3] @ np.array(item.get("ContourOffsetVector") or [0, 0, 0], float)
        slices = float(thickness) * np.linalg.norm(matrix[:, :3], axis=1).min()
        notes += [SLABS] * bool(slices > 2 or np.abs(offset).max() > 0.5)
    return _Contour(points, closed and len(points) > 0, kind.endswith("XOR"), tuple(notes))


def _slice_axis(contours: Sequence[_Contour], image: Geometry) -> int:
    """Return the image's axis along which most contours are flat."""
    flat = [np.ptp(each.points, axis=0) <= 2 * TOLERANCE for each in contours if each.closed]
    return 2 - int(np.sum(flat, axis=0)[::-1].argmax()) if flat and image.shape[2] > 1 else 2


def _filled(segment: Segment, contours: list[_Contour], image: Geometry, axis: int) -> Structure:
    shape, fault = tuple(np.delete(image.shape, axis)), ""
    on_slice, closed = defaultdict(list), [each for each in contours if each.closed]
    for contour in closed:
        index = round(depth := float(contour.points[:, axis].mean()))
        if np.ptp(contour.points[:, axis]) > 2 * TOLERANCE:
            fault = f"has contours that do not lie in the image's slices. {_WHOLE_SERIES}"
        elif abs(depth - index) <= TOLERANCE and 0 <= index < image.shape[axis]:
            on_slice[index].append(contour)
        # A flat image is one slice of the series, and the other contours are for other slices.
        elif image.shape[axis] > 1:
            fault = f"has contours between or beyond the image's slices. {_WHOLE_SERIES}"
    notes, slices = {note for contour in contours for note in contour.notes}, {}
    for index, own in on_slice.items():
        lines = [np.delete(contour.points, axis, axis=1) for contour in own]
        slices[index], overlap = fill(lines, shape, any(contour.xor for contour in own))
        notes.update([OVERLAP] * overlap)
    elsewhere = sum(map(len, on_slice.values())) < len(closed)
    aside = ((c.points.max(axis=0) < -0.5) | (c.points.min(axis=0) > image.shape) for c in closed)
    if closed and not elsewhere and all(map(np.any, aside)):
        elsewhere, fault = True, f"has only contours outside the image. {_WHOLE_SERIES}"
    return replace(segment, elsewhere=elsewhere, fault=fault, notes=tuple(sorted(notes))), slices


def _is_cut_short(header: Any) -> bool:
    """pydicom reads as much of a sequence as there is, so that slices would be lost unnoticed."""
    stored = header.get_item("ROIContourSequence", keep_deferred=True)
    if stored is None or not stored.is_raw or header.file_meta.TransferSyntaxUID.is_deflated:
        return stored is None
    return bool(stored.value_tell + stored.length > Path(header.filename).stat().st_size)


def _segments(header: Any, image: Geometry) -> dict[int, Segment | None]:
    """Describe each structure, by its number. None stands for one that is drawn on another scan."""
    seen = {
        each.get("ReferencedROINumber"): each
        for each in header.get("RTROIObservationsSequence", [])
    }
    structures = header.StructureSetROISequence
    spaces = [each.get("ReferencedFrameOfReferenceUID") for each in structures]
    found: dict[int, Segment | None] = {}
    for structure, space in zip(structures, spaces, strict=True):
        if (number := int(structure.ROINumber)) in found:
            raise Unusable(f"gives two structures the number {number}. Export it again")
        about = seen.get(number, {})
        name = structure.get("ROIName") or about.get("ROIObservationLabel") or f"ROI {number}"
        author = str(about.get("ROIInterpreter") or "")
        own = image.ids.frame_of_reference
        foreign = space and own in spaces and own not in ("", space)
        found[number] = (
            None if foreign else Segment(str(name).strip(), number=number, author=author)
        )
    return found


def read(header: Any, image: Geometry) -> Scan:
    """Return the structures as layers on the image's grid, with three axes."""
    if image.affine is None:
        raise Unusable("is an RTSTRUCT, but its image has no position in space. Use the series")
    if _is_cut_short(header):
        raise Unusable("is cut short. Copy or export it again")
    image = solid(image)
    matrix = np.linalg.solve(np.asarray(image.affine), LPS_TO_RAS)[:3]
    segments = _segments(header, image)
    contours: dict[int, list[_Contour]] = defaultdict(list)
    for structure in header.ROIContourSequence:
        number, items = int(structure.ReferencedROINumber), structure.get("ContourSequence", [])
        if segments.setdefault(number, Segment(f"unlisted ROI {number}")):
            contours[number] += [_contour(item, image, matrix) for item in items]
    axis = _slice_axis([contour for own in contours.values() for contour in own], image)
    filled = (_filled(each, contours[n], image, axis) for n, each in segments.items() if each)
    return with_gaps_noted(layered(filled, image.shape, axis), axis)
