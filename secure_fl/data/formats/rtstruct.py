"""Filling the contours of a DICOM RT structure set on the slices of an image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.align import TOLERANCE, solid, to_index
from secure_fl.data.formats.geometry import LPS_TO_RAS
from secure_fl.data.formats.layers import layered
from secure_fl.data.formats.scan import Geometry, Scan, Unusable

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_ON_THE_LINE = 0.02
"""In pixels. Contours are written with few decimals."""

Points = NDArray[np.float64]
"""(points, axes), as fractional indices."""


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


def fill(contours: Sequence[Points], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Mark the pixels whose centres lie on a contour, or inside an odd number of them.

    So a contour inside another is a hole. Some programs draw along the edges of pixels and others
    through the centres of the outermost ones; this gives back the pixels of both.
    """
    starts = np.concatenate(contours)
    ends = np.concatenate([np.roll(contour, -1, axis=0) for contour in contours])
    row, column = _crossings(starts, ends, shape[0], 0)
    toggles = np.zeros((shape[0], shape[1] + 1), dtype=np.bool_)
    np.logical_xor.at(toggles, (row, np.ceil(column).clip(0, shape[1]).astype(np.intp)), True)
    inside: NDArray[np.bool_] = np.logical_xor.accumulate(toggles, axis=1)[:, :-1]
    for view, order in ((inside, [0, 1]), (inside.T, [1, 0])):
        row, column = _crossings(starts[:, order], ends[:, order], len(view), _ON_THE_LINE)
        nearest = np.rint(column)
        hit = (np.abs(column - nearest) <= _ON_THE_LINE) & (nearest >= 0) & (nearest < len(view.T))
        view[row[hit], nearest[hit].astype(np.intp)] = True
    return inside


def _contours(header: Any, image: Geometry) -> dict[int, list[Points]]:
    """Return each structure's closed contours. Points and open lines have no inside."""
    matrix = np.linalg.solve(np.asarray(image.affine), LPS_TO_RAS)[:3]
    found = defaultdict(list)
    for structure in header.ROIContourSequence:
        for contour in structure.get("ContourSequence", []):
            if contour.get("ContourGeometricType") in _CLOSED and contour.get("ContourData"):
                places = matrix[:, :3] @ np.array(contour.ContourData, float).reshape(-1, 3).T
                indices = [to_index(image, a, places[a] + matrix[a, 3]) for a in range(3)]
                found[int(structure.ReferencedROINumber)].append(np.transpose(indices))
    return found


def _slice_axis(contours: Sequence[Points]) -> int:
    """Return the image's axis along which the contours are flat."""
    if not contours:
        return 2
    depths = np.max([np.ptp(contour, axis=0) for contour in contours], axis=0)
    axis = 2 if depths[2] <= 2 * TOLERANCE else int(depths.argmin())
    if not depths[axis] <= 2 * TOLERANCE:
        raise Unusable(
            "has contours that do not lie in the image's slices. Pair it with the series that it "
            "was drawn on"
        )
    return axis


def _slices(contours: Sequence[Points], image: Geometry, axis: int) -> dict[int, NDArray[np.bool_]]:
    on_slice = defaultdict(list)
    for contour in contours:
        index = round(depth := float(contour[:, axis].mean()))
        if abs(depth - index) <= TOLERANCE and 0 <= index < image.shape[axis]:
            on_slice[index].append(np.delete(contour, axis, axis=1))
        # A flat image is one slice of the series, and the other contours are for other slices.
        elif image.shape[axis] > 1:
            raise Unusable(
                "has contours between or beyond the image's slices. Pair it with the whole series "
                "that it was drawn on"
            )
    shape = tuple(np.delete(image.shape, axis))
    return {index: fill(own, shape) for index, own in on_slice.items()}


def _is_cut_short(header: Any) -> bool:
    """pydicom reads as much of a sequence as there is, so that slices would be lost unnoticed."""
    stored = header.get_item("ROIContourSequence", keep_deferred=True)
    if stored is None or not stored.is_raw or header.file_meta.TransferSyntaxUID.is_deflated:
        return stored is None
    return bool(stored.value_tell + stored.length > Path(header.filename).stat().st_size)


def _name(structure: Any) -> str:
    return str(structure.get("ROIName") or f"ROI {structure.ROINumber}").strip()


def read(header: Any, image: Geometry) -> Scan:
    """Return the structures as layers on the image's grid, with three axes."""
    if image.affine is None:
        raise Unusable("is an RTSTRUCT, but its image has no position in space. Use the series")
    if _is_cut_short(header):
        raise Unusable("is cut short. Copy or export it again")
    image = solid(image)
    contours = _contours(header, image)
    axis = _slice_axis([contour for own in contours.values() for contour in own])
    structures = (
        (_name(each), _slices(contours.get(int(each.ROINumber), []), image, axis))
        for each in header.StructureSetROISequence
    )
    mask = layered(structures, image.shape, axis)
    if contours and 1 not in image.shape and not mask.array.any():
        raise Unusable("has only contours outside the image. Pair it with its own series")
    return mask
