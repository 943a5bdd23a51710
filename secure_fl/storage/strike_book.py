"""A site's count of rejected sums. It is kept in the site's home, so it outlives every run."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field, NonNegativeInt

from secure_fl.files.records import StorageError, Versioned, read_record, write_record
from secure_fl.storage.lock import lock_folder

STRIKES_FOLDER = "strikes"
_FILE = "strikes.json"
FAILURES_BEFORE_BAN = 2
_PATIENCE = 600.0
"""Seconds to wait while another run of the same site decrypts."""


class StrikeCounts(Versioned):
    failures: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """By cohort: its sites' names, sorted and joined with `+`. `*` stands for all sites."""
    cleared: str = ""
    """When the operator last cleared them."""

    def bans(self, sites: Sequence[str]) -> bool:
        return self.failures.get(_key(sites), 0) >= FAILURES_BEFORE_BAN


def _key(sites: Sequence[str]) -> str:
    return "+".join(sorted(sites))


class StrikeBook:
    def __init__(self, home: Path) -> None:
        self.home, self.path = home, home / STRIKES_FOLDER / _FILE

    def read(self) -> StrikeCounts:
        return read_record(self.path, StrikeCounts) if self.path.exists() else StrikeCounts()

    def strike(self, sites: Sequence[str], ban: bool = False) -> StrikeCounts:
        """Count a wrong sum of these sites. Only while the book is `locked`."""
        counts, key = self.read(), _key(sites)
        count = max(counts.failures.get(key, 0) + 1, FAILURES_BEFORE_BAN * ban)
        counts = counts.model_copy(update={"failures": counts.failures | {key: count}})
        write_record(self.path, counts)
        return counts

    @contextlib.contextmanager
    def locked(self) -> Iterator[StrikeCounts]:
        with self._lock():
            yield self.read()

    def clear(self) -> dict[str, int]:
        """Forget all strikes, even if their file is damaged, and return what they were."""
        with self._lock():
            try:
                before = self.read()
            except StorageError:
                before = StrikeCounts()
            write_record(self.path, StrikeCounts(cleared=datetime.now(UTC).isoformat()))
        return before.failures

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        return lock_folder(self.path.parent, _PATIENCE)
