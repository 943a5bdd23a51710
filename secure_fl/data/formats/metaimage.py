"""MetaImage files (.mha, .mhd), through SimpleITK."""

import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray

from secure_fl.data.formats.geometry import LPS_TO_RAS, Affine, check_axes, place, unplace
from secure_fl.data.formats.scan import Scan, Unusable, by, check_size

_DATA_FILE = re.compile(rb"^ElementDataFile\s*=\s*(.*?)\s*?\n", re.MULTILINE)
_COMPRESSED = re.compile(rb"^CompressedData\s*=\s*[Tt1]", re.MULTILINE)
_BLOCK = 2**20


def _call(step: Any) -> Any:
    """Run a step of ITK's reader, whose errors quote the path and give a wrong cause."""
    try:
        return step()
    except RuntimeError as error:
        if "alloc" in str(error).rpartition("\n")[2].lower():
            raise MemoryError from None
        raise Unusable(
            "is damaged or cut short, or its data file is missing. Copy or export it again"
        ) from None


def _header(path: Path) -> Any:
    # SimpleITK ends the process on a name that is not valid text.
    name = os.fsencode(path).decode()
    with path.open("rb"):  # Raises the right error for a file that may not be read.
        reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(name)
    _call(reader.ReadImageInformation)
    check_size((*reader.GetSize(), reader.GetNumberOfComponents()))
    if reader.GetDimension() > 4:
        raise Unusable(f"is {by(reader.GetSize())}: both times and channels. Save one time point")
    return reader


def _grid(header: Any) -> tuple[tuple[int, ...], Affine]:
    """Return three axes, and their RAS affine."""
    count = header.GetDimension()
    steps = np.reshape(header.GetDirection(), (count, count)) * header.GetSpacing()
    affine, kept = np.eye(4), min(count, 3)
    affine[:kept, :kept], affine[:kept, 3] = steps[:kept, :kept], header.GetOrigin()[:kept]
    return (*header.GetSize(), 1)[:3], LPS_TO_RAS @ affine


def _check_checksum(path: Path) -> None:
    """ITK decompresses damaged data without a word, and returns wrong values."""
    content = path.read_bytes()
    last = _DATA_FILE.search(content)
    if last is None or not _COMPRESSED.search(content, 0, last.start()):
        return
    data, name = content[last.end() :], os.fsdecode(last[1])
    if name.upper() != "LOCAL":
        if not (path.parent / name).is_file():  # A list of files, or a pattern.
            return
        data = (path.parent / name).read_bytes()
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)
    while stream.decompress(data[:_BLOCK]) or data:
        data = data[_BLOCK:]
    if not stream.eof:
        raise EOFError("the compressed data ends early")


def data_files(path: Path) -> list[str]:
    with path.open("rb") as file:
        name = os.fsdecode(next(filter(None, map(_DATA_FILE.match, file)))[1])
    if name.upper() == "LOCAL":
        return []
    if not (path.parent / name).is_file():
        raise Unusable("names its data files by a list or a pattern, or they are missing")
    return [name]


def read(path: Path, dims: int, mask: bool) -> Scan:
    header = _header(path)
    shape, affine = _grid(header)
    check_axes(shape, dims, cropped=mask and header.GetDimension() > 2)
    _check_checksum(path)
    array = SimpleITK.GetArrayFromImage(_call(header.Execute))
    components = header.GetNumberOfComponents()
    array = array.reshape(-1, *shape[::-1], components).transpose(3, 2, 1, 0, 4).reshape(*shape, -1)
    colour = dims == 2 and array.dtype == np.uint8 and components in (3, 4)
    scan = place(array, affine, dims, colour=colour)
    return scan.with_alpha_apart() if colour and components == 4 else scan


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    header = _header(source)
    shape, affine = _grid(header)
    count, kept = header.GetDimension(), min(header.GetDimension(), 3)
    result = SimpleITK.GetImageFromArray(unplace(labels, affine, shape).reshape(shape[:kept]).T)
    result.SetSpacing(header.GetSpacing()[:kept])
    result.SetOrigin(header.GetOrigin()[:kept])
    result.SetDirection(np.reshape(header.GetDirection(), (count, count))[:kept, :kept].ravel())
    # ITK writes a second file unless the name ends in `.mha`, in lower case.
    draft = target.with_suffix(".mha")
    try:
        SimpleITK.WriteImage(result, os.fsencode(draft).decode(), useCompression=True)
    except RuntimeError:
        raise OSError(f"{target}: cannot be written") from None
    draft.replace(target)
