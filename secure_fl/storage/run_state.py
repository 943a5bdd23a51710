"""What the driver, and each site, keep of a run's configuration and progress."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from secure_fl.config.migration import in_full, old_hashes
from secure_fl.config.rehearsal import approved_as
from secure_fl.config.study import StudyConfig
from secure_fl.files.records import Record, StorageError, Versioned, read_record, write_record
from secure_fl.files.versions import Fields, Format

RUN = "run.json"
SITE = "site.json"
SITES = "sites"
GLOBAL_FOLDER = "global"
LEAKAGE_FILE = "leakage.json"
AGGREGATOR_FOLDER = "aggregator"

RunId = Annotated[str, Field(pattern=r"^[0-9]{8}-[0-9]{6}-[0-9a-f]{8}$")]


def _run_in_full(fields: Fields) -> Fields:
    return fields | {"config": in_full(fields["config"])}


def _site_in_full(fields: Fields) -> Fields:
    return _run_in_full(fields) | {"hashes": old_hashes(fields["config"])}


@dataclass(frozen=True)
class RunPlace:
    """Where a site keeps what outlives runs, and what belongs to this one."""

    home: Path
    folder: Path
    run: str


class Endorsed(Record):
    """The sums that a global model is the mean of."""

    round: NonNegativeInt
    cohorts: tuple[NonNegativeInt, ...]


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
    held: dict[str, int] = Field(default_factory=dict)
    """The last round that each site finished, so that a lost checkpoint is noticed."""
    mask_agreed: bool = False
    endorsed: Endorsed | None = None
    """The newest global model, so that a site that returns alone exports no older one."""
    seconds: float = 0.0
    config: StudyConfig


class SiteState(Versioned):
    """site.json: what it takes to find a run's data and ledger again. It stays at the site."""

    FORMAT = Format(3, {2: _site_in_full})

    version: int = FORMAT.version
    site: str
    run: RunId
    home: str
    """The site's long-lived folder, relative to this file."""
    config: StudyConfig
    """With this site's data path, and no other's."""
    hashes: tuple[str, ...] = ()
    """The hashes that approve these settings, as each release that served the run computed them."""


def write_run_state(folder: Path, state: RunState) -> None:
    write_record(folder / RUN, state)


def read_run_state(folder: Path) -> RunState:
    return read_record(folder / RUN, RunState)


def read_site_state(folder: Path) -> SiteState:
    return read_record(folder / SITE, SiteState)


def write_site_state(place: RunPlace, site: str, config: StudyConfig) -> None:
    hashes = tuple(sorted(run_hashes(place.folder, config)))
    home = os.path.relpath(place.home, place.folder)
    state = SiteState(site=site, run=place.run, home=home, config=config, hashes=hashes)
    write_record(place.folder / SITE, state)


def begun_in(folder: Path) -> SiteState | None:
    """Return what a site has stored of the run in `folder`; None if there is nothing readable."""
    try:
        return read_site_state(folder)
    except StorageError:
        return None


def run_hashes(folder: Path, config: StudyConfig) -> set[str]:
    """Return the hashes that approve `config` for the run in `folder`.

    A release that adds a setting changes every hash. A run keeps the approval that it had before,
    for as long as its settings stay the same.
    """
    begun = begun_in(folder)
    earlier = begun.hashes if begun and begun.config.digest() == config.digest() else ()
    return {*approved_as(config), *earlier}
