"""Reading a DICOM segmentation onto the grid of an image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats import align
from secure_fl.data.formats.dicom_frames import Frame, frame_affine, parallel_planes
from secure_fl.data.formats.layers import Structure, layered
from secure_fl.data.formats.scan import Geometry, Scan, Uneven, Unusable, by, check_size

_SAME_SLICE = 0.01
"""In millimetres."""
_OWN_SERIES = "Pair it with the series that it was drawn on"


def _marked(frame: Frame, number: int) -> NDArray[np.bool_]:
    header = frame.header
    if header.BitsAllocated == 1 and not header.file_meta.TransferSyntaxUID.is_compressed:
        # pydicom misreads frames that start within a byte.
        size = header.Rows * header.Columns
        byte, bit = divmod(frame.index * size, 8)
        packed = np.frombuffer(header.PixelData, np.uint8)[byte : byte + size // 8 + 2]
        bits = np.unpackbits(packed, bitorder="little")[bit : bit + size]
        return bits.reshape(header.Rows, header.Columns).astype(np.bool_)
    values = frame.decode()
    if header.get("SegmentationType") == "LABELMAP":
        return np.asarray(values == number)
    return np.asarray(values > (header.get("MaximumFractionalValue") or 1) / 2)


def _structures(header: Any, frames: Sequence[Frame], slices: Sequence[int]) -> Iterator[Structure]:
    """Yield each segment. `slices` says which slice each of `frames` shows."""
    label_map = header.get("SegmentationType") == "LABELMAP"
    numbers = [int(segment.SegmentNumber) for segment in header.SegmentSequence]
    holding = defaultdict(list)
    for frame, index in zip(frames, slices, strict=True):
        for number in numbers if label_map else [frame.value("ReferencedSegmentNumber")]:
            holding[number].append((frame, index))
    if set(holding) - set(numbers):
        raise Unusable("has frames of a segment that it does not describe. Export it again")
    for number, segment in zip(numbers, header.SegmentSequence, strict=True):
        pixels: dict[int, NDArray[np.bool_]] = {}
        for frame, index in holding[number] if number else ():
            pixels[index] = pixels.get(index, False) | _marked(frame, number)
        if number:  # 0 is a label map's background.
            yield str(segment.get("SegmentLabel") or f"Segment {number}").strip(), pixels


def _unplaced(header: Any, frames: Sequence[Frame], image: Geometry) -> Scan:
    """Read the SEG of an image that has no position in space, such as a radiograph."""
    shape = (header.Rows, header.Columns)
    if shape != image.shape:
        raise Unusable(f"is {by(shape)}, but the image is {by(image.shape)}. {_OWN_SERIES}")

    def is_own(frame: Frame) -> bool:
        sources = {
            s.get("ReferencedSOPInstanceUID") for s in frame.value("SourceImageSequence") or ()
        }
        return not (sources and image.ids.instance) or image.ids.instance in sources

    own = list(filter(is_own, frames))
    planes = {plane.tobytes() for frame in own if (plane := frame.plane()) is not None}
    if not own or len(planes) > 1:
        raise Unusable("was drawn on another image. Pair it with that one")
    return layered(_structures(header, own, [0] * len(own)), (*shape, 1), 2)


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


def _slice_by_slice(
    array: NDArray[Any], own: Geometry, first: Frame, image: Geometry
) -> NDArray[Any] | None:
    """Put each stored slice on the image's slice at its place. Returns None if there is none."""
    array, own = align.turned(array, own, image)
    indices = align.lattice(own, image)
    if indices is None or own.uneven is None:
        return None
    across = own.uneven.axis
    stated = (first.value(name) for name in ("SpacingBetweenSlices", "SliceThickness"))
    thickness = min((abs(float(each)) for each in stated if each), default=0)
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


def read(path: Path, header: Any, image: Geometry, same_space: bool, elsewhere: bool) -> Scan:
    """Return the segments as layers on the image's grid, with three axes.

    `same_space` says that the two share a frame of reference, and `elsewhere` that the SEG was
    drawn on another series.
    """
    if "PixelData" not in header:
        raise Unusable("holds no pixels: it is cut short, or a surface. Export it as a binary SEG")
    frames = [Frame(path, header, index) for index in range(int(header.get("NumberOfFrames") or 1))]
    if len(image.shape) == 2 and (image.affine is None or frames[0].plane() is None):
        return _unplaced(header, frames, image)
    flat, image = len(image.shape) == 2, align.solid(image)
    if flat and not (frames := _in_plane_of(frames, image)):
        return layered(_structures(header, [], []), image.shape, 2)
    own, slices = _own_grid(frames)
    mask = layered(_structures(header, frames, slices.tolist()), own.shape, 2)
    if direct := align.on_lattice(partial(_slice_by_slice, mask.array, own, frames[0]), image):
        return replace(mask, array=direct[0], notes=direct[1])
    array, own = _without_gaps(mask.array, own)
    pixels = [np.sort(np.linalg.norm(np.asarray(g.affine)[:3, :3], axis=0)) for g in (own, image)]
    # With the pixel size of the very series that it names, a SEG beside that grid is misplaced.
    if same_space and (elsewhere or not np.allclose(pixels[0], pixels[1], rtol=0.01)):
        return replace(mask, array=align.resampled(array, own, image), notes=(align.RESAMPLED,))
    placed = Scan(array, tuple(pixels[0]), np.asarray(own.affine)[:3], segments=mask.segments)
    return align.onto(placed, image)
