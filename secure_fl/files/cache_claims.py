"""Where prepared copies of patients' images lie, and when they are deleted.

A copy stays only while a claim lists it. A claim names its run, unless the cache is a lasting one,
and the originals of each copy. Every command sweeps, so this file imports little.
"""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from filelock import FileLock, Timeout

from secure_fl.errors import InputError
from secure_fl.files.atomic import write_atomically
from secure_fl.files.home import homes_folder

FOLDER_VARIABLE = "SECURE_FL_CACHE"
RUN_VARIABLE = "SECURE_FL_RUN_CACHE"
LIMIT_VARIABLE = "SECURE_FL_CACHE_GB"
DEFAULT_GB = 100
RUN_SECONDS, LASTING_SECONDS = 7 * 24 * 3600, 30 * 24 * 3600
"""How long a claim that nothing uses holds."""

CLAIM, TAG, USED = ".claim", "CACHEDIR.TAG", ".used"
_CLAIMS = re.compile(r"[0-9a-f]{64}\.(claim|lock)$")
_OURS = re.compile(r"\.?([0-9a-f]{64})(\.claim|\.lock)?(\w*\.partial)?")
_IMAGES, _POINTER = "images", "lasting-"


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def _folder(root: str | Path) -> Path:
    return Path(root).expanduser().absolute() / _IMAGES


def run_cache() -> Path:
    """It is outside every home, which is backed up, and every --out, which people pass on."""
    return _folder(os.environ.get(RUN_VARIABLE) or homes_folder() / ".cache")


def lasting_cache() -> Path | None:
    return _folder(root) if (root := os.environ.get(FOLDER_VARIABLE)) else None


def cache_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 10**9)
    raise InputError(
        f"{LIMIT_VARIABLE}: is {text!r}. Give a number of gigabytes, or 0 for no cache"
    )


def cache_variables() -> dict[str, str]:
    """The environment in which another process keeps images where, and as, this one would."""
    return {
        RUN_VARIABLE: str(run_cache().parent),
        FOLDER_VARIABLE: str(lasting.parent) if (lasting := lasting_cache()) else "",
        LIMIT_VARIABLE: os.environ.get(LIMIT_VARIABLE, ""),
    }


def remember_lasting(folder: Path) -> None:
    """Note where a lasting cache is, so that it is swept after its variable has been unset."""
    with suppress(OSError):
        run_cache().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(run_cache() / f"{_POINTER}{hash_of(folder)}", os.fsencode(folder))


def stamp_of(original: Path) -> str:
    """Changes when a file, or a file of a folder, is deleted or replaced."""
    try:
        files = sorted(original.iterdir()) if original.is_dir() else [original]
        statuses = (file.lstat() if file != original else file.stat() for file in files)
        return hash_of([(status.st_size, status.st_mtime_ns) for status in statuses])
    except OSError:
        return ""


@dataclass(frozen=True, repr=False)
class Claim:
    run: str | None = None
    """The folder of the run that needs these copies. None in a lasting cache."""
    copies: dict[str, dict[str, str]] = field(default_factory=dict)
    """By a copy's name, the path and the stamp of each of its originals."""
    hashes: dict[str, str] = field(default_factory=dict)
    """What `Fingerprints` need not work out again."""


def read_claim(path: Path) -> Claim:
    """A claim that is missing or damaged holds nothing."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(path.read_bytes())
        copies = {key: dict(originals) for key, originals in fields["copies"].items()}
        return Claim(fields["run"], copies, dict(fields["hashes"]))
    return Claim()


def write_claim(path: Path, claim: Claim) -> None:
    write_atomically(path, json.dumps(asdict(claim)).encode(), mode=0o600)


def use_lock(claim: Path) -> FileLock:
    """Whoever reads a claim's copies holds this, so that no sweep takes them from under it."""
    return FileLock(claim.with_suffix(".lock"), thread_local=False)


def sweep(ended: Callable[[Claim], bool] = lambda claim: False) -> None:
    """Delete every copy that has outlasted its purpose. `ended` names further claims to drop."""
    is_off = False
    with suppress(InputError):
        is_off = not cache_limit()

    def holds(path: Path) -> Claim:
        claim = read_claim(path)
        if _in_use(path):
            return claim
        idle = time.time() - path.stat().st_mtime if claim.copies else 0
        abandoned = claim.run and (idle > RUN_SECONDS or not Path(claim.run).is_dir())
        if is_off or abandoned or idle > LASTING_SECONDS or ended(claim):
            return Claim()
        return _with_originals(path, claim)

    for folder in _folders():
        with suppress(OSError):
            _keep_only(folder, holds)


def release(run: Path) -> None:
    """Delete a run's copies. A process that still reads them prepares what it needs again."""
    for folder in _folders():
        for path in folder.glob(f"*{CLAIM}"):
            if read_claim(path).run == str(run.resolve()):
                path.unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)
    sweep()


def drop_copies(originals: Iterable[Path], homes: Path) -> list[Path]:
    """Delete every copy of these files, even those in use, and return the copies' paths."""
    wanted, dropped = {path.resolve() for path in originals}, []
    for path in (path for folder in _folders(homes) for path in folder.glob(f"*{CLAIM}")):
        claim = read_claim(path)
        theirs = [k for k, own in claim.copies.items() if wanted & {Path(n).resolve() for n in own}]
        dropped += [copy for key in theirs if (copy := path.with_name(key)).exists()]
        for key in theirs:
            path.with_name(key).unlink(missing_ok=True)
        if theirs:
            copies = {key: own for key, own in claim.copies.items() if key not in theirs}
            write_claim(path, replace(claim, copies=copies))
            path.with_name(USED).unlink(missing_ok=True)
    return dropped


def clear_cache(homes: Path | None = None) -> dict[Path, int]:
    """Delete every copy, even those in use. Returns the bytes that each folder held."""
    try:
        return {folder: _keep_only(folder, None) for folder in _folders(homes)}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Delete it as its owner") from None


def _folders(homes: Path | None = None) -> list[Path]:
    """The caches of this user, and that beside `homes`. Only a folder with the tag is ours."""
    named, found = [lasting_cache(), homes and _folder(homes / ".cache")], []
    with suppress(OSError, RuntimeError):  # An account may have no home.
        named += [run_cache(), _folder(homes_folder() / ".cache")]
        named += [Path(os.fsdecode(each.read_bytes())) for each in run_cache().glob(f"{_POINTER}*")]
    for folder in dict.fromkeys(named):
        with suppress(OSError):
            found += [folder] if folder and (folder / TAG).exists() else []
    return found


def _in_use(claim: Path) -> bool:
    if not claim.with_suffix(".lock").exists():
        return False
    try:
        with use_lock(claim).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _with_originals(path: Path, claim: Claim) -> Claim:
    """Take out the copies whose originals are gone or have changed, and so their names too."""
    copies = {
        key: originals
        for key, originals in claim.copies.items()
        if all(stamp and stamp_of(Path(name)) == stamp for name, stamp in originals.items())
    }
    if copies and len(copies) < len(claim.copies):
        try:
            used = path.stat().st_mtime
            write_claim(path, replace(claim, copies=copies, hashes={}))
            os.utime(path, (used, used))
        except OSError:
            return Claim()
    return replace(claim, copies=copies)


def _keep_only(folder: Path, holds: Callable[[Path], Claim] | None) -> int:
    """Delete what no claim holds, and return its size."""
    # A claim is written before its copies, so it is read after they have been listed.
    files = [found for each in folder.iterdir() if (found := _OURS.fullmatch(each.name))]
    kept, size = set[str](), 0
    for path in {each.with_suffix(CLAIM) for each in folder.iterdir() if _CLAIMS.match(each.name)}:
        with suppress(FileNotFoundError):  # Its run has ended at this very moment.
            if holds and ((copies := holds(path).copies) or _in_use(path)):
                kept |= {path.stem, *copies}
    for found in files:
        if found[1] not in kept:
            with suppress(FileNotFoundError):
                size += (folder / found[0]).stat().st_size
                (folder / found[0]).unlink()
    if size:
        (folder / USED).unlink(missing_ok=True)
    return size
