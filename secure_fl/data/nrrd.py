"""NRRD files, through pynrrd."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from secure_fl.data.geometry import MILLIMETRES, Affine, check_axes, place, unplace
from secure_fl.data.scan import Scan, Unusable, by, check_size

_SIGNS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
}
# What ITK writes, and assumes of a file that names no space.
_LPS = (-1, -1, 1)
_SPATIAL = ("domain", "space", "none", "???")


@dataclass(frozen=True)
class _Space:
    axes: list[int]
    """Those of the file's axes that lie in space."""
    shape: tuple[int, ...]
    affine: Affine
    measured: bool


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
    unit = MILLIMETRES.get((header.get("space units") or header.get("units") or ["mm"])[-1], 1.0)
    signs = _SIGNS.get(header.get("space", "").lower().removesuffix("-time"), _LPS)
    affine[:3] *= unit * np.array(signs)[:, None]
    return _Space(axes, (*(int(header["sizes"][i]) for i in axes), 1)[:3], affine, measured)


def read(path: Path, dims: int, mask: bool) -> Scan:
    with path.open("rb") as file:
        header = nrrd.read_header(file)
        space = _space(header)
        check_axes(space.shape, dims)
        array = nrrd.read_data(header, file, str(path))
    array = np.moveaxis(array, space.axes, range(len(space.axes))).reshape(*space.shape, -1)
    kinds = " ".join(header.get("kinds", ())).lower()
    # ITK marks colour pictures as vectors.
    picture = dims == 2 and array.dtype == np.uint8 and array.shape[-1] == 3 and not mask
    colour = "rgb" in kinds or picture
    array = array[..., :3] if colour else array
    return place(array, space.affine, dims, measured=space.measured, colour=colour)


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    header = nrrd.read_header(str(source))
    space = _space(header)
    general = ("space", "space dimension", "space origin", "space units")
    kept = {name: header[name] for name in general if name in header}
    for name in ("space directions", "spacings", "units", "kinds"):
        if name in header:
            kept[name] = [header[name][axis] for axis in space.axes]
    stored = unplace(labels, space.affine, space.shape)
    with target.open("wb") as file:
        nrrd.write(file, stored.reshape(space.shape[: len(space.axes)]), kept)
