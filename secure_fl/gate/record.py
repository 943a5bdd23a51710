"""record.json: the one record from which a site decides what to do in a run."""

from pathlib import Path

from pydantic import Field

from secure_fl.config.plan import Plan
from secure_fl.federation.messages import Metrics
from secure_fl.files.records import Record, Versioned, read_record, write_record
from secure_fl.files.versions import Format
from secure_fl.gate.state import State
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.ledger import Mark
from secure_fl.protocol.position import Standing
from secure_fl.protocol.sums import Turn
from secure_fl.storage.place import Endorsed

RECORD = "record.json"


class Extension(Record):
    after: int
    """The last round that the site had begun when its operator allowed more."""
    rounds_before: int


class Draw(Record):
    """The noise of one contribution. It serves these values, and no others."""

    turn: Turn
    values: str
    """Their hash, before the noise."""
    secret: str
    noise: float
    paid: bool


class RunRecord(Versioned):
    """It stays at the site, since it holds a secret. `site.upgrade` makes it for an older run."""

    FORMAT = Format(2)

    version: int = FORMAT.version
    state: State = State()
    salt: int = 0
    """Mixed into batches and augmentation. 0 in a simulation."""
    first_batch: int
    """The batch size with which the run began. It is 0 until a survey has planned it."""
    first_listed: tuple[str, ...] = ()
    """The studies that the site's policy listed then."""
    hashes: tuple[str, ...] = ()
    """Of every version of the study under which the site has opened this run."""
    extension: Extension | None = None
    ledger: Mark | None = None
    """What the ledger held after this run's last charge, so that its loss is noticed."""
    seen: dict[str, int] = Field(default={})
    """The furthest progress that each site has signed, or shown in a sum with this one."""
    owes_noise: int = 0
    """The charged round whose noise the job has not all drawn. Its update must never be sent."""
    draws: dict[ReleaseKind, Draw] = Field(default={})
    """The latest of each kind, so that a sum that is repeated gets the very same noise."""
    struck: bool = False
    """Whether the site has rejected a sum, so that a loss of its strikes is noticed."""
    cleared: str = ""
    """The time of the last `secure-fl clear` that this run has taken in."""
    plan: Plan | None = None
    """What it has worked out from the total of the survey."""
    standing: Standing = "sound"
    stood_aside: int = 0
    """The round after which it last did."""
    endorsed: Endorsed | None = None
    """The global model that the job holds."""
    results: Metrics | None = None
    """The test results, once the model is exported."""
    pooled: dict[str, str] = Field(default={})
    """By round and slot, the hash of all that the site has given to each of the results' sums."""
    model: str = ""
    """The hash of the global model, if the study releases it."""


def read_run_record(folder: Path) -> RunRecord:
    return read_record(folder / RECORD, RunRecord)


class RecordFile:
    """Every change is on disk before `update` returns."""

    def __init__(self, folder: Path, record: RunRecord) -> None:
        self._path, self.record = folder / RECORD, record

    def update(self, **changes: object) -> None:
        if (record := self.record.model_copy(update=changes)) != self.record:
            write_record(self._path, record, mode=0o600)
            self.record = record
