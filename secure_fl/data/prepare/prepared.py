"""A prepared case as it is stored: a safetensors file, whose arrays are read where they lie."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from pydantic import TypeAdapter
from safetensors.numpy import save

from secure_fl.data.labels.label_clashes import MaskNotes
from secure_fl.data.prepare.scratch import Content
from secure_fl.data.samples import Grid, Sample, as_unit

VERSION = 2
_TYPES = {"U8": np.uint8, "U16": np.uint16, "I64": np.int64, "F32": np.float32}
_LONGEST_HEADER = 2**16
_SMALLEST_MAPPED = 2**21
"""A smaller array is copied out, since each map holds a file open and there may be thousands."""


@dataclass(frozen=True, repr=False)
class SampleFacts:
    classes: tuple[int, ...]
    label_digest: str
    foreground: int


@dataclass(frozen=True, repr=False)
class CaseFacts:
    """All that a start needs to know of a case without looking at its pixels."""

    samples: tuple[SampleFacts, ...]
    """One, or one for each slice of a volume in a 2D study."""
    shape: tuple[int, ...]
    """The axes of each sample."""
    grid: Grid
    digest: str | None
    sliced_along: int | None
    spacing: tuple[float, ...] | None
    """The file's own spacing along the turned axes, before any slicing."""
    notes: tuple[str, ...]
    mask_notes: MaskNotes
    units: tuple[str, ...]
    view: tuple[float, ...]


_FACTS = TypeAdapter(CaseFacts)


def compact(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return (samples, channels, *axes) in the smallest form that `Sample` reads back exactly."""
    if all(np.array_equal(pixels[:, 0], pixels[:, c]) for c in range(1, pixels.shape[1])):
        pixels = pixels[:, :1]
    # Most images fail on a few of their pixels, which spares a pass over all.
    for part in (pixels.flat[:: 1 + pixels.size // 1009], pixels):
        values = as_unit(part)
        narrow = np.rint(values * 255).astype(np.uint8)
        if not np.array_equal(as_unit(narrow), values):
            return pixels
    return narrow


def pack(facts: CaseFacts, samples: Sequence[Sample], mask: NDArray[np.uint8] | None) -> bytes:
    """Return a case's bytes. `mask` has the file's own voxels, on which tests are scored."""
    text = json.dumps(asdict(facts), default=np.generic.item)
    arrays = {
        "facts": np.frombuffer(text.encode(), np.uint8),
        "pixels": compact(np.stack([sample.pixels for sample in samples])),
        "labels": np.stack([sample.label for sample in samples]),
        "counts": np.stack([sample.counts for sample in samples]),
    }
    if mask is not None:
        arrays["mask"] = np.frombuffer(zstandard.compress(mask.tobytes("F"), 1), np.uint8)
        arrays["mask_shape"] = np.array(mask.shape, np.int64)
    return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def _header(content: memoryview) -> tuple[int, dict[str, Any]]:
    start = 8 + int.from_bytes(content[:8], "little")
    if start > _LONGEST_HEADER:
        raise ValueError("the header is damaged")
    return start, json.loads(bytes(content[8:start]))


def checksums(key: str, packed: memoryview, whole: bool = True) -> bytes:
    """Two for the end of a cached file: of what a start reads, and with `whole` of everything."""
    front = zlib.crc32(packed[: _header(packed)[0]], zlib.crc32(key.encode()))
    parts = [_array(packed, "facts").data, *[packed] * whole]
    return b"".join(zlib.crc32(part, front).to_bytes(4, "big") for part in parts)


def is_intact(key: str, content: memoryview, whole: bool) -> bool:
    """Whether a cached file fits its name and its `checksums`."""
    try:
        return bytes(content[-8:]).startswith(checksums(key, content[:-8], whole))
    except (ValueError, LookupError, TypeError):
        return False


def _array(content: memoryview, name: str) -> NDArray[Any]:
    start, header = _header(content)
    first, last = header[name]["data_offsets"]
    flat = np.frombuffer(content[start + first : start + last], _TYPES[header[name]["dtype"]])
    return flat.reshape(header[name]["shape"])


def facts_in(content: memoryview) -> CaseFacts:
    """Read a packed case's facts. Raises `ValueError` if they are damaged."""
    return _FACTS.validate_python(json.loads(_array(content, "facts").tobytes()))


def mask_in(content: memoryview) -> NDArray[np.uint8]:
    flat = np.frombuffer(zstandard.decompress(_array(content, "mask").data), np.uint8)
    return flat.reshape(_array(content, "mask_shape"), order="F")


class StoredSample(Sample):
    """A sample that holds no pixel. Each array is mapped when asked for, and let go after use."""

    def __init__(self, content: Content, facts: CaseFacts, index: int, channels: int) -> None:
        self._content, self._index, self._channels = content, index, channels
        self._shape, self._foreground = facts.shape, facts.samples[index].foreground

    def _own(self, name: str) -> NDArray[Any]:
        array = _array(self._content(), name)[self._index, ...]
        return array.copy() if array.nbytes < _SMALLEST_MAPPED else array

    @property
    def pixels(self) -> NDArray[Any]:
        return self._own("pixels")

    @property
    def label(self) -> NDArray[np.uint8]:
        return self._own("labels")

    @property
    def counts(self) -> NDArray[np.int64]:
        return self._own("counts")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def foreground(self) -> int:
        return self._foreground
