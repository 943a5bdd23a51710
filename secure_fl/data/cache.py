"""Preprocessed samples: in memory up to a budget, and on disk beyond it."""

import math
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, overload

import numpy as np

from secure_fl.data.samples import Sample
from secure_fl.errors import RunError

MEMORY_BYTES = 512 * 2**20


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    image_shape: tuple[int, ...]
    label_shape: tuple[int, ...]


class Cache:
    """Holds a site's samples, in a temporary file once the memory budget is used.

    The file has no name, so that no image outlives the process, however it ends.
    """

    def __init__(self, folder: Path | None, budget: int | None = None) -> None:
        self._folder = folder
        self._room = MEMORY_BYTES if budget is None else budget
        self._entries: list[Sample | _OnDisk] = []
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, sample: Sample) -> int:
        """Keep a sample, and return its number."""
        size = sample.image.nbytes + sample.label.nbytes
        if size <= self._room:
            self._room -= size
            self._entries.append(sample)
        else:
            self._entries.append(self._spill(sample))
        return len(self._entries) - 1

    def get(self, number: int) -> Sample:
        entry = self._entries[number]
        if isinstance(entry, Sample):
            return entry
        split = 4 * math.prod(entry.image_shape)
        buffer = np.empty(split + math.prod(entry.label_shape), dtype=np.uint8)
        with self._lock:
            file = self._open()
            file.seek(entry.offset)
            buffer[:] = np.frombuffer(file.read(len(buffer)), dtype=np.uint8)
        image = buffer[:split].view(np.float32).reshape(entry.image_shape)
        return Sample(image, buffer[split:].reshape(entry.label_shape))

    def _open(self) -> IO[bytes]:
        if self._file is None:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file

    def _spill(self, sample: Sample) -> _OnDisk:
        try:
            file = self._open()
            offset = file.seek(0, 2)
            file.write(sample.image.tobytes())
            file.write(sample.label.tobytes())
            file.flush()
        except OSError as error:
            place = self._folder or tempfile.gettempdir()
            raise RunError(
                f"{place}: cannot cache the images ({error.strerror}). Free some space there"
            ) from None
        return _OnDisk(offset, sample.image.shape, sample.label.shape)


class Samples(Sequence[Sample]):
    """Some of a cache's samples."""

    def __init__(self, cache: Cache, numbers: Sequence[int]) -> None:
        self._cache = cache
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        if isinstance(index, slice):
            return Samples(self._cache, self._numbers[index])
        return self._cache.get(self._numbers[index])
