"""Records that carry a version, and errors that say what is wrong with a stored one."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from secure_fl.errors import RunError
from secure_fl.files.atomic import write_atomically

VERSION = 1


class StorageError(RunError):
    """A stored file is missing, damaged or from a newer release. Its text may hold a path."""


class Record(BaseModel):
    """Frozen, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Versioned(Record):
    """A record that stands alone, as a file or a line."""

    version: Literal[1] = 1


R = TypeVar("R", bound=Versioned)


def write_record(path: Path, record: Versioned) -> None:
    write_atomically(path, record.model_dump_json(indent=2).encode() + b"\n")


def read_record(path: Path, kind: type[R]) -> R:
    return parse_record(read_bytes(path), kind, str(path))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None


def parse_record(data: bytes | str, kind: type[R], place: str) -> R:
    try:
        return kind.model_validate(parse_object(data, place))
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(place, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def parse_object(data: bytes | str, place: str) -> dict[str, Any]:
    """A JSON object of a version that this release reads."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(place, "it is not JSON") from None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise damaged(place, "it has no version")
    if fields["version"] > VERSION:
        raise StorageError(
            f"{place}: written in format {fields['version']}, but this release reads only format "
            f"{VERSION}. Upgrade secure-fl."
        )
    return fields


def damaged(place: Path | str, cause: str) -> StorageError:
    return StorageError(f"{place} is damaged: {cause}. Restore it from a backup.")


def unreadable(path: Path, error: OSError) -> StorageError:
    return StorageError(f"{path} cannot be read: {error.strerror}. Restore it from a backup.")
