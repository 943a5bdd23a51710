"""A site's prepared cases: found in the cache, or else read from their files and put there."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from secure_fl.data.cases import Case
from secure_fl.data.labels.mask_labels import Label
from secure_fl.data.prepare.cache import Cache
from secure_fl.data.prepare.case_reader import CaseReader, Remarks
from secure_fl.data.prepare.fingerprints import Fingerprints
from secure_fl.data.prepare.prepared import CaseFacts, facts_in, is_intact
from secure_fl.data.prepare.scratch import Content, Scratch, mapped
from secure_fl.data.prepare.workers import in_parallel, progress_bar, thread_count
from secure_fl.errors import DataError

_PEAK_BYTES_A_VALUE = 24


@dataclass(frozen=True, repr=False)
class Held:
    """A case that was read without fault."""

    facts: CaseFacts
    content: Content
    size: int
    lasting: bool


@dataclass(repr=False)
class Slot:
    """One case on its way to being prepared."""

    case: Case
    label: Label | None = None
    """Its class or findings, if it has no masks."""
    remarks: Remarks = field(default_factory=Remarks)
    key: str | None = None
    held: Held | None = None


def _map_if_intact(path: Path) -> memoryview | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        content = mapped(file)
        return content if is_intact(content) else None
    return None


class CaseStore:
    """Holds a site's prepared cases. No result depends on whether the cache had or keeps them."""

    def __init__(self, reader: CaseReader, place: object, folder: Path | None) -> None:
        """`place` says which data this is. `folder` takes a nameless file, if one is needed."""
        self._reader, self._scratch = reader, Scratch(folder)
        # Phantoms are drawn as fast as they could be read.
        self.cache = None if reader.phantoms else Cache()
        settings = (reader.recipe.model_dump(mode="json"), reader.labels.settings)
        self._prints = None
        if self.cache and self.cache.usable:
            self._prints = Fingerprints(self.cache, place, settings)
        self._again: dict[Path, Content] = {}
        self._lock = threading.Lock()

    def fill(self, slots: Sequence[Slot]) -> None:
        """Give each slot its `held`, or else its problems."""
        if self._prints:
            # All are looked for first, so that none is dropped to make room for another.
            with progress_bar("Looking for changed files", len(slots)) as advance:
                in_parallel(self._find, slots, thread_count(), advance)
            self._prints.remember()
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
        if path and (content := _map_if_intact(path)):
            with suppress(ValueError, LookupError):
                facts = facts_in(content)
                slot.held = Held(facts, partial(self._content, slot, path), len(content), True)

    def _prepare(self, slot: Slot) -> None:
        packed = self._reader.read(slot.case, slot.label, slot.remarks)
        if packed is None:
            return
        path = None
        # A file that changed while it was read must not be stored under its earlier hash.
        if self.cache and slot.key and slot.key == self._key(slot):
            path = self.cache.add(slot.key, packed)
        content = partial(self._content, slot, path) if path else self._scratch.add(packed)
        slot.held = Held(facts_in(memoryview(packed)), content, len(packed), bool(path))

    def _content(self, slot: Slot, path: Path) -> memoryview:
        if path not in self._again and (content := _map_if_intact(path)):
            return content
        with self._lock:
            if path not in self._again:
                # Not into the cache: it was cleared on purpose, or others need the room.
                self._again[path] = self._scratch.add(self._read_again(slot))
        return self._again[path]()

    def _read_again(self, slot: Slot) -> bytes:
        packed = self._reader.read(slot.case, slot.label, remarks := Remarks())
        if packed is None or self._key(slot) != slot.key:
            cause = remarks.problems[0] if remarks.problems else "has changed during the study"
            raise DataError(
                f"{slot.case.name}: is no longer in the cache, and {cause}. Resume the study to "
                "read the data afresh"
            )
        return packed
