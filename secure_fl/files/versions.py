"""The one reader of versioned files. Each format has its own version and its own migrations."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secure_fl.errors import RunError, SecureFLError

Fields = dict[str, Any]


class StorageError(RunError):
    """A stored file is missing, damaged or from a newer release. Its text may hold a path."""


@dataclass(frozen=True)
class Format:
    """One kind of stored file: the version that is written, and how older ones are read."""

    version: int = 1
    migrations: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)
    """Entry N turns version N into N + 1. A version that only adds optional fields needs none."""
    error: type[SecureFLError] = StorageError
    remedy: str = "Restore it from a backup"

    def read_bytes(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise self.unreadable(path, error) from None

    def parse(self, data: bytes | str, place: Path | str) -> Fields:
        """Return a JSON object as it was stored, so that its signature or hash can be checked."""
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError):
            raise self.damaged(place, "it is not JSON") from None
        self.check(fields.get("version") if isinstance(fields, dict) else None, place)
        return dict(fields)

    def check(self, version: object, place: Path | str) -> None:
        """Raise unless this release reads that version."""
        if type(version) is not int or version < 1:
            raise self.damaged(place, "it has no version")
        if version > self.version:
            raise self.error(
                f"{place}: is in format {version}, which is newer than the format "
                f"{self.version} that this release reads. Upgrade secure-fl."
            )

    def upgrade(self, fields: Fields, place: Path | str) -> Fields:
        """Bring the result of `parse` to the current version."""
        for version in range(fields["version"], self.version):
            try:
                fields = self.migrations.get(version, dict)(fields)
            except (LookupError, TypeError, ValueError, AttributeError):
                raise self.damaged(place, f"it does not hold format {version}") from None
        return {**fields, "version": self.version}

    def damaged(self, place: Path | str, cause: str) -> SecureFLError:
        return self.error(f"{place} is damaged: {cause}. {self.remedy}.")

    def unreadable(self, path: Path, error: OSError) -> SecureFLError:
        return self.error(f"{path} cannot be read: {error.strerror}. {self.remedy}.")
