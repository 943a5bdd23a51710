"""Reading images, and writing masks, in every supported format.

The readers are the libraries behind MONAI's, called directly: MONAI's wrappers drop what a
correct reading needs (polarity, orientation tags, palettes), and cost seconds to import.
"""

import importlib
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.align import difference, is_same_grid
from secure_fl.data.formats.scan import Scan, Unusable, in_memory

FAMILIES = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), "pictures"),
    **dict.fromkeys((".tif", ".tiff"), "tiff"),
    **dict.fromkeys((".nii", ".nii.gz"), "nifti"),
    **dict.fromkeys((".nrrd", ".nhdr"), "nrrd"),
    **dict.fromkeys((".mha", ".mhd"), "metaimage"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "dicom"),
}
# Lossy formats cannot hold class numbers, and a detached header is two files.
_WRITTEN_AS = {".jpg": ".png", ".jpeg": ".png", ".bmp": ".png", ".nhdr": ".nrrd", ".mhd": ".mha"}
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir"}
# Indexes of an export: the standard's, and the one that Philips puts beside each series.
_INDEXES = {"dicomdir", "dirfile"}
# What a decoder raises when it stumbles. Their text is about its code, and not about the file.
_STUMBLES = (LookupError, TypeError, ArithmeticError, AssertionError, struct.error)


class _Family(Protocol):
    def read(self, path: Path, dims: int, mask: bool) -> Scan: ...
    def write(self, source: Path, labels: NDArray[np.uint8], target: Path) -> None: ...


class _Detached(Protocol):
    def data_files(self, path: Path) -> list[str]: ...


def is_hidden(path: Path) -> bool:
    return (
        path.name.startswith((".", "~$", "$")) or path.name.casefold() in _SYSTEM_FILES | _INDEXES
    )


def suffix_of(path: Path) -> str:
    """Return the image extension in lower case, or "" if the name has none."""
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


def is_read_as_dicom(path: Path) -> bool:
    """Whether this is a DICOM file, or a folder, which can only be a series."""
    return path.is_dir() or is_dicom(path)


def is_sidecar(path: Path) -> bool:
    """Whether a file holds the pixels of an NRRD or MetaImage header of the same name."""
    stem, raw, _ = path.name.replace(".zraw", ".raw").rpartition(".raw")
    return bool(raw) and any(path.with_name(stem + end).is_file() for end in (".nhdr", ".mhd"))


def is_image(path: Path) -> bool:
    return path.is_file() and not is_hidden(path) and bool(suffix_of(path) or is_dicom(path))


def series_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_image(path) and is_dicom(path))


def channel_of(stem: str) -> tuple[str, int | None]:
    """Split nnU-Net's `case_0001` into `case` and channel 1. Other names have no channel."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem)
    return (match[1], int(match[2])) if match else (stem, None)


def _family(path: Path) -> _Family:
    if not path.exists():
        raise Unusable("does not exist. Correct the path")
    if not (path.is_dir() or path.is_file()):
        raise Unusable("is not a regular file. Correct the path")
    name = "dicom" if is_read_as_dicom(path) else FAMILIES.get(suffix_of(path))
    if name is None:
        raise Unusable("is not PNG, JPEG, BMP, TIFF, NIfTI, NRRD, MetaImage or DICOM. Convert it")
    # A study of PNG files need not wait for the other libraries to load.
    return cast(_Family, importlib.import_module(f"secure_fl.data.formats.{name}"))


@contextmanager
def reading(
    failure: str = "is damaged or cut short ({}). Copy or export it again",
) -> Iterator[None]:
    """Turn whatever a library raises into `Unusable`. `failure` has a place for the cause."""
    try:
        # A library's warning may quote the path, and would be printed outside the site's log.
        with in_memory(), warnings.catch_warnings(action="ignore"):
            yield
    except Unusable:
        raise
    except PermissionError:
        raise Unusable("may not be read. Give this user permission") from None
    except Exception as error:  # Decoders raise all kinds on damaged files.
        cause = "" if isinstance(error, _STUMBLES) else " ".join(str(error).split())[:160]
        raise Unusable(failure.format(cause or "its header or structure is not valid")) from None


def read_scan(path: Path, dims: int, mask: bool = False) -> Scan:
    """Read a file, or a folder that holds a DICOM series. Raises only `Unusable`."""
    with reading():
        scan = _family(path).read(path, dims, mask)
    if scan.array.dtype.kind not in "buif":
        raise Unusable(f"holds values of type {scan.array.dtype}. Save it as real numbers")
    return scan


def companions(path: Path) -> list[Path]:
    """Return the other files that a file's header takes pixels from. Raises only `Unusable`."""
    if FAMILIES.get(suffix_of(path)) not in ("nrrd", "metaimage", "tiff"):
        return []
    with reading():
        names = cast(_Detached, _family(path)).data_files(path)
    return [path.parent / name for name in names if name != path.name]


def grid_difference(scan: Scan, other: Scan) -> str | None:
    """Say how the grid of `other` differs from that of `scan`. Returns None if they match."""
    grids = other.geometry, scan.geometry
    with reading():
        return None if is_same_grid(*grids) else difference(*grids)


def result_name(source: Path) -> str:
    """Return the input's name, with another extension if its format cannot hold labels."""
    suffix = suffix_of(source)
    return stem_of(source) + _WRITTEN_AS[suffix] if suffix in _WRITTEN_AS else source.name


def write_labels(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    """Write labels that lie on `read_scan(source)`, in the format and geometry of `source`."""
    with warnings.catch_warnings(action="ignore"):
        _family(source).write(source, labels, target)
