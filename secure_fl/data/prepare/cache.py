"""The cache of prepared images: one private folder of files that never change.

A file is named by a hash of all that went into it, and appears whole or not at all. So any number
of processes may share the folder, and any of its files may be deleted at any time.

Each file has a checksum, and a damaged one is prepared again. A tenth of the disk, up to 10 GB, is
left free. A command that reads images without SECURE_FL_CACHE empties a lasting cache.
"""

import math
import os
import re
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from secure_fl.files import cache_claims as claims

IN_USE_SECONDS = 3600
"""A file that was used this shortly before a start is not dropped to make room for that start's."""

_PARTIAL = ".partial"
_OURS = re.compile(rf"[0-9a-f]{{64}}(\w*{re.escape(_PARTIAL)})?")
_LOCK_SECONDS = 60
_MOST_LEFT_FREE = 10 * 10**9
_FILLED_AFTER_DROPPING = 0.9
# The Cache Directory Tagging Specification, by which backup tools pass over a folder.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# secure-fl's cache of patients' images.\n"


@dataclass(frozen=True, order=True)
class _File:
    used: float
    size: int
    path: Path


def _files(folder: Path) -> list[_File]:
    """Return the cache's own files, the longest unused first."""
    found = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if _OURS.fullmatch(entry.name):
                    status = entry.stat()
                    found.append(_File(status.st_mtime, status.st_size, Path(entry.path)))
    return sorted(found)


class Cache:
    """One start's use of the cache. Any thread may call it, and a fault of the disk is a miss.

    `data` tells its data and settings from others. Without a `run`, only a lasting cache is used.
    """

    def __init__(self, data: object, run: Path | None) -> None:
        lasting = claims.lasting_cache()
        self.folder, self.limit = lasting or claims.run_cache(), claims.cache_limit()
        self.trouble: str | None = None
        """Why no more files are added, if the cache is meant to take them."""
        self._run = None if lasting or not run else str(run.resolve())
        self._claim = self.folder / f"{claims.hash_of(data, self._run)}{claims.CLAIM}"
        self._use = claims.use_lock(self._claim)
        self._droppable_before = time.time() - IN_USE_SECONDS
        self.usable = bool(self.limit and (lasting or run)) and self._open()
        if lasting and self.usable:
            claims.remember_lasting(lasting)
        # Whoever reads images without asking for a lasting cache has turned it off.
        claims.sweep(lambda claim: not (lasting or claim.run))

    def hashes(self) -> dict[str, str]:
        return claims.read_claim(self._claim).hashes

    def claim(self, copies: dict[str, dict[str, str]], hashes: dict[str, str]) -> None:
        """Say which files this start needs, before any is added. Its last start's others go."""
        dropped = claims.read_claim(self._claim).copies.keys() - copies.keys()
        try:
            claims.write_claim(self._claim, claims.Claim(self._run, copies, hashes))
        except (FileNotFoundError, FileExistsError):
            pass  # Another process is writing the same claim, or clearing the cache.
        except OSError as error:
            self.trouble = f"cannot be written ({error.strerror or error})"
        if dropped:
            claims.sweep()

    def renew(self) -> None:
        """Note that the claim is still used."""
        with suppress(OSError):
            os.utime(self._claim)

    def find(self, key: str) -> Path | None:
        """Return a file if it is there, and note that it was used."""
        with suppress(OSError):
            if self.usable:
                os.utime(self.folder / key)
                return self.folder / key
        return None

    def add(self, key: str, *parts: bytes) -> Path | None:
        """Store a file, or return None if there is no room."""
        if not self.usable or self.trouble:
            return None
        try:
            self._make_folder()
            return self._add(key, parts)
        except FileNotFoundError:  # The cache was deleted at this very moment.
            return None
        except OSError as error:
            self.trouble = f"cannot be written ({error.strerror or error})"
            return None

    def _open(self) -> bool:
        try:
            self._make_folder()
            with suppress(Timeout):  # Another process that reads the same data holds it.
                self._use.acquire(timeout=0.1)
            with self._lock():
                self._record(self._drop(self.limit, math.inf))
        except OSError as error:
            self.trouble = f"cannot be used ({error.strerror or error})"
        return not self.trouble

    def _lock(self) -> FileLock:
        # A process that was suspended while it held the lock must not hold up the others.
        return FileLock(self.folder / ".lock", timeout=_LOCK_SECONDS)

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Whoever else may write here could change what a site trains on.
        if os.name == "posix":
            if self.folder.lstat().st_uid != os.getuid():
                raise PermissionError(0, "it belongs to another user")
            if self._is_open_to_others():
                self.folder.chmod(0o700)
            if self._is_open_to_others():
                raise PermissionError(0, "its file system cannot keep other users out")
        if not (tag := self.folder / claims.TAG).exists():
            tag.write_text(_TAG)

    def _is_open_to_others(self) -> bool:
        return bool(self.folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))

    def _add(self, key: str, parts: tuple[bytes, ...]) -> Path | None:
        descriptor, draft = tempfile.mkstemp(_PARTIAL, key, self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(descriptor)
            with self._lock():
                if self._make_room(sum(map(len, parts))):
                    return Path(draft).replace(self.folder / key)
            return None
        finally:
            Path(draft).unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        """Count `size` more bytes, if they fit. The count spares a listing for each new file."""
        disk = shutil.disk_usage(self.folder)
        # Ledgers and checkpoints may share the disk, and matter more.
        spare = disk.free - min(disk.total // 10, _MOST_LEFT_FREE)
        try:
            used = int((self.folder / claims.USED).read_text())
        except (FileNotFoundError, ValueError):
            used = self._drop(math.inf, 0)
        room = min(self.limit - size, used + spare)
        if used > room:
            used = self._drop(_FILLED_AFTER_DROPPING * room, self._droppable_before)
        if used > room:
            self.trouble = "is full" if used + size > self.limit else "is on a disk that is full"
        self._record(used if self.trouble else used + size)
        return not self.trouble

    def _record(self, used: int) -> None:
        (self.folder / claims.USED).write_text(str(used))

    def _drop(self, down_to: float, used_before: float) -> int:
        """Delete old drafts, and the longest unused files. Returns the bytes that stay."""
        kept = []
        for file in _files(self.folder):
            if file.path.suffix != _PARTIAL:
                kept.append(file)
            elif file.used < time.time() - IN_USE_SECONDS:
                file.path.unlink(missing_ok=True)
        used = sum(file.size for file in kept)
        for file in kept:
            if used > down_to and file.used < used_before:
                file.path.unlink(missing_ok=True)
                used -= file.size
        return used
