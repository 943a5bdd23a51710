"""Prepared images that last only as long as the process: phantoms, and what no cache holds."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

from secure_fl.errors import RunError
from secure_fl.files.cache_claims import run_cache

MEMORY_BYTES = 128 * 2**20

Content = Callable[[], memoryview]
"""Gives a prepared case's bytes. If they are mapped, the map lasts as long as the view."""


def mapped(file: IO[bytes]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class Scratch:
    """Holds bytes in memory up to a budget, and beyond it in a temporary file.

    The file has no name, so that no image outlives the process, however it ends.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._room = MEMORY_BYTES
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, content: bytes) -> Content:
        size = len(content)
        with self._lock:
            if size <= self._room:
                self._room -= size
                return lambda: memoryview(content)
            start = self._append(content)
        return lambda: mapped(self._open())[start : start + size]

    def _open(self) -> IO[bytes]:
        if self._file is None:
            try:
                # The system's temporary folder is often small, or held in memory.
                self._folder = self._folder or run_cache()
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            except OSError:  # Scoring a model needs no folder of the user's own.
                self._folder = Path(tempfile.gettempdir())
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file

    def _append(self, content: bytes) -> int:
        try:
            file = self._open()
            start = file.tell()
            file.write(content)
            file.write(bytes(-len(content) % 8))  # The next one's arrays stay aligned.
            file.flush()
        except OSError as error:
            raise RunError(
                f"{self._folder}: cannot hold the prepared images ({error.strerror}). Free space"
            ) from None
        return start
