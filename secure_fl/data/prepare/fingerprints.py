"""The name of a case in the cache: a hash of its files' content and of all that prepares them."""

import os
import time
from functools import cache
from importlib import metadata
from pathlib import Path

from secure_fl.data.cases import Case
from secure_fl.data.formats.files import companions, is_hidden
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.prepare.prepared import VERSION
from secure_fl.files.cache_claims import hash_of, stamp_of
from secure_fl.files.hashes import file_sha256

_DECODERS = "highdicom imagecodecs nibabel numpy pillow pydicom pynrrd scipy simpleitk tifffile"
SETTLED_SECONDS = 3
"""File times may be two seconds coarse, so a younger file can change and keep them."""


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

    def __init__(self, settings: object, known: dict[str, str]) -> None:
        """`known` holds the `hashes` of an earlier start."""
        self._settings, self._before = hash_of(_code(), settings), known
        self.hashes: dict[str, str] = {}
        self.originals: dict[str, dict[str, str]] = {}
        """By each key given so far, the stamps of the files behind it."""

    def key(self, case: Case, label: object) -> str | None:
        """Return a case's name in the cache, or None if its files cannot all be read."""
        # Names tell formats, channels and structures, and two folders above may name a channel.
        depth = 3 if len(case.images) > 1 else 1
        stamps: dict[str, str] = {}
        try:
            images = [(path.parts[-depth:], self._digest(path, stamps)) for path in case.images]
            masks = [
                (mask.path.name, mask.structure, mask.tentative, self._digest(mask.path, stamps))
                for mask in case.masks
            ]
        except (OSError, ValueError, Unusable):
            return None
        key = hash_of(self._settings, images, masks, case.channels, label)
        self.originals[key] = stamps
        return key

    def _digest(self, path: Path, stamps: dict[str, str]) -> str:
        stamps[str(path.absolute())] = stamp_of(path)
        is_folder = path.is_dir()
        files = [path]
        if is_folder:
            files = sorted(
                each for each in path.iterdir() if each.is_file() and not is_hidden(each)
            )
        began, statuses = time.time(), [file.stat() for file in files]
        times = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
        stamp = hash_of(path.absolute(), [file.name for file in files], times)
        if known := self.hashes.get(stamp) or self._before.get(stamp):
            self.hashes[stamp] = known
            return known
        contents = [(file.name, _content(file)) for file in files]
        others = [] if is_folder else companions(path)
        stamps |= {str(other.absolute()): stamp_of(other) for other in others}
        digest = hash_of(contents, [other.is_file() and _content(other) for other in others])
        settled = all(status.st_ctime < began - SETTLED_SECONDS for status in statuses)
        # Windows gives the time of creation in place of the change time.
        if settled and not others and os.name == "posix":
            self.hashes[stamp] = digest
        return digest
