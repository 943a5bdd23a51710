"""Lets only one process write to a folder. A process that dies frees its lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from secure_fl.errors import InputError
from secure_fl.files.locks import take_lock

LOCK = ".lock"


class FolderInUse(InputError):
    """Another process holds the folder."""


@contextmanager
def lock_folder(folder: Path, patience: float = 0.0) -> Iterator[None]:
    """Hold `folder`, waiting at most `patience` seconds for its present holder to end."""
    try:
        lock = take_lock(folder / LOCK, patience)
    except Timeout:
        raise FolderInUse(
            f"{folder}: another run is using this folder. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
