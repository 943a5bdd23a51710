"""site.json: the settings of a run at a site, and where its files are."""

import os
from collections.abc import Iterable
from pathlib import Path

from secure_fl.config.migration import in_full, old_hashes
from secure_fl.config.rehearsal import approved_as
from secure_fl.config.study import StudyConfig
from secure_fl.files.records import StorageError, Versioned, read_record, write_record
from secure_fl.files.versions import Fields, Format
from secure_fl.planning.complete import unplanned
from secure_fl.storage.place import SITE, RunId, RunPlace

GLOBAL_FOLDER = "global"
LEAKAGE_FILE = "leakage.json"


def _site_in_full(fields: Fields) -> Fields:
    return fields | {"config": in_full(fields["config"]), "hashes": old_hashes(fields["config"])}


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


def read_site_state(folder: Path) -> SiteState:
    return read_record(folder / SITE, SiteState)


def write_site_state(
    place: RunPlace, site: str, config: StudyConfig, earlier: Iterable[str] = ()
) -> None:
    hashes = tuple(sorted({*run_hashes(place.folder, config), *earlier}))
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
    for as long as its settings stay the same. A run's plan needs no approval of its own.
    """
    begun = begun_in(folder)
    earlier = begun.hashes if begun and begun.config.digest() == config.digest() else ()
    has_plan = begun and begun.config.planning.plan == config.planning.plan
    return {*approved_as(config), *earlier, *(approved_as(unplanned(config)) if has_plan else ())}
