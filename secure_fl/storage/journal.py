"""Reading a party's journal, whichever release wrote it. `storage.chain` writes and verifies it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from secure_fl.config.migration import in_full, old_hashes
from secure_fl.crypto.identity import PublicKey
from secure_fl.files.versions import Fields
from secure_fl.storage.chain import FORMAT, HEAD, JOURNAL, JournalEntry, entries, read_head


def _pinned_in_full(line: Fields) -> Fields:
    if line["event"] != "pinned":
        return line
    return line | {"config": in_full(line["config"]), "hashes": old_hashes(line["config"])}


_MIGRATING = replace(FORMAT, migrations={1: _pinned_in_full})


def migrated(event: str, fields: Mapping[str, Any], version: int, place: Path | str) -> Fields:
    """Return an entry's fields in today's format."""
    line = _MIGRATING.upgrade({**fields, "event": event, "version": version}, place)
    return {name: value for name, value in line.items() if name not in ("event", "version")}


def journal_key(folder: Path) -> PublicKey:
    """The key that the journal says it is signed with. Compare it with the roster's."""
    return read_head(folder / HEAD)[0]


def read_journal(folder: Path, key: PublicKey | None = None) -> Iterator[JournalEntry]:
    """Every entry, verified. Raises `StorageError` at the first fault, or at the end if it is cut.

    Without `key`, the journal's own is trusted, which shows only that it is consistent.
    """
    for entry in entries(folder, key, every_signature=True):
        place = f"{folder / JOURNAL}, line {entry.seq},"
        yield replace(entry, fields=migrated(entry.event, entry.fields, entry.version, place))
