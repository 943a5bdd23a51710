"""Writing typed events to a party's journal, and reading them back."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secure_fl.crypto.identity import Identity
from secure_fl.federation.events import KINDS, Line
from secure_fl.files.records import StorageError
from secure_fl.storage.chain import FORMAT, JOURNAL, Journal, JournalEntry


class Recorder:
    """A party's open journal. Events are held until `sync`, which comes before a message leaves."""

    def __init__(self, folder: Path, identity: Identity) -> None:
        self._journal = Journal(folder, identity)

    @property
    def traffic(self) -> Counter[str]:
        """Bytes `sent` and `received`, over the whole journal."""
        return self._journal.traffic

    def record(self, line: Line) -> None:
        self._journal.record(line.event, **line.stored())

    def record_new(self, line: Line) -> bool:
        """Record the line unless it repeats the last of its kind. Returns whether it was new."""
        if is_new := self._journal.latest.get(line.event) != line.stored():
            self.record(line)
        return is_new

    def last(self, event: str) -> tuple[Mapping[str, Any], int] | None:
        """The fields and the format of the latest such event, also from before a restart."""
        fields = self._journal.latest.get(event)
        return None if fields is None else (fields, self._journal.older.get(event, FORMAT.version))

    def sync(self) -> None:
        self._journal.sync()


def typed(entry: JournalEntry) -> Line:
    """The event in a verified entry. One of an unknown kind is a plain `Line`."""
    frame = {"seq": entry.seq, "end": entry.end, "time": entry.time}
    try:
        return KINDS.get(entry.event, Line).model_validate({**entry.fields, **frame})
    except ValidationError:
        raise StorageError(
            f"{JOURNAL}, line {entry.seq}, is signed, but is no {entry.event[:40]!r} entry that "
            "this release can read. Audit with the release that made the run."
        ) from None
