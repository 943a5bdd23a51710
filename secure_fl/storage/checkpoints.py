"""A site's state after a round: arrays and JSON in one safetensors file, so both or neither."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from secure_fl.files.arrays import Arrays, is_large, read_arrays, write_arrays
from secure_fl.files.records import damaged, unreadable
from secure_fl.files.versions import Format

FORMAT = Format()

_NAME = re.compile(r"round-([0-9]{6,})\.safetensors")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    round: int
    """The last round that it includes; 0 is the initial state."""
    arrays: Mapping[str, NDArray[Any]]
    values: Mapping[str, Any]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays = checkpoint.arrays
    state = json.dumps(
        {"version": FORMAT.version, "round": checkpoint.round, "values": checkpoint.values}
    )
    metadata = {"state": state, "sha256": _digest(state, arrays)}
    write_arrays(path, arrays, metadata)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        arrays, metadata = read_arrays(path)
    except OSError as error:
        raise unreadable(path, error) from None
    except (SafetensorError, TypeError, ValueError, AttributeError):
        raise damaged(path, "it is not a safetensors file of NumPy arrays") from None
    state = metadata.get("state", "")
    fields = FORMAT.parse(state, path)
    if metadata.get("sha256") != _digest(state, arrays):
        raise damaged(path, "its checksum does not match")
    fields = FORMAT.upgrade(fields, path)
    if not (isinstance(fields.get("round"), int) and isinstance(fields.get("values"), dict)):
        raise damaged(path, "it lacks a round or values")
    return Checkpoint(fields["round"], arrays, fields["values"])


def mapped(path: Path) -> Arrays:
    """The arrays of a checkpoint that was just written or read, as pages of its file.

    They take no memory until they are used. A small file gives none, since nothing would be gained.
    """
    return read_arrays(path)[0] if is_large(path) else {}


def _digest(state: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(state.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(np.ravel(array).view(np.uint8).data)
    return digest.hexdigest()


class Checkpoints:
    """Only the newest checkpoint is kept: a site never goes back to a round that it has left."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "checkpoints"

    def rounds(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self._folder.glob("round-*"))
        return sorted(int(name[1]) for name in names if name)

    def write(self, checkpoint: Checkpoint) -> None:
        self._folder.mkdir(exist_ok=True)
        write_checkpoint(self._path(checkpoint.round), checkpoint)
        for round_ in self.rounds()[:-1]:
            self._path(round_).unlink()

    def read(self, round_: int) -> Checkpoint:
        return read_checkpoint(self._path(round_))

    def mapped(self, round_: int) -> Arrays:
        return mapped(self._path(round_))

    def largest_size(self) -> int:
        return max((self._path(round_).stat().st_size for round_ in self.rounds()), default=0)

    def _path(self, round_: int) -> Path:
        return self._folder / f"round-{round_:06d}.safetensors"
