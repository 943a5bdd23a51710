"""A site's prepared cases: found in the cache, or else read from their files and put there."""

import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from secure_fl.data.cases import Case
from secure_fl.data.labels.mask_labels import Label
from secure_fl.data.prepare.cache import Cache
from secure_fl.data.prepare.case_reader import CaseReader, Remarks
from secure_fl.data.prepare.fingerprints import SETTLED_SECONDS, Fingerprints
from secure_fl.data.prepare.prepared import CaseFacts, checksums, facts_in, is_intact
from secure_fl.data.prepare.scratch import Content, Scratch, mapped
from secure_fl.data.prepare.workers import in_parallel, progress_bar, thread_count
from secure_fl.errors import DataError

_PEAK_BYTES_A_VALUE = 24
_CHECKED_AT_EVERY_USE = 2**18
RECHECK_SECONDS = 3600
"""A larger file is checked when first used, when written to, and after this long: disks decay."""


@dataclass(frozen=True, repr=False)
class Held:
    """A case that was read without fault."""

    facts: CaseFacts
    content: Content
    size: int
    cached: bool


@dataclass(repr=False)
class Slot:
    """One case on its way to being prepared."""

    case: Case
    label: Label | None = None
    """Its class or findings, if it has no masks."""
    remarks: Remarks = field(default_factory=Remarks)
    key: str | None = None
    held: Held | None = None


class CaseStore:
    """Holds a site's prepared cases. No result depends on whether the cache had or keeps them."""

    def __init__(
        self, reader: CaseReader, place: object, folder: Path | None, run: Path | None
    ) -> None:
        """`place` says which data this is. `folder` takes a nameless file, if one is needed.

        `run` is the folder of the run that the copies belong to.
        """
        self._reader, self._scratch = reader, Scratch(folder)
        settings = (reader.recipe.model_dump(mode="json"), reader.labels.settings)
        # Phantoms are drawn as fast as they could be read.
        self.cache = None if reader.phantoms else Cache((place, settings), run)
        self._prints = None
        if self.cache and self.cache.usable:
            self._prints = Fingerprints(settings, self.cache.hashes())
        self._checked: dict[Path, tuple[object, float]] = {}
        self._again: dict[Path, Content] = {}
        self._lock = threading.Lock()

    def fill(self, slots: Sequence[Slot]) -> None:
        """Give each slot its `held`, or else its problems."""
        if self.cache and self._prints:
            # All are looked for first, so that none is dropped to make room for another.
            with progress_bar("Looking for changed files", len(slots)) as advance:
                in_parallel(self._find, slots, thread_count(), advance)
            self.cache.claim(self._prints.originals, self._prints.hashes)
        missing = [slot for slot in slots if not slot.held]
        with progress_bar("Preparing images", len(missing)) as advance:
            # The first shows how many fit in memory at once.
            in_parallel(self._prepare, missing[:1], 1, advance)
            in_parallel(self._prepare, missing[1:], self._threads(slots), advance)

    def _threads(self, slots: Sequence[Slot]) -> int:
        known = (slot.held.facts for slot in slots if slot.held)
        sizes = [len(f.samples) * max(map(math.prod, (f.shape, f.grid.shape))) for f in known]
        if not sizes:
            return 1
        return thread_count(_PEAK_BYTES_A_VALUE * self._reader.recipe.channels * max(sizes))

    def _key(self, slot: Slot) -> str | None:
        label = None if slot.label is None else slot.label.tolist()
        return self._prints.key(slot.case, label) if self._prints else None

    def _find(self, slot: Slot) -> None:
        slot.key = self._key(slot)
        path = self.cache.find(slot.key) if self.cache and slot.key else None
        with suppress(OSError, ValueError):
            if path and (content := self._map(path, whole=False)):
                # The slot is copied, or a cycle would keep the claim in use for too long.
                stored = partial(self._content, replace(slot), path)
                slot.held = Held(facts_in(content), stored, len(content), True)

    def _prepare(self, slot: Slot) -> None:
        packed = self._reader.read(slot.case, slot.label, slot.remarks)
        if packed is None:
            return
        # A file that changed while it was read must not be stored under its earlier hash.
        path = self._store(slot.key, packed) if slot.key == self._key(slot) else None
        content = partial(self._content, replace(slot), path) if path else self._scratch.add(packed)
        slot.held = Held(facts_in(memoryview(packed)), content, len(packed), bool(path))

    def _store(self, key: str | None, packed: bytes) -> Path | None:
        if not (self.cache and key):
            return None
        return self.cache.add(key, packed, checksums(key, memoryview(packed)))

    def _map(self, path: Path, whole: bool) -> memoryview | None:
        """Return a cached file, unless it is missing or damaged."""
        try:
            with path.open("rb") as file:
                status, content, now = os.fstat(file.fileno()), mapped(file), time.time()
        except (OSError, ValueError):
            return None
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        checked, when = self._checked.get(path, (None, 0.0))
        is_due = checked != stamp or now > when + RECHECK_SECONDS
        if is_due or len(content) < _CHECKED_AT_EVERY_USE:
            if not is_intact(path.name, content, whole):
                return None
            if whole and is_due and self.cache and status.st_ctime < now - SETTLED_SECONDS:
                self._checked[path] = stamp, now
                self.cache.renew()
        return content

    def _content(self, slot: Slot, path: Path) -> memoryview:
        if path not in self._again and (content := self._map(path, whole=True)):
            return content
        with self._lock:
            if path not in self._again:
                packed = self._read_again(slot)
                # A damaged file is mended. A missing one was cleared, or others needed its room.
                mended = self._store(slot.key, packed) if path.exists() else None
                if mended and (content := self._map(mended, whole=True)):
                    return content
                self._again[path] = self._scratch.add(packed)
        return self._again[path]()

    def _read_again(self, slot: Slot) -> bytes:
        packed = self._reader.read(slot.case, slot.label, remarks := Remarks())
        if packed is None or self._key(slot) != slot.key:
            cause = remarks.problems[0] if remarks.problems else "has changed during the study"
            raise DataError(
                f"{slot.case.name}: is missing or damaged in the cache, and {cause}. Resume the "
                "study to read the data afresh"
            )
        return packed
