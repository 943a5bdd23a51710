"""TIFF pictures and stacks, through tifffile."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from secure_fl.data.formats.geometry import (
    LPS_TO_RAS,
    MILLIMETRES,
    Affine,
    check_axes,
    place,
    unplace,
)
from secure_fl.data.formats.pictures import TURNED, as_stored, palette_mask, upright, without_alpha
from secure_fl.data.formats.scan import MAX_PIXELS, Scan, Unusable, by, check_size

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG = (6, 7, 33007, 34892)
_CHANNEL_AXES = "CS"


class _Refuse(logging.Filter):
    """tifffile logs a broken chain of pages, with the file's name, and reads on without them."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            raise OSError(record.getMessage())
        return False


@contextmanager
def _without_logging() -> Iterator[None]:
    logger, refuse = logging.getLogger("tifffile"), _Refuse()
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)


def _from_ycbcr(path: Path, series: Any) -> NDArray[Any]:
    """Let libtiff convert to RGB, by the file's own coefficients and subsampling."""
    content, page = path.read_bytes(), series.keyframe
    pages = [imagecodecs.tiff_decode(content, index=p.index, asrgb=True) for p in series.pages]
    # libtiff mirrors by the orientation without swapping axes. `read` turns it, as for the rest.
    planes = as_stored(
        np.moveaxis(np.stack(pages)[..., :3], -1, 1), (_orientation(page) - 1) % 4 + 1
    )
    return (planes if page.axes[0] == "S" else np.moveaxis(planes, 1, -1)).reshape(series.shape)


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _sizes(file: Any) -> tuple[int, int, int, int]:
    """Return the numbers of channels, slices, rows and columns."""
    if len(file.series) != 1 and not all(s.keyframe.is_reduced for s in file.series[1:]):
        raise Unusable("holds several unrelated images. Save each as its own file")
    series = file.series[0]
    axes = list(zip(series.axes, series.shape, strict=True))
    rows, columns = series.keyframe.imagelength, series.keyframe.imagewidth
    check_size((rows, columns), MAX_PIXELS)
    check_size(series.shape)
    channels = [size for axis, size in axes if axis in _CHANNEL_AXES and size > 1]
    slices = [size for axis, size in axes if axis not in _CHANNEL_AXES + "YX" and size > 1]
    if len(channels) > 1 or len(slices) > 1:
        raise Unusable(f"has the axes {series.axes} ({by(series.shape)}). Save one time point")
    return max(channels, default=1), max(slices, default=1), rows, columns


def _pixels(path: Path, file: Any) -> NDArray[Any]:
    """Decode the stored values as (channels, slices, rows, columns)."""
    series, sizes = file.series[0], _sizes(file)
    page = series.keyframe
    # Only in JPEG compression does tifffile convert the colours itself.
    raw_ycbcr = page.photometric == _YCBCR and page.compression not in _JPEG
    array = _from_ycbcr(path, series) if raw_ycbcr else series.asarray()
    channels = [i for i, axis in enumerate(series.axes) if axis in _CHANNEL_AXES]
    return np.moveaxis(array, channels, range(len(channels))).reshape(sizes)


def _spacing(file: Any) -> tuple[float, float, float] | None:
    """Return the spacing along columns, rows and slices. Plain DPI describes only paper."""
    if (
        ome := ElementTree.fromstring(file.ome_metadata or "<none/>").find(".//{*}Pixels")
    ) is not None:
        units = (ome.get(f"PhysicalSize{axis}Unit", "um").lower() for axis in "XYZ")
        sizes = (float(ome.get(f"PhysicalSize{axis}", 0)) for axis in "XYZ")
        wide, high, deep = (
            size * MILLIMETRES.get(u, 0) for size, u in zip(sizes, units, strict=True)
        )
        deep = deep or wide * (_sizes(file)[1] == 1)
        return (wide, high, deep) if min(wide, high, deep) > 0 else None
    described = file.imagej_metadata or {}
    names = (described.get(f"{axis}unit", described.get("unit")) for axis in ("", "y", "z"))
    x, y, z = (MILLIMETRES.get(str(name).lower()) for name in names)
    if not (x and y) or (not z and described.get("slices", 1) > 1):
        return None
    across, down = file.pages.first.resolution
    return x / across, y / down, (z or x) * described.get("spacing", 1.0)


def _other_affines(page: Any) -> list[Affine]:
    """Return what ITK makes of a stack: it reads no description, but takes DPI for a spacing."""
    unit = {2: 25.4, 3: 10}.get(page.resolutionunit)
    sizes = [unit / dots if unit and dots else 1 for dots in page.resolution]
    return [LPS_TO_RAS, LPS_TO_RAS @ np.diag([*sizes, 1, 1])]


def _has_alpha(page: Any, channels: int) -> bool:
    return any(page.extrasamples[-1:]) or (page.photometric == _RGB and channels == 4)


def _shades(array: NDArray[Any], page: Any, mask: bool) -> NDArray[Any]:
    if array.dtype == np.bool_:
        array = array * np.uint8(255)
    if page.photometric == _PALETTE:
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        return palette_mask(array[0], palette) if mask else np.moveaxis(palette[array[0]], -1, 0)
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR):
        raise Unusable("is in a colour space for printing. Save it as RGB or grey")
    if mask and _has_alpha(page, len(array)):
        array = without_alpha(array)
    if page.photometric == _WHITE_IS_ZERO and not mask:
        return -array if array.dtype.kind == "f" else ~array
    return array


@_without_logging()
def data_files(path: Path) -> list[str]:
    """An OME-TIFF may spread one image over several files."""
    with tifffile.TiffFile(path) as file:
        described = ElementTree.fromstring(file.ome_metadata or "<none/>")
    return sorted({name for part in described.iter() if (name := part.get("FileName"))})


@_without_logging()
def read(path: Path, dims: int, mask: bool) -> Scan:
    with tifffile.TiffFile(path) as file:
        check_axes(_sizes(file)[1:], dims)
        page, spacing = file.series[0].keyframe, _spacing(file)
        array, turn = _shades(_pixels(path, file), page, mask), _orientation(page)
        others = _other_affines(page)
    if dims == 3:
        affine = LPS_TO_RAS @ np.diag([*(spacing or (1, 1, 1)), 1])
        scan = place(array.T, affine, dims, measured=spacing is not None, others=others)
    else:
        scan = Scan(
            upright(array[:, 0], turn),
            spacing and (spacing[:2] if turn > 4 else spacing[1::-1]),
            eight_bit=array.dtype == np.uint8,
            notes=(TURNED,) * (turn > 1),
        )
    if not mask and page.photometric != _PALETTE and _has_alpha(page, len(array)):
        scan = scan.with_alpha_apart()
    colour = len(scan.array) == 3 and page.photometric in (_RGB, _PALETTE, _YCBCR)
    return replace(scan, colour=colour, lossy=page.compression in _JPEG)


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    with tifffile.TiffFile(source) as file:
        sizes, spacing, turn = _sizes(file), _spacing(file), _orientation(file.pages.first)
    if labels.ndim == 3:
        stored, axes = unplace(labels, LPS_TO_RAS, sizes[:0:-1]).T, "ZYX"
    else:
        stored, axes = as_stored(labels, turn), "YX"
    measured = {"unit": "mm", "spacing": spacing[2]} if spacing else {}
    tifffile.imwrite(
        target,
        stored,
        imagej=bool(spacing),
        photometric="minisblack",
        resolution=(1 / spacing[0], 1 / spacing[1]) if spacing else None,
        metadata={"axes": axes, **measured},
        extratags=[(274, "H", 1, turn, False)] if turn > 1 else [],
    )
