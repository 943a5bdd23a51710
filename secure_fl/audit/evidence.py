"""What a folder holds to audit: a simulation, a site's records, or the aggregator's."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from secure_fl.audit.extract import Extract, read_extract
from secure_fl.audit.log import AGGREGATOR, Log, read_log
from secure_fl.audit.trust import Mode
from secure_fl.config.dp import DpConfig
from secure_fl.errors import InputError
from secure_fl.federation.events import JobRefused
from secure_fl.federation.pinned import Pinned
from secure_fl.federation.refusals import read_refusals
from secure_fl.files.ledger_folders import home_around, ledger_folders
from secure_fl.files.records import StorageError
from secure_fl.privacy.ledger import LedgerError, LedgerRecord, read_ledger
from secure_fl.storage.chain import HEAD, JOURNAL
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS, RUNS
from secure_fl.storage.place import SITE
from secure_fl.storage.run_state import AGGREGATOR_FOLDER, RUN, SITES, RunState, read_run_state
from secure_fl.storage.site_state import SiteState, read_site_state

EXTRACTS = "extracts"

Scope = Literal["simulation", "site", "aggregator"]


@dataclass(frozen=True)
class SiteEvidence:
    log: Log
    ledger: LedgerRecord | None = None
    ledger_problem: str | None = None
    synthetic: bool = False
    folder: Path | None = None
    """The site's own run folder; None for an extract."""
    home: Path | None = None
    state: SiteState | None = None
    extract: Extract | None = None
    other_runs: Mapping[str, Log] = field(default_factory=dict)
    """The site's journals of its other runs, which also record what its ledger held."""


@dataclass(frozen=True)
class Home:
    """A real site's lasting folder."""

    name: str
    runs: Mapping[str, Log]
    """The journal of each run, by the name of its folder, in the order in which they began."""
    ledger: LedgerRecord | None
    refusals: Sequence[JobRefused] = ()
    refusals_problem: str | None = None
    separate: tuple[str, ...] = ()
    """The datasets that have a ledger of their own, here or around this folder."""


@dataclass(frozen=True)
class Evidence:
    folder: Path
    scope: Scope
    sites: Mapping[str, SiteEvidence]
    aggregator: Log | None = None
    settled: int = 0
    """The size of the aggregator's journal before any site's was read. A run may be under way."""
    state: RunState | None = None
    """The driver's run.json, which nobody signed."""
    unreadable: tuple[str, ...] = ()
    """What is wrong with each extract that could not be read."""
    home: Home | None = None
    """The home of a real site that is audited from its own folder."""
    whole_home: bool = False
    """Whether the home was named. The run is then its latest, and `earlier` has the others."""
    earlier: tuple["Evidence", ...] = ()

    @property
    def logs(self) -> list[Log]:
        first = [self.aggregator] if self.aggregator else []
        return [*first, *(site.log for site in self.sites.values())]

    @property
    def sound_logs(self) -> list[Log]:
        """The journals that verify."""
        return [log for log in self.logs if log.sound]

    @property
    def hub(self) -> Log | None:
        """The aggregator's journal, if it can be relied on."""
        return self.aggregator if self.aggregator and self.aggregator.sound else None

    @property
    def site_logs(self) -> list[Log]:
        """The sites' journals that verify."""
        return [site.log for site in self.sites.values() if site.log.sound]

    @property
    def lead(self) -> Log | None:
        """The journal from which the study's terms are taken."""
        pinning = [log for log in self.logs if log.all(Pinned)]
        return min(pinning, key=lambda log: not log.sound, default=None)

    @property
    def roster(self) -> tuple[str, ...]:
        """Every site that ever took part."""
        pins = self.lead.all(Pinned) if self.lead else ()
        return tuple(dict.fromkeys(name for pin in pins for name in pin.config.site_names))

    @property
    def subjects(self) -> tuple[str, ...]:
        """The sites that the audit is about."""
        everyone = () if self.scope == "site" else self.roster
        return tuple(dict.fromkeys([*everyone, *self.sites]))

    def promise(self, name: str) -> DpConfig | None:
        """The DP that the configuration promises for a site."""
        pins = self.lead.all(Pinned) if self.lead else ()
        promises = [pin.config.dp_at(name) for pin in pins if name in pin.config.site_names]
        return next(filter(None, reversed(promises)), None)

    @property
    def dropped(self) -> tuple[str, ...]:
        """The sites that an amendment took out."""
        staying = self.lead.pinned.config.site_names if self.lead else ()
        return tuple(name for name in self.roster if name not in staying)

    @property
    def simulated(self) -> bool:
        pins = (pin for log in self.logs for pin in log.all(Pinned))
        return any(pin.simulated for pin in pins) or bool(self.state and self.state.simulated)

    @property
    def mode(self) -> Mode:
        """`run` if any party ever took part through a shared cluster."""
        if self.simulated:
            return "simulate"
        pins = [pin for log in self.logs for pin in log.all(Pinned)]
        return "join" if pins and all(pin.deployment for pin in pins) else "run"

    @property
    def rehearsal(self) -> bool:
        return bool(self.lead and self.lead.pinned.config.rehearsal)

    @property
    def synthetic(self) -> tuple[str, ...]:
        """The sites whose images are known to be generated."""
        if self.rehearsal:
            return self.subjects
        names = {name for name, site in self.sites.items() if site.synthetic}
        if self.state and self.state.simulated:
            names |= {site.name for site in self.state.config.sites if site.is_phantom}
        return tuple(name for name in self.subjects if name in names)


def gather(folder: Path, extracts: Sequence[Path] = ()) -> Evidence:
    """Read a folder's records. Damage is evidence: only a folder with no run is an error."""
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder. Name a run's output folder.")
    if any((folder / name).exists() for name in (RUN, AGGREGATOR_FOLDER, SITES)):
        evidence = _study(folder, folder / AGGREGATOR_FOLDER, extracts)
    elif not _holds_records(folder):
        _refuse_extracts(folder, extracts)
        return _whole_home(folder)
    elif _is_aggregators(folder):
        evidence = _study(folder, folder, extracts)
    else:
        _refuse_extracts(folder, extracts)
        evidence = _one_site(folder)
    unbegun = evidence.state and evidence.state.status == "starting" and not evidence.hub
    if unbegun or not any(log.length or log.problem for log in evidence.logs):
        raise InputError(f"{folder}: the run has not begun, so there is nothing to audit yet.")
    return evidence


def _holds_records(folder: Path) -> bool:
    return any((folder / name).exists() for name in (JOURNAL, HEAD, SITE))


def _refuse_extracts(folder: Path, extracts: Sequence[Path]) -> None:
    if extracts:
        raise InputError(
            f"{folder}: is one site's folder, and extracts are checked against the aggregator's "
            "journal. Name the run's output folder."
        )


def _one_site(folder: Path, home: Home | None = None) -> Evidence:
    # The other journals first: the ledger, read last, must hold every charge that they mention.
    if not home and (path := _usual_home(folder.resolve())) != folder.resolve():
        home = _home(path)
    site = _vetted(_site(folder, None), None)
    others = {n: log for n, log in home.runs.items() if n != folder.resolve().name} if home else {}
    site = dataclasses.replace(site, other_runs=others)
    return Evidence(folder, "site", {site.log.name: site}, home=home)


def _home(path: Path) -> Home:
    folders = filter(_holds_records, (path / RUNS).glob("*"))
    logs = {folder.name: read_log(folder, path.name) for folder in folders}
    runs = sorted(logs, key=lambda name: (_began(logs[name]), name))
    # A home that was copied to be audited may have another name than its site.
    site = next((logs[run].pinned.party for run in reversed(runs) if logs[run].sound), path.name)
    named = {run: dataclasses.replace(logs[run], name=site) for run in runs}
    separate = tuple(each.name for each in ledger_folders(home_around(path))[1:])
    home = Home(site, named, _ledger(path)[0], separate=separate)
    try:
        return dataclasses.replace(home, refusals=read_refusals(path))
    except StorageError as error:
        return dataclasses.replace(home, refusals_problem=str(error).replace(f"{path}{os.sep}", ""))


def _began(log: Log) -> float:
    """When a run began, by the site's clock. Its folder's name is the coordinator's choice."""
    return next((pin.time.timestamp() for pin in log.all(Pinned)), 0)


def _whole_home(folder: Path) -> Evidence:
    home = _home(folder.resolve())
    begun = [name for name, log in home.runs.items() if log.length or log.problem]
    if not begun and (home.refusals or home.refusals_problem):
        return Evidence(folder, "site", {}, home=home, whole_home=True)
    if not begun:
        own = f", such as separate/{home.separate[0]}" if home.separate else ""
        raise InputError(
            f"{folder}: holds no run. Name the --out folder of a study, or a site's own "
            f"folder{own}."
        )
    *earlier, latest = (_one_site(folder / RUNS / name, home) for name in begun)
    return dataclasses.replace(latest, whole_home=True, earlier=tuple(earlier))


def _is_aggregators(folder: Path) -> bool:
    if (folder / SITE).exists():
        return False
    pinned = read_log(folder, AGGREGATOR).last(Pinned)
    return pinned.policy is None if pinned else folder.resolve().name == AGGREGATOR_FOLDER


def _study(folder: Path, hub: Path, extracts: Sequence[Path]) -> Evidence:
    state = None
    with contextlib.suppress(StorageError):
        state = read_run_state(hub.resolve().parent if hub == folder else folder)
    settled = (hub / JOURNAL).stat().st_size if (hub / JOURNAL).exists() else 0
    homes = sorted(path for path in (folder / SITES).glob("[!.]*") if path.is_dir())
    sites = {home.name: _site(home, home.name) for home in homes}
    unreadable = []
    for path in _extract_files(folder, extracts):
        try:
            site = _extracted(read_extract(path))
        except StorageError as error:
            unreadable.append(str(error).replace(str(path), path.name))
            continue
        if sites.setdefault(site.log.name, site) is not site:
            raise InputError(f"{path}: there are two records of {site.log.name}. Give only one.")
    scope: Scope = "simulation" if homes else "aggregator"
    aggregator = read_log(hub, AGGREGATOR)
    sites = {name: _vetted(site, aggregator) for name, site in sites.items()}
    evidence = Evidence(folder, scope, sites, aggregator, settled, state, tuple(unreadable))
    if homes:
        lost = "its folder is missing from the simulation. Restore it from a backup."
        sites |= {n: SiteEvidence(Log(n, lost)) for n in evidence.roster if n not in sites}
    ordered = {name: sites[name] for name in evidence.subjects if name in sites}
    return dataclasses.replace(evidence, sites=ordered)


def _vetted(site: SiteEvidence, hub: Log | None) -> SiteEvidence:
    """Mark a journal as unusable if it verifies but belongs to another site or run."""
    if site.log.sound and (problem := _foreign(site.log, hub if hub and hub.sound else None)):
        return dataclasses.replace(site, log=Log(site.log.name, problem), synthetic=False)
    return site


def _foreign(log: Log, hub: Log | None) -> str | None:
    own = log.all(Pinned)
    if any(pin.party != log.name or pin.policy is None for pin in own):
        return "it is another party's."
    if hub and {pin.run for pin in own} != {hub.pinned.run}:
        return f"it is of run {log.pinned.run}, not {hub.pinned.run}."
    for pins in (own, hub.all(Pinned) if hub else own):
        if {pin.roster[log.name] for pin in pins if log.name in pin.roster} != {log.key}:
            return "it is not signed with a key that the roster gives for that site."
    return None


def _extract_files(folder: Path, given: Sequence[Path]) -> Iterator[Path]:
    if missing := [path for path in given if not path.exists()]:
        raise InputError(f"{missing[0]}: there is no such extract. Check the path.")
    files = sorted((folder / EXTRACTS).glob("[!.]*"))
    for path in given:
        files += sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return iter({path.resolve(): path for path in files if path.is_file()}.values())


def _extracted(extract: Extract) -> SiteEvidence:
    log = extract.log()
    if log.key not in (None, extract.key):
        log = Log(log.name, "its extract and its journal are signed with different keys.")
    return SiteEvidence(log, extract.ledger, synthetic=extract.synthetic, extract=extract)


def _site(folder: Path, name: str | None) -> SiteEvidence:
    state = None
    with contextlib.suppress(StorageError):
        state = read_site_state(folder)
    log = read_log(folder, name or (state.site if state else "this site"))
    if not name and (pinned := log.last(Pinned)):
        log = dataclasses.replace(log, name=pinned.party)
    home = (folder / state.home).resolve() if state else _usual_home(folder.resolve())
    # After the journal, so that it holds every charge that the journal mentions.
    ledger, problem = _ledger(home)
    synthetic = bool(state and any(site.is_phantom for site in state.config.sites))
    return SiteEvidence(log, ledger, problem, synthetic, folder, home, state)


def _ledger(home: Path) -> tuple[LedgerRecord | None, str | None]:
    """Return the ledger if there is one, or else why it cannot be read."""
    try:
        return read_ledger(home / LEDGER_FOLDER, home / LEDGER_WITNESS), None
    except LedgerError as error:
        return None, str(error).replace(f"{home}{os.sep}", "")


def _usual_home(folder: Path) -> Path:
    return folder.parents[1] if folder.parent.name == RUNS else folder
