"""Reading images, and writing masks, in every supported format.

The readers are the libraries behind MONAI's, called directly: MONAI's wrappers drop what a
correct reading needs (polarity, orientation tags, palettes), and cost seconds to import.
"""

import importlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.scan import Scan, Unusable, by, check_size

FAMILIES = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "pictures"),
    **dict.fromkeys((".tif", ".tiff"), "tiff"),
    **dict.fromkeys((".nii", ".nii.gz"), "nifti"),
    **dict.fromkeys((".nrrd", ".nhdr"), "nrrd"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "dicom"),
}
# Lossy formats cannot hold class numbers, and a detached header is two files.
_WRITTEN_AS = {".jpg": ".png", ".jpeg": ".png", ".bmp": ".png", ".nhdr": ".nrrd"}
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir"}
GRID_TOLERANCE = 0.05
"""How far apart two grids may lie, in pixels. Headers round their numbers."""


class _Family(Protocol):
    def read(self, path: Path, dims: int, mask: bool) -> Scan: ...
    def write(self, source: Path, labels: NDArray[np.uint8], target: Path) -> None: ...


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$", "$")) or path.name.casefold() in _SYSTEM_FILES


def suffix_of(path: Path) -> str:
    """The image extension in lower case, or nothing."""
    name = path.name.lower()
    return next((suffix for suffix in FAMILIES if name.endswith(suffix)), "")


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM, by extension or content: scanners often write no extension.

    A numbered file that ends inside the blank preamble counts, so that it is reported as damaged.
    """
    if suffix := suffix_of(path):
        return FAMILIES[suffix] == "dicom"
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except PermissionError:
        return path.name[-1:].isdecimal()
    except OSError:
        return False
    cut_short = path.name[-1:].isdecimal() and (bytes(128) + b"DIC").startswith(start)
    return start[128:] == b"DICM" or cut_short


def is_sidecar(path: Path) -> bool:
    """Whether a file holds the pixels of an NRRD or MetaImage header of the same name."""
    stem, raw, _ = path.name.replace(".zraw", ".raw").rpartition(".raw")
    return bool(raw) and any(path.with_name(stem + end).is_file() for end in (".nhdr", ".mhd"))


def is_image(path: Path) -> bool:
    return path.is_file() and not is_hidden(path) and bool(suffix_of(path) or is_dicom(path))


def series_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_image(path) and is_dicom(path))


def channel_of(stem: str) -> tuple[str, int | None]:
    """nnU-Net names the channels of `case` as `case_0000`, `case_0001` and so on."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem)
    return (match[1], int(match[2])) if match else (stem, None)


def _family(path: Path) -> _Family:
    if not path.exists():
        raise Unusable("does not exist. Correct the path")
    if not (path.is_dir() or path.is_file()):
        raise Unusable("is not a regular file. Correct the path")
    name = "dicom" if path.is_dir() or is_dicom(path) else FAMILIES.get(suffix_of(path))
    if name is None:
        raise Unusable("is not PNG, JPEG, BMP, TIFF, NIfTI, NRRD or DICOM. Convert it to one")
    # A study of PNG files need not wait for the other libraries to load.
    return cast(_Family, importlib.import_module(f"secure_fl.data.{name}"))


def read_scan(path: Path, dims: int, mask: bool = False) -> Scan:
    """Read a file, or a folder that holds a DICOM series. Raises only `Unusable`."""
    try:
        family = _family(path)
        # A library's warning may quote the path, and would be printed outside the site's log.
        with warnings.catch_warnings(action="ignore"):
            scan = family.read(path, dims, mask)
    except Unusable:
        raise
    except PermissionError:
        raise Unusable("may not be read. Give this user permission") from None
    except Exception as error:  # Decoders raise all kinds on damaged files.
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise Unusable(f"is damaged or cut short ({cause}). Copy or export it again") from None
    if scan.array.dtype.kind not in "buif":
        raise Unusable(f"holds values of type {scan.array.dtype}. Save it as real numbers")
    return scan


def _corners(scan: Scan, affine: NDArray[np.float64]) -> NDArray[Any]:
    ends = np.meshgrid(*([0, size] for size in scan.shape), [1])
    return affine @ np.reshape(ends, (len(ends), -1))


def grid_difference(scan: Scan, other: Scan) -> str | None:
    """Say how the grid of `other` differs from that of `scan`. Returns None if they match."""
    if scan.shape != other.shape:
        return f"is {by(other.shape)}, but the image is {by(scan.shape)}"
    if scan.affine is None or other.affine is None:
        return None
    apart = np.linalg.norm(_corners(scan, scan.affine) - _corners(scan, other.affine), axis=0).max()
    if apart <= GRID_TOLERANCE * np.linalg.norm(scan.affine[:, :-1], axis=0).min():
        return None
    return f"has another affine than the image, and lies up to {apart:.3g} mm from it"


def read_channels(paths: Sequence[Path], dims: int) -> Scan:
    """Read one image, from a single file or from a file for each channel."""
    first = read_scan(paths[0], dims)
    arrays = [first.array]
    for path in paths[1:]:
        try:
            scan = read_scan(path, dims)
            if difference := grid_difference(first, scan):
                raise Unusable(f"{difference}. Register the channels to one grid")
        except Unusable as error:
            raise Unusable(f"its channel {path.name} {error}") from None
        arrays.append(scan.array)
        check_size((sum(map(len, arrays)), *first.shape))
    if len(arrays) == 1:
        return first
    array = np.concatenate(arrays)
    return replace(
        first, array=array, colour=False, eight_bit=first.eight_bit and array.itemsize == 1
    )


def result_name(source: Path) -> str:
    """The input's own name, with another extension only where its format cannot hold labels."""
    suffix = suffix_of(source)
    return stem_of(source) + _WRITTEN_AS[suffix] if suffix in _WRITTEN_AS else source.name


def write_labels(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    """Write labels that lie on `read_scan(source)`, in the format and geometry of `source`."""
    with warnings.catch_warnings(action="ignore"):
        _family(source).write(source, labels, target)
