"""One party's journal, verified and typed: a signed line may still be nonsense."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from secure_fl.config.base import Positive
from secure_fl.config.study import SiteName, StudyConfig
from secure_fl.files.records import StorageError
from secure_fl.privacy.ledger import Mark
from secure_fl.storage.journal import Entry, journal_key, read_journal
from secure_fl.storage.run_state import RunId

AGGREGATOR = "the aggregator"
"""No site can have this name."""

Members = tuple[SiteName, ...]
Natural = Annotated[int, Field(ge=0, lt=2**53)]
Delta = Annotated[float, Field(gt=0, lt=1)]


class _Lenient(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class Line(_Lenient):
    seq: int
    end: int
    time: AwareDatetime


class Terms(_Lenient):
    """The part of a site's policy that an audit holds it to."""

    share_metrics: bool
    epsilon_cap: Positive | None
    delta_cap: Delta
    configurations: tuple[str, ...]


class Pinned(Line):
    party: SiteName
    run: RunId
    release: str
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    config: StudyConfig
    roster: dict[SiteName, str]
    simulated: bool = False
    policy: Terms | None = None
    """None at the aggregator."""

    @property
    def approved(self) -> bool:
        """Whether the site's own policy lists this configuration's hash."""
        return self.policy is not None and self.digest in self.policy.configurations

    def members(self, cohort: int | None) -> Members:
        """Of a sum: None is the study-wide vote."""
        if cohort is None:
            return self.config.site_names
        return dict(enumerate(self.config.cohort_members)).get(cohort, ())


class Message(Line):
    type: str
    size: Natural
    sha256: str
    sender: SiteName | None = None
    epoch: str = ""
    round: Natural | None = None
    cohort: int | None = None

    @property
    def is_control(self) -> bool:
        return self.type in ("request", "reply")


class Sent(Message):
    pass


class Received(Message):
    pass


class Amended(Line):
    added: Members
    dropped: Members


class Opened(Line):
    completed: Natural
    shared_parameters: Natural = 0
    moments: Natural = 0


class Epoch(Line):
    epoch: str
    sites: Members
    dealer: SiteName


class Failed(Line):
    code: str


class DpPlan(Line):
    epsilon: Positive
    delta: Delta
    clip_norm: Positive


class Spent(Line):
    epsilon: float
    delta: Delta
    mark: Mark


class Shared(Line):
    loss: float | None = None
    validation_score: float | None = None
    test: dict[str, Any] = Field(default_factory=dict)


class InRound(Line):
    round: Natural


class Refused(InRound):
    reason: str


class Rollback(InRound):
    reason: str


class Merged(InRound):
    accepted: dict[int, bool]
    skipped: tuple[int, ...]


class FailedTag(InRound):
    cohort: int | None
    banned: bool


class MaskAdopted(InRound):
    units: Natural
    local_units: Natural


class Sums(InRound):
    summed: tuple[int, ...]
    skipped: tuple[int, ...]
    missing: Members


class Decisions(InRound):
    accepted: dict[SiteName, dict[int, bool]]


class Capped(InRound):
    pass


class Restored(InRound):
    pass


class Finished(InRound):
    pass


_KINDS: Mapping[str, type[Line]] = {
    "pinned": Pinned,
    "sent": Sent,
    "received": Received,
    "amendment": Amended,
    "opened": Opened,
    "epoch": Epoch,
    "failed": Failed,
    "dp_plan": DpPlan,
    "dp": Spent,
    "metrics_shared": Shared,
    "refused": Refused,
    "rollback": Rollback,
    "merged": Merged,
    "failed_tag": FailedTag,
    "mask_adopted": MaskAdopted,
    "sums": Sums,
    "decisions": Decisions,
    "capped": Capped,
    "restored": Restored,
    "finished": Finished,
}

_L = TypeVar("_L", bound=Line)


@dataclass(frozen=True)
class Log:
    """Of a journal with a `problem`, only the terms that it pinned before the fault are kept."""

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

    def pinned_at(self, line: Line) -> Pinned:
        """The terms in force when `line` was written. An amendment renumbers the cohorts."""
        return next(pin for pin in reversed(self.all(Pinned)) if pin.seq <= line.seq)


def read_log(folder: Path, name: str) -> Log:
    """Never raises over the journal's content: that is the finding."""
    lines: dict[type[Line], list[Line]] = defaultdict(list)
    entry = None
    try:
        key = journal_key(folder)
        for entry in read_journal(folder, key):
            line = _typed(entry)
            lines[type(line)].append(line)
    except StorageError as error:
        # The report may be passed on, so it holds no path.
        problem = str(error).replace(f"{folder}{os.sep}", "")
        return Log(name, problem, lines={Pinned: lines[Pinned]})
    length, last = (entry.seq, entry.sha256) if entry else (0, None)
    return Log(name, None, str(key), length, last, dict(lines))


def _typed(entry: Entry) -> Line:
    place = f"journal.jsonl, line {entry.seq},"
    if entry.seq == 1 and entry.event != "pinned":
        raise StorageError(f"{place} does not state the terms of the study.")
    frame = {"seq": entry.seq, "end": entry.end, "time": entry.time}
    try:
        return _KINDS.get(entry.event, Line).model_validate({**entry.fields, **frame})
    except ValidationError:
        raise StorageError(
            f"{place} is signed, but is no {entry.event[:40]!r} entry that this release can read. "
            "Audit with the release that made the run."
        ) from None
