"""One party's journal, verified and typed: a signed line may still be nonsense."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from secure_fl.federation import aggregator_events  # noqa: F401  It defines kinds of line.
from secure_fl.federation.events import Finished, Line, Transfer
from secure_fl.federation.pinned import Pinned
from secure_fl.federation.programme import KINDS, VOTE
from secure_fl.federation.recorder import typed
from secure_fl.files.records import StorageError
from secure_fl.storage.chain import JournalEntry
from secure_fl.storage.journal import journal_key, read_journal

AGGREGATOR = "the aggregator"
"""No site can have this name."""

FIRST_RELEASE = "0.1.0"
"""Its sites did not yet check what the coordinator told them."""

ONE_SUM_WIRE = 4
"""The version of the protocol since which a vote is a sum like any other, and keys use ML-KEM."""

_VOTE_MESSAGES = {"vote": "upload", "vote_sum": "sum"}

_L = TypeVar("_L", bound=Line)


@dataclass(frozen=True)
class Log:
    """A journal by type of line. With a `problem`, only the terms pinned before it are kept."""

    name: str
    problem: str | None = None
    key: str | None = None
    length: int = 0
    last_hash: str | None = None
    lines: Mapping[type[Line], Sequence[Line]] = field(default_factory=dict)

    @property
    def sound(self) -> bool:
        return self.problem is None and self.length > 0

    def all(self, kind: type[_L]) -> Sequence[_L]:
        return cast("Sequence[_L]", self.lines.get(kind, ()))

    def last(self, kind: type[_L]) -> _L | None:
        return next(reversed(self.all(kind)), None)

    @property
    def pinned(self) -> Pinned:
        return self.all(Pinned)[-1]

    @property
    def finished(self) -> Finished | None:
        """The end of the run, unless it has been given more rounds since."""
        last = self.last(Finished)
        current = last and self.pinned_at(last).config.rounds == self.pinned.config.rounds
        return last if current else None

    def pinned_at(self, line: Line) -> Pinned:
        """The terms in force when `line` was written. An amendment renumbers the cohorts."""
        return next(pin for pin in reversed(self.all(Pinned)) if pin.seq <= line.seq)

    def is_old(self, line: Line) -> bool:
        """Whether the first release wrote `line`."""
        return self.pinned_at(line).release == FIRST_RELEASE


def read_log(folder: Path, name: str) -> Log:
    """Read and verify a journal. Damage raises nothing: it is returned as the `problem`."""
    lines: dict[type[Line], list[Line]] = defaultdict(list)
    entry = None
    try:
        key = journal_key(folder)
        for entry in read_journal(folder, key):
            line = _typed(entry)
            if isinstance(line, Transfer):
                line = _as_today(line, cast("Pinned", lines[Pinned][-1]))
            lines[type(line)].append(line)
    except StorageError as error:
        # The report may be passed on, so it holds no path.
        problem = str(error).replace(f"{folder}{os.sep}", "")
        return Log(name, problem, lines={Pinned: lines[Pinned]})
    length, last = (entry.seq, entry.sha256) if entry else (0, None)
    return Log(name, None, str(key), length, last, dict(lines))


def _as_today(message: Transfer, pinned: Pinned) -> Transfer:
    """Name an earlier protocol's vote, or sum of votes, as today's protocol does."""
    if pinned.wire >= ONE_SUM_WIRE or message.type not in _VOTE_MESSAGES:
        return message
    today = {"type": _VOTE_MESSAGES[message.type], "slot": KINDS.index(VOTE)}
    return message.model_copy(update=today)


def _typed(entry: JournalEntry) -> Line:
    if entry.seq == 1 and entry.event != Pinned.event:
        raise StorageError("journal.jsonl, line 1, does not state the terms of the study.")
    return typed(entry)
