"""NIfTI files, through nibabel."""

import gzip
import logging
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.geometry import MILLIMETRES, Affine, check_axes, place, unplace
from secure_fl.data.formats.scan import Scan, Unusable, by, check_size

# nibabel would print its repairs of a header.
logging.getLogger("nibabel.global").disabled = True


def _header(path: Path) -> Any:
    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):
        raise Unusable("holds surface data, not an image. Use a volume")
    check_size(image.shape)
    return image


def _grid(image: Any) -> tuple[tuple[int, ...], Affine]:
    """Return three axes, and their affine in millimetres."""
    unit = {1: "m", 3: "um"}.get(int(image.header["xyzt_units"]) % 8, "mm")
    affine = np.diag([MILLIMETRES[unit]] * 3 + [1]) @ image.affine
    if image.ndim < 3 and not affine[:3, 2].any():
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    return (*image.shape, 1, 1)[:3], affine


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
    if colour := array.dtype.names is not None:
        array = np.stack([array[name] for name in "RGB"], axis=-1)
    return place(array.reshape(*shape, -1), affine, dims, colour=colour, notes=_notes(image.header))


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
