"""NIfTI files, through nibabel."""

import gzip
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.geometry import (
    LPS_TO_RAS,
    MILLIMETRES,
    Affine,
    check_axes,
    place,
    unplace,
)
from secure_fl.data.formats.scan import Scan, Unusable, by, check_size

# nibabel would print its repairs of a header.
logging.getLogger("nibabel.global").disabled = True


def _header(path: Path) -> Any:
    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):
        raise Unusable("holds surface data, not an image. Use a volume")
    check_size(image.shape)
    return image


def _to_millimetres(header: Any) -> Affine:
    unit = {1: "m", 3: "um"}.get(int(header["xyzt_units"]) % 8, "mm")
    return np.diag([MILLIMETRES[unit]] * 3 + [1])


def _grid(image: Any) -> tuple[tuple[int, ...], Affine]:
    """Return three axes, and their affine in millimetres."""
    affine = _to_millimetres(image.header) @ image.affine
    if image.ndim < 3 and not affine[:3, 2].any():
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    return (*image.shape, 1, 1)[:3], affine


def _other_affines(header: Any, affine: Affine) -> Iterator[Affine]:
    """Yield the affines that a mask may have if ITK or nibabel made it from this image."""
    unit, sizes = _to_millimetres(header), [*np.abs(header["pixdim"][1:4]), 1]
    yield np.linalg.solve(unit, affine).astype(np.float64)  # nibabel's affine has no unit.
    # ITK prefers the qform to most sforms. It takes the spacing from `pixdim` in any case.
    forms = [header.get_qform()] if header["qform_code"] else []
    forms += [np.linalg.solve(unit, affine)] if header["sform_code"] else []
    for form in forms or [LPS_TO_RAS]:
        if header["dim"][0] == 2:  # Of a plane, it keeps two coordinates.
            form = np.vstack([form[:2] * [1, 1, 0, 1], np.eye(4)[2:]])
        with np.errstate(all="ignore"):
            form = form * sizes / [*np.linalg.norm(form[:3, :3], axis=0), 1]
        yield from (unit @ form, form @ unit, form)


def _whole(values: NDArray[Any], step: float) -> NDArray[Any]:
    """Undo nibabel's scaling of class numbers to fill a byte, which moves each by half a step."""
    rounded: NDArray[Any] = np.rint(values)
    return rounded if np.abs(values - rounded).max() <= 0.501 * step else values


def _notes(header: Any) -> tuple[str, ...]:
    if not (header["sform_code"] or header["qform_code"]):
        return ("state no orientation, so left and right may be swapped",)
    both = header["sform_code"] and header["qform_code"]
    if both and not np.allclose(header.get_sform(), header.get_qform(), atol=0.1):
        return ("have a qform and an sform that disagree; the sform is used",)
    return ()


def _pixels(path: Path, image: Any) -> NDArray[Any]:
    opener = gzip.open if path.name.lower().endswith(".gz") else open
    with opener(path, "rb") as file:
        files = {"image": nibabel.FileHolder(fileobj=file)}
        array = np.asarray(type(image).from_file_map(files, mmap=False).dataobj)
        file.read(1)  # gzip tests its checksum only at the end.
    return array


def read(path: Path, dims: int, mask: bool) -> Scan:
    image = _header(path)
    shape, affine = _grid(image)
    check_axes(shape, dims, cropped=mask and image.ndim > 2)
    if sum(size > 1 for size in image.shape[3:]) > 1:
        raise Unusable(f"is {by(image.shape)}: both times and channels. Save one time point")
    array = _pixels(path, image)
    if mask and image.get_data_dtype().kind in "iu" and abs(image.dataobj.slope) < 1:
        array = _whole(array, abs(image.dataobj.slope))
    if colours := array.dtype.names or ():
        array = np.stack([array[name] for name in colours], axis=-1)
    header, array = image.header, array.reshape(*shape, -1)
    others = _other_affines(header, affine)
    scan = place(array, affine, dims, colour=bool(colours), notes=_notes(header), others=others)
    if mask and not header["qform_code"]:  # ITK would have written one.
        scan = replace(scan, file_affines=())
    return scan.with_alpha_apart() if len(colours) == 4 else scan


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    """Write labels with the geometry of the source's header, and none of its text or scaling."""
    image = _header(source)
    shape, affine = _grid(image)
    result = type(image)(unplace(labels, affine, shape).reshape(image.shape[:3]), None)
    fields = ["pixdim", "xyzt_units", "qform_code", "sform_code"]
    fields += [f"quatern_{c}" for c in "bcd"]
    fields += [f"{name}_{axis}" for name in ("qoffset", "srow") for axis in "xyz"]
    for name in fields:
        result.header[name] = image.header[name]
    result.header.set_intent("label")
    content = result.to_bytes()
    packed = target.name.lower().endswith(".gz")
    target.write_bytes(gzip.compress(content, 6, mtime=0) if packed else content)
