"""A party's signed, hash-chained record of what it sent, received and did.

The chain shows an edited, removed or reordered line. It cannot show that the last lines are gone,
so a signed *head* beside the journal says how long it was when last written.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from secure_fl.crypto.identity import BadSignature, Identity, PublicKey
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import StorageError, damaged, read_bytes, unreadable
from secure_fl.files.versions import Format

JOURNAL = "journal.jsonl"
HEAD = "journal.head"
LONGEST_LINE = 2**24

_LINE_LABEL = "journal/v1"
_HEAD_LABEL = "journal-head/v1"
_NO_LINE = "0" * 64
_TRAFFIC = ("sent", "received")
_FRAME = ("version", "seq", "time", "event", "prev", "signature")


FORMAT = Format(2)
"""`storage.journal` migrates older lines for their readers."""


@dataclass(frozen=True)
class JournalEntry:
    """One verified line."""

    seq: int
    time: str
    event: str
    fields: Mapping[str, Any]
    sha256: str
    """Of the whole line, its line break included."""
    end: int
    """The offset just after it."""
    version: int = FORMAT.version


def entries(folder: Path, key: PublicKey | None, every_signature: bool) -> Iterator[JournalEntry]:
    """Yield the entries. Without `every_signature`, lines that the head vouches for are trusted."""
    signer, length, last = read_head(folder / HEAD)
    path = folder / JOURNAL
    if key is not None and str(key) != str(signer):
        raise damaged(path, "it is signed with another party's key")
    count = 0
    try:
        with path.open("rb") as file:
            chain = _chain(file, signer, path, 0 if every_signature else length)
            for count, entry in enumerate(chain, 1):
                if count == length and entry.sha256 != last:
                    raise damaged(path, f"line {count} is not the one that its head names")
                yield entry
    except OSError as error:
        raise unreadable(path, error) from None
    if count < length:
        raise damaged(path, f"it was cut: {count} of its {length} lines are left")


def _chain(file: BinaryIO, key: PublicKey, path: Path, vouched: int) -> Iterator[JournalEntry]:
    seq, previous = 1, _NO_LINE
    # A last line with no line break is a write that a crash interrupted.
    while (line := file.readline(LONGEST_LINE)).endswith(b"\n"):
        place = f"{path}, line {seq},"
        fields = FORMAT.parse(line, place)
        if seq > vouched:
            _verify(line, fields, key, _LINE_LABEL, place)
        if fields.get("seq") != seq or fields.get("prev") != previous:
            raise damaged(place, "it does not follow the line before it")
        time, event = fields.get("time"), fields.get("event")
        if not (isinstance(time, str) and isinstance(event, str)):
            raise damaged(place, "it lacks a time or an event")
        if event in _TRAFFIC and type(fields.get("size")) is not int:
            raise damaged(place, "it lacks the message's size")
        previous = hashlib.sha256(line).hexdigest()
        rest = {name: value for name, value in fields.items() if name not in _FRAME}
        yield JournalEntry(seq, time, event, rest, previous, file.tell(), fields["version"])
        seq += 1
    if len(line) == LONGEST_LINE:
        raise damaged(path, f"line {seq} is too long")


def read_head(path: Path) -> tuple[PublicKey, int, str]:
    line = read_bytes(path)
    fields = FORMAT.parse(line, str(path))
    try:
        key = PublicKey.parse(str(fields.get("key")))
    except ValueError:
        raise damaged(path, "it names no key") from None
    _verify(line, fields, key, _HEAD_LABEL, str(path))
    length, last = fields.get("lines"), fields.get("last")
    if not (isinstance(length, int) and isinstance(last, str)):
        raise damaged(path, "it does not say how long the journal is")
    return key, length, last


def _encode(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()


def _signed(fields: Mapping[str, Any], identity: Identity, label: str) -> bytes:
    signature = identity.sign(label, _encode(fields))
    return _encode({**fields, "signature": signature.hex()}) + b"\n"


def _verify(line: bytes, fields: Mapping[str, Any], key: PublicKey, label: str, place: str) -> None:
    body = {name: value for name, value in fields.items() if name != "signature"}
    try:
        signature = bytes.fromhex(str(fields.get("signature")))
        key.verify(label, _encode(body), signature)
        # Only one spelling is accepted, so that no byte can change unnoticed.
        intact = line == _encode({**body, "signature": signature.hex()}) + b"\n"
    except (BadSignature, ValueError, RecursionError):
        intact = False
    if not intact:
        raise damaged(place, "its signature does not match")


class Journal:
    """The writer. Entries are held until `sync`, which must come before a message leaves."""

    def __init__(self, folder: Path, identity: Identity) -> None:
        self._folder = folder
        self._identity = identity
        self._length, self._last, self._end = 0, _NO_LINE, 0
        self._held: list[bytes] = []
        self.traffic: Counter[str] = Counter()
        """Bytes `sent` and `received`, over the whole journal."""
        self.latest: dict[str, Mapping[str, Any]] = {}
        """The fields of the last entry of each event."""
        self.older: dict[str, int] = {}
        """The format of each of those that was written before this start."""
        if (folder / HEAD).exists() or _size(folder / JOURNAL):
            self._take_up()
        else:
            (folder / JOURNAL).touch()
            self._write_head()

    def _take_up(self) -> None:
        for entry in entries(self._folder, self._identity.public, every_signature=False):
            self._length, self._last, self._end = entry.seq, entry.sha256, entry.end
            self._tally(entry.event, entry.fields)
            self.older[entry.event] = entry.version
        if torn := _size(self._folder / JOURNAL) - self._end:
            self.record("torn_line", size=torn)

    def record(self, event: str, /, **fields: Any) -> None:
        if clash := fields.keys() & set(_FRAME):
            raise StorageError(f"A journal entry cannot have a field called {clash.pop()!r}.")
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        frame = {"version": FORMAT.version, "seq": self._length + 1, "time": time, "event": event}
        line = _signed({**frame, **fields, "prev": self._last}, self._identity, _LINE_LABEL)
        self._held.append(line)
        self._length, self._last = self._length + 1, hashlib.sha256(line).hexdigest()
        self._tally(event, json.loads(_encode(fields)))

    def _tally(self, event: str, fields: Mapping[str, Any]) -> None:
        self.latest[event] = fields
        self.older.pop(event, None)
        if event in _TRAFFIC:
            self.traffic[event] += fields["size"]

    def sync(self) -> None:
        """Put the held entries on disk. After a failure it may be called again."""
        if not self._held:
            return
        with (self._folder / JOURNAL).open("r+b") as file:
            file.seek(self._end)
            file.write(b"".join(self._held))
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
            self._end = file.tell()
        self._held.clear()
        self._write_head()

    def _write_head(self) -> None:
        key = str(self._identity.public)
        head = {"version": FORMAT.version, "key": key, "lines": self._length, "last": self._last}
        write_atomically(self._folder / HEAD, _signed(head, self._identity, _HEAD_LABEL))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
