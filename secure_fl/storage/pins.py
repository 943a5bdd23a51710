"""Which code a policy allows: by name, or by name and content as `name@sha256:DIGEST`."""

import hashlib
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from secure_fl.config.code import search_working_folder
from secure_fl.files.hashes import file_sha256

PIN = "@sha256:"


def pinned(name: str) -> str:
    """The entry that allows this code only as it is now; its bare name if it cannot be found."""
    digest = _digest(name)
    return name + PIN + digest if digest else name


def not_allowed(names: Iterable[str], entries: Sequence[str]) -> list[str]:
    """Those of `names` that the entries do not cover. Imports nothing."""

    def allowed(name: str) -> bool:
        pins = [entry.lower() for entry in entries if entry.startswith(name + PIN)]
        return pinned(name).lower() in pins if pins else name in entries

    return [name for name in names if not allowed(name)]


def _digest(name: str) -> str | None:
    """The SHA-256 of a lone module's file, or one over every file of its top-level package."""
    search_working_folder(name)
    try:
        spec = find_spec(name.partition(":")[0].partition(".")[0])
        if spec is None:
            return None
        if spec.submodule_search_locations is None:
            return file_sha256(Path(spec.origin)) if spec.has_location and spec.origin else None
        lines = [
            f"{file_sha256(path)}  {path.relative_to(folder).as_posix()}\n"
            for folder in map(Path, spec.submodule_search_locations)
            for path in _files(folder)
        ]
    except (ImportError, OSError, ValueError):
        return None
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()


def _files(folder: Path) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        yield from _files(path) if path.is_dir() else [path]
