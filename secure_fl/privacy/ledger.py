"""The site's record of every release. It outlives runs, and only grows."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from filelock import Timeout
from pydantic import Field

from secure_fl.errors import RunError
from secure_fl.files.locks import take_lock
from secure_fl.files.records import Record, Versioned, read_record, write_record
from secure_fl.files.versions import Format
from secure_fl.privacy.accounting import Release

LEDGER_FILE = "ledger.json"
MARK_FILE = "ledger.mark"

_PATIENCE = 120.0
_RESTORE = "Restore the latest copy: the site cannot train without knowing what it has spent"


class LedgerError(RunError):
    """The ledger is lost, damaged, older than it was, or in use."""


_FORMAT = Format(error=LedgerError, remedy=_RESTORE)


class Entry(Record):
    """One charge. Holds no count of patients or images."""

    run: str
    round: Annotated[int, Field(ge=0)]
    time: str
    delta: Annotated[float, Field(gt=0, lt=1)]
    """The delta of the study that made the charge."""
    release: Release


class Mark(Versioned):
    """A fingerprint of a ledger's first entries. Kept elsewhere, it exposes a loss or a cut."""

    FORMAT = _FORMAT

    entries: Annotated[int, Field(ge=0)]
    digest: str


class LedgerRecord(Versioned):
    """The content of a ledger."""

    FORMAT = _FORMAT

    site: str
    id: str
    entries: tuple[Entry, ...] = ()

    def releases(self, run: str | None = None) -> list[Release]:
        return [entry.release for entry in self.entries if run in (None, entry.run)]

    def mark(self, entries: int | None = None) -> Mark:
        # Journals hold this hash, so it must outlast changes to the file's format. Its version
        # stays 1, and a later field of an entry counts only where it is not at its default.
        first = [e.model_dump(mode="json", exclude_defaults=True) for e in self.entries[:entries]]
        hashed = {"version": 1, "site": self.site, "id": self.id, "entries": first}
        text = json.dumps(hashed, sort_keys=True, separators=(",", ":"))
        digest = hashlib.sha256(b"secure-fl/ledger/v1\0" + text.encode()).hexdigest()
        return Mark(entries=len(first), digest=digest)

    def extends(self, mark: Mark) -> bool:
        return self.mark(mark.entries).digest == mark.digest and mark.entries <= len(self.entries)


def read_ledger(folder: Path, witness: Path | None = None) -> LedgerRecord | None:
    """Read the ledger in `folder` and check it against its marks. None if there never was one."""
    path = folder / LEDGER_FILE
    # Marks are written last, so read them first: a live run may be charging.
    marks = {p: read_record(p, Mark) for p in _mark_paths(folder, witness) if p.exists()}
    if not path.exists():
        if marks:
            raise LedgerError(f"{path} is lost, though {next(iter(marks))} records it. {_RESTORE}")
        return None
    record = read_record(path, LedgerRecord)
    for mark_path, mark in marks.items():
        if not record.extends(mark):
            raise LedgerError(f"{path} is older than {mark_path}, or was edited. {_RESTORE}")
    return record


class Ledger:
    """A ledger opened for charging. Runs may share it, since each charge takes its lock.

    `witness` is a second copy of the mark, outside `folder`, that exposes the loss of the folder.
    """

    def __init__(self, folder: Path, site: str, witness: Path | None = None) -> None:
        self._folder, self._witness, self._closed = folder, witness, False
        with self._locked():
            record = read_ledger(folder, witness)
            if record and record.site != site:
                raise LedgerError(
                    f"{folder / LEDGER_FILE} belongs to {record.site}, not {site}. "
                    "Give each site its own folder"
                )
            self._write(record or LedgerRecord(site=site, id=secrets.token_hex(16)))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = take_lock(self._folder / "ledger.lock", _PATIENCE)
        except Timeout:
            raise LedgerError(f"{self._folder}: another run holds this ledger. Stop it") from None
        except OSError as error:
            raise _unwritable(self._folder, error) from error
        try:
            yield
        finally:
            lock.release()

    @property
    def record(self) -> LedgerRecord:
        """The ledger as this holder last wrote it."""
        return self._record

    def latest(self) -> LedgerRecord:
        """The ledger as it is now, with what other runs have charged since."""
        on_disk = read_ledger(self._folder, self._witness)
        if on_disk is None or not on_disk.extends(self._record.mark()):
            raise LedgerError(f"{self._folder / LEDGER_FILE} was lost during the run. {_RESTORE}")
        return on_disk

    def require(self, mark: Mark) -> None:
        """Raise unless this ledger still holds all that it held when `mark` was taken."""
        if not self._record.extends(mark):
            raise LedgerError(
                f"{self._folder / LEDGER_FILE} lacks charges that this run has made. {_RESTORE}"
            )

    def charge(
        self,
        run: str,
        round_: int,
        delta: float,
        release: Release,
        affordable: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Write a release to disk if it is `affordable`. No other run can charge meanwhile."""
        if self._closed:
            raise LedgerError(f"{self._folder}: the ledger is closed. Open it again to train")
        with self._locked():
            on_disk, time = self.latest(), datetime.now(UTC).isoformat(timespec="seconds")
            if allowed := affordable():
                entry = Entry(run=run, round=round_, time=time, delta=delta, release=release)
                self._write(on_disk.model_copy(update={"entries": (*on_disk.entries, entry)}))
        return allowed

    def close(self) -> None:
        self._closed = True

    def _write(self, record: LedgerRecord) -> None:
        _replace(self._folder / LEDGER_FILE, record)
        self._record = record
        for path in _mark_paths(self._folder, self._witness):
            _replace(path, record.mark())


def _mark_paths(folder: Path, witness: Path | None) -> list[Path]:
    return [folder / MARK_FILE, *([witness] if witness else [])]


def _replace(path: Path, content: Versioned) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_record(path, content)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> LedgerError:
    return LedgerError(
        f"{path} cannot be written ({error.strerror}), so nothing was trained. "
        "Free some space or correct its permissions, then resume"
    )
