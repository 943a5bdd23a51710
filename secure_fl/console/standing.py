"""Where each of a site's runs stands."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from secure_fl.audit.home import is_unbounded
from secure_fl.audit.log import Log
from secure_fl.config.study import StudyConfig
from secure_fl.console.records import journal, seconds_left
from secure_fl.console.words import State, explain, sentence
from secure_fl.errors import SecureFLError
from secure_fl.federation.events import Failed, Opened, RoundMerged
from secure_fl.federation.meanings import MEANINGS
from secure_fl.federation.pinned import Pinned
from secure_fl.network.live import SiteLive
from secure_fl.operations.serving import read_service
from secure_fl.operations.status import running_joins
from secure_fl.operations.studies import Study
from secure_fl.storage.datasets import ledger_folders
from secure_fl.storage.finding import Finding, read_finding
from secure_fl.storage.home import REHEARSALS, RUNS
from secure_fl.storage.place import SITE
from secure_fl.storage.site_state import read_site_state


@dataclass(frozen=True)
class Run:
    key: str
    """Its part of an address."""
    folder: Path
    config: StudyConfig | None
    """None if the run's settings cannot be read."""
    log: Log
    state: State
    live: bool
    study: Study | None

    @property
    def completed(self) -> int:
        return max((line.round for line in self.log.all(RoundMerged)), default=0)

    @property
    def began(self) -> datetime | None:
        return next((line.time for line in self.log.all(Pinned)), None)

    @property
    def finding(self) -> Finding | None:
        """What the site has found wrong with its own labels or weights and not put right."""
        with contextlib.suppress(SecureFLError):  # The run's own page names the damage.
            return found if (found := read_finding(self.folder)) and found.disagrees else None
        return None

    @property
    def synthetic(self) -> bool:
        config = self.config
        return config is not None and (config.rehearsal or any(s.is_phantom for s in config.sites))

    @property
    def protection(self) -> str:
        """What differential privacy the run has, in a few words."""
        if not (self.config and self.log.sound):
            return "unknown"
        if self.config.rehearsal:
            return "not needed in a rehearsal"
        if is_unbounded(self.log):
            return "none"
        site = self.log.pinned.party
        dp = self.config.dp_charged(site) if site in self.config.site_names else None
        if not dp:
            return "none"
        return f"epsilon at most {dp.epsilon:g}" + ", with shared noise" * (dp.noise == "shared")

    @property
    def finished(self) -> bool:
        return _is_finished(self.folder, self.log)

    @property
    def seconds_left(self) -> float | None:
        if not (self.live and self.config):
            return None
        return seconds_left(self.log.all(RoundMerged), self.config.rounds - self.completed)


def run_folders(home: Path) -> Iterator[tuple[str, Path]]:
    """Yield each run's part of an address and its folder, the newest first."""
    found = [
        path.parent
        for ledger in ledger_folders(home)
        for kind in (RUNS, REHEARSALS)
        for path in (ledger / kind).glob(f"*/{SITE}")
    ]
    for folder in sorted(found, key=lambda each: each.name, reverse=True):
        yield ".".join(part for part in folder.relative_to(home).parts if part != RUNS), folder


def read_run(home: Path, key: str, folder: Path, studies: list[Study]) -> Run:
    log = journal(folder, home.name)
    # A run that was amended or extended has had several approvals. The latest counts.
    own = [each for each in studies if each.run == folder and each.state in ("approved", "revoked")]
    study = max(own, key=lambda each: (each.state == "approved", each.offered), default=None)
    try:
        config = read_site_state(folder).config
    except SecureFLError as error:
        return Run(key, folder, None, log, State("Unreadable", "bad", explain(error)), False, study)
    live = next((live for run, live in running_joins(home) if run == folder.name), None)
    if log.problem:
        text = f"Its signed journal does not verify: {sentence(log.problem)}"
        state = State("Records damaged", "bad", text)
    elif _is_finished(folder, log):
        state = finished_state(config)
    elif live:
        state = _connection(live)
    elif study and study.state == "revoked":
        state = State("Revoked", "quiet", "This hospital takes no further part.")
    else:
        served = service_state(home, study) if study else None
        state = served or State("Stopped", "warning", _last_failure(home, config, log))
    return Run(key, folder, config, log, state, live is not None, study)


def finished_state(config: StudyConfig | None) -> State:
    outcome = "has its model" if config and config.rounds else "has done its part"
    return State("Finished", "good", f"This hospital {outcome}.")


def _is_finished(folder: Path, log: Log) -> bool:
    """A study without rounds only reports, and leaves no model."""
    if not (log.sound and log.finished):
        return False
    return not log.pinned.config.rounds or (folder / "model").is_dir()


def _connection(live: SiteLive) -> State:
    if live.problem:
        text = f"The coordinator cannot be reached: {sentence(live.problem)} This hospital"
        return State("No connection", "warning", f"{text} keeps trying.")
    if live.waiting:
        return State("Running", "busy", live.waiting)
    return State("Running", "busy", f"This hospital is {live.activity}.")


def service_state(home: Path, study: Study) -> State | None:
    """Say what `serve` does about an approved study; None if it does not have it."""
    service = read_service(home)
    if not (service and (served := service.studies.get(study.hash))):
        return None
    if served.state == "stopped":
        problem = sentence(served.problem or "")
        return State("Stopped", "bad", f"{problem} It is tried again by itself.")
    if served.state == "waiting":
        return State("Waiting", "busy", "It goes on by itself once its coordinator is there.")
    return State("Starting", "busy", "It begins once every hospital has approved, and is ready.")


def _last_failure(home: Path, config: StudyConfig, log: Log) -> str:
    failed, opened = log.last(Failed), log.last(Opened)
    meanings = {str(code): meaning.text for code, meaning in MEANINGS.items()}
    if failed and failed.code in meanings and not (opened and opened.seq > failed.seq):
        device = config.resources_at(home.name).wanted_device
        return f"This hospital {meanings[failed.code].format(device=device)}"
    return "Nothing is working on it now. It goes on from its last stored round when restarted."
