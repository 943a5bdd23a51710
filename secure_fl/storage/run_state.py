"""run.json: what the driver keeps of a run's settings and progress."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from secure_fl.config.migration import in_full
from secure_fl.config.study import StudyConfig
from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.files.versions import Fields, Format
from secure_fl.storage.place import RunId

RUN = "run.json"
SITES = "sites"
AGGREGATOR_FOLDER = "aggregator"


def _run_in_full(fields: Fields) -> Fields:
    fields.pop("endorsed", None)
    return fields | {"config": in_full(fields["config"])}


class RunState(Versioned):
    """run.json. A round counts as stored once this file says so."""

    FORMAT = Format(3, {2: _run_in_full})

    version: int = FORMAT.version
    run: RunId
    """When it began, in UTC, and a random suffix. Names the run's folder at a real site."""
    simulated: bool
    status: Literal["starting", "running", "finished"] = "starting"
    """While `starting`, nothing has been trained, and the folder may be used afresh."""
    completed: int = 0
    """The last stored round."""
    slot: int = 0
    """The last stored turn of that round."""
    held: dict[str, int] = Field(default_factory=dict)
    """The last round that each site finished, so that a restored home is noticed."""
    capped: tuple[str, ...] = ()
    """The sites whose privacy budget is spent. Once a site has finished, it no longer says so."""
    missed: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The rounds that went on without each site."""
    dropped: tuple[str, ...] = ()
    mask_agreed: bool = False
    endings: dict[str, str] = Field(default_factory=dict)
    """What each finished site has signed, from which a site that returns learns of the end."""
    vouchers: dict[str, str] = Field(default_factory=dict)
    """Each site's signature of the survey's plan, for a site that lacks the total."""
    seconds: float = 0.0
    config: StudyConfig

    @property
    def stored(self) -> tuple[int, int]:
        return self.completed, self.slot


def write_run_state(folder: Path, state: RunState) -> None:
    write_record(folder / RUN, state)


def read_run_state(folder: Path) -> RunState:
    return read_record(folder / RUN, RunState)
