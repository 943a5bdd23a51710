"""NRRD files, through pynrrd."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.geometry import MILLIMETRES, Affine, check_axes, place, unplace
from secure_fl.data.formats.scan import Scan, Segment, Unusable, by, check_size

_SIGNS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
}
# What ITK writes, and assumes of a file that names no space.
_LPS = (-1, -1, 1)
_SPATIAL = ("domain", "space", "none", "???")
_NO_UNIT = ("", "???", "none", "unknown", "pixel", "pixels", "px", "voxel", "voxels")


@dataclass(frozen=True)
class _Space:
    axes: list[int]
    """Those of the file's axes that lie in space."""
    shape: tuple[int, ...]
    affine: Affine
    measured: bool
    without_units: Affine
    """The affine as ITK reads it."""


def _header(file: IO[bytes]) -> dict[str, Any]:
    # Given bytes, pynrrd drops all that is not ASCII: `µm` would become metres.
    try:
        return dict(nrrd.read_header(line.decode(errors="replace") for line in file))
    except ValueError:
        raise Unusable("is damaged or cut short in its header. Copy or export it again") from None


def _units(names: Sequence[str]) -> NDArray[np.float64]:
    """Return the millimetres in each unit, padded to three with the last."""
    names = [name.strip().lower() for name in names] or ["mm"]
    if unknown := [name for name in names if name not in (*MILLIMETRES, *_NO_UNIT)]:
        raise Unusable(f"is measured in {unknown[0]!r}, an unknown unit. Write `mm` or `um`")
    return np.array([MILLIMETRES.get(name, 1.0) for name in (*names, names[-1], names[-1])[:3]])


def _segments(header: dict[str, Any], layers: int) -> tuple[Segment, ...]:
    """Return the segments that 3D Slicer names. Before 4.11 it gave each a layer, and no value."""
    found = (re.fullmatch(r"Segment([0-9]+)_Name", field) for field in header)
    segments = tuple(
        Segment(
            header[f"Segment{number}_Name"],
            value := int(header.get(f"Segment{number}_LabelValue", 1)),
            int(header.get(f"Segment{number}_Layer", number * (layers > 1))),
            value,
        )
        for number in sorted(int(match[1]) for match in found if match)
    )
    # A program that merged the layers may have kept the header, whose names no longer fit.
    places = {(s.layer, s.value) for s in segments if 0 <= s.layer < layers}
    return segments if len(places) == len(segments) else ()


def _spatial_axes(header: dict[str, Any]) -> list[int]:
    every = range(len(header["sizes"]))
    if "space directions" in header:
        return [i for i in every if np.isfinite(header["space directions"][i]).all()]
    return [i for i in every if "kinds" not in header or header["kinds"][i].lower() in _SPATIAL]


def _space(header: dict[str, Any]) -> _Space:
    check_size(header["sizes"])
    axes = _spatial_axes(header)
    if len(axes) not in (2, 3) or len(header["sizes"]) > len(axes) + 1:
        raise Unusable(
            f"is {by(header['sizes'])}, and does not mark two or three axes as space. "
            "Add `space directions` or `kinds` to its header"
        )
    steps = np.array(header.get("spacings", [np.nan] * len(header["sizes"])))[axes]
    measured = "space directions" in header or bool(np.isfinite(steps).all())
    directions = np.diag(steps) if measured else np.eye(len(axes))
    if "space directions" in header:
        directions = np.array(header["space directions"])[axes, :3]
    affine = np.eye(4)
    affine[: directions.shape[1], : len(axes)] = directions.T
    origin = np.array(header.get("space origin", [0.0]))[:3]
    affine[: len(origin), 3] = np.nan_to_num(origin)
    if len(axes) == 2:
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    per_axis = [header["units"][axis] for axis in axes if axis < len(header.get("units", ()))]
    units = _units(header.get("space units", [])[:3] or per_axis)
    signs = _SIGNS.get(header.get("space", "").lower().removesuffix("-time"), _LPS)
    affine, shape = np.diag([*signs, 1]) @ affine, (*(int(header["sizes"][i]) for i in axes), 1)
    return _Space(axes, shape[:3], np.diag([*units, 1]) @ affine, measured, affine)


def data_files(path: Path) -> list[str]:
    with path.open("rb") as file:
        header = _header(file)
    return [header[field] for field in ("data file", "datafile") if field in header]


def read(path: Path, dims: int, mask: bool) -> Scan:
    with path.open("rb") as file:
        header = _header(file)
        space = _space(header)
        check_axes(space.shape, dims, cropped=mask and len(space.axes) > 2)
        array = nrrd.read_data(header, file, str(path))
    array = np.moveaxis(array, space.axes, range(len(space.axes))).reshape(*space.shape, -1)
    kinds = " ".join(header.get("kinds", ())).lower()
    # ITK marks colour pictures as vectors.
    picture = dims == 2 and array.dtype == np.uint8 and array.shape[-1] == 3 and not mask
    colour = "rgb" in kinds or picture
    others = [space.without_units]
    scan = place(array, space.affine, dims, measured=space.measured, colour=colour, others=others)
    scan = scan.with_alpha_apart() if colour and len(scan.array) == 4 else scan
    return replace(scan, segments=_segments(header, len(scan.array))) if mask else scan


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    with source.open("rb") as file:
        header = _header(file)
    space = _space(header)
    general = ("space", "space dimension", "space origin", "space units")
    kept = {name: header[name] for name in general if name in header}
    for name in ("space directions", "spacings", "units", "kinds"):
        if name in header:
            kept[name] = [header[name][axis] for axis in space.axes]
    for name in {"units", "space units"} & set(kept):  # pynrrd writes only ASCII.
        kept[name] = [re.sub("[\u00b5\u03bc]", "u", unit) for unit in kept[name]]
    stored = unplace(labels, space.affine, space.shape)
    with target.open("wb") as file:
        nrrd.write(file, stored.reshape(space.shape[: len(space.axes)]), kept)
