"""The name of a case in the cache: a hash of its files' content and of all that prepares them."""

import hashlib
import json
import os
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from secure_fl.data.cases import Case
from secure_fl.data.formats.files import companions, is_hidden
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.prepare.cache import Cache
from secure_fl.data.prepare.prepared import VERSION
from secure_fl.files.hashes import file_sha256

_DECODERS = "highdicom imagecodecs nibabel numpy pillow pydicom pynrrd scipy simpleitk tifffile"
SETTLED_SECONDS = 3
"""File times may be two seconds coarse, so a younger file can change and keep them."""


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def _content(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(path)
    return file_sha256(path)


@cache
def _code() -> str:
    """Hash our readers and the libraries' versions: another release may give other pixels."""
    package = Path(__file__).parents[2]
    ours = [*sorted(package.glob("data/**/*.py")), *sorted(package.glob("config/*.py"))]
    libraries = [metadata.version(name) for name in _DECODERS.split()]
    return hash_of(VERSION, libraries, list(map(_content, ours)))


class Fingerprints:
    """Hashes a site's files, but only once for as long as the system says that they are untouched.

    That goes by a file's change time among others, which no program can set back.
    """

    def __init__(self, store: Cache, place: object, settings: object) -> None:
        self._store, self._name = store, hash_of("hashes", VERSION, place)
        self._settings = hash_of(_code(), settings)
        self._before: dict[str, str] = {}
        self._now: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            if path := store.find(self._name):
                self._before = dict(json.loads(path.read_bytes()))

    def key(self, case: Case, label: object) -> str | None:
        """Return a case's name in the cache, or None if its files cannot all be read."""
        # Names tell formats, channels and structures, and two folders above may name a channel.
        depth = 3 if len(case.images) > 1 else 1
        try:
            images = [(path.parts[-depth:], self._digest(path)) for path in case.images]
            masks = [
                (mask.path.name, mask.structure, mask.tentative, self._digest(mask.path))
                for mask in case.masks
            ]
        except (OSError, ValueError, Unusable):
            return None
        return hash_of(self._settings, images, masks, case.channels, label)

    def remember(self) -> None:
        if self._now != self._before:
            self._store.add(self._name, json.dumps(self._now).encode())

    def _digest(self, path: Path) -> str:
        is_folder = path.is_dir()
        files = [path]
        if is_folder:
            files = sorted(
                each for each in path.iterdir() if each.is_file() and not is_hidden(each)
            )
        began, statuses = time.time(), [file.stat() for file in files]
        times = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
        stamp = hash_of(path.absolute(), [file.name for file in files], times)
        if known := self._now.get(stamp) or self._before.get(stamp):
            self._now[stamp] = known
            return known
        contents = [(file.name, _content(file)) for file in files]
        others = [] if is_folder else companions(path)
        digest = hash_of(contents, [other.is_file() and _content(other) for other in others])
        settled = all(status.st_ctime < began - SETTLED_SECONDS for status in statuses)
        # Windows gives the time of creation in place of the change time.
        if settled and not others and os.name == "posix":
            self._now[stamp] = digest
        return digest
