"""`serve`: a site's standing service. It asks its coordinators for studies, and runs approved ones.

All that it knows is in the home, so after a reboot it goes on from there. Each study is an ordinary
`join`, whose gate checks the approval for itself.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from secure_fl.config.text import visible
from secure_fl.errors import InputError, SecureFLError
from secure_fl.federation.lines import duration
from secure_fl.files.records import Record, StorageError, read_record
from secure_fl.gate.record import read_run_record
from secure_fl.network.live import STATUS, LiveState, publishing
from secure_fl.operations.studies import Study, ask, list_studies
from secure_fl.site.asking import Asker
from secure_fl.site.coordinators import COORDINATORS, Coordinator, read_coordinators
from secure_fl.site.diagnosis import WrongLogin
from secure_fl.site.enrolment import JOIN_FOLDER
from secure_fl.storage.approvals import APPROVALS
from secure_fl.storage.datasets import DATASETS, dataset_path
from secure_fl.storage.dismissals import DISMISSED
from secure_fl.storage.home import load_identity
from secure_fl.storage.lock import FolderInUse, lock_folder
from secure_fl.storage.policy import POLICY
from secure_fl.storage.policy_file import load_terms

SERVE_FOLDER = "serve"
_LOGIN_SECONDS = 3.0
_Tell = Callable[[str], None]


class ServedStudy(Record):
    state: Literal["running", "waiting", "stopped", "finished"]
    """`waiting`: for its coordinator to propose it. `stopped`: it failed, and is tried again."""
    problem: str | None = None


class ServiceLive(LiveState):
    """serve/status.json."""

    url: str = ""
    studies: dict[str, ServedStudy] = Field(default_factory=dict)
    """Each approved study that has a coordinator, by its hash."""
    problems: dict[str, str] = Field(default_factory=dict)
    """Why a coordinator cannot be asked, by its URL. One whose study has finished is left out."""


def read_service(home: Path) -> ServiceLive | None:
    """Return what `serve` is doing in this home; None unless it is running."""
    path = home / SERVE_FOLDER / STATUS
    live = read_record(path, ServiceLive) if path.exists() else None
    return live if live and live.is_running else None


class Join(Protocol):
    problem: str
    """What it said as it failed."""

    def exit_code(self) -> int | None: ...

    def stop(self) -> None:
        """Have it end, once any round of DP training is stored."""

    def kill(self) -> None: ...


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    look: float = 1.0
    """Between looks at the home."""
    ask: float = 20.0
    """Between requests to a coordinator."""
    retry: float = 30.0
    """Before a failed study is started again. It doubles each time, up to `longest`."""
    longest: float = 600.0


def run_service(
    home: Path,
    start: Callable[[str, _Tell], Join],
    tell: _Tell,
    stop: threading.Event,
    pace: Pace = Pace(),
) -> None:
    """Serve until `stop` is set, or an interrupt. `start` begins the `join` of a study's hash."""
    load_identity(home)
    site = load_terms(home).site
    (folder := home / SERVE_FOLDER).mkdir(mode=0o700, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_folder(folder))
        except FolderInUse:
            raise InputError(f"{home}: `serve` is already running for {site}.") from None
        service = _Service(home, site, start, tell, pace)
        stack.enter_context(publishing(folder, lambda: service.live.model_copy(update=_now())))
        stack.callback(service.close)
        tell(f"{site} serves every approved study in {home}. It opens no port.")
        while True:
            service.look()
            if stop.wait(pace.look):
                return


def _now() -> dict[str, float]:
    return {"written": time.time()}


class _Caller:
    """Asks one coordinator, in a thread of its own, so that a slow one holds up no other."""

    def __init__(self, home: Path, site: str, coordinator: Coordinator, seconds: float) -> None:
        self.ca, self.wake, self.ended = coordinator.ca, threading.Event(), False
        self.reached, self.has_tried = False, threading.Event()
        self.problem: SecureFLError | None = None
        arguments = home, site, coordinator, seconds
        threading.Thread(target=self._call, args=arguments, daemon=True).start()

    def close(self) -> None:
        self.ended = True
        self.wake.set()

    def _call(self, home: Path, site: str, coordinator: Coordinator, seconds: float) -> None:
        asker = None
        while not self.ended:
            self.wake.clear()
            try:
                asker = asker or Asker(coordinator.destination(home), site, load_identity(home))
                ask(home, asker)
                self.reached, self.problem = True, None
            except (SecureFLError, OSError) as error:
                problem = error if isinstance(error, SecureFLError) else SecureFLError(str(error))
                self.reached, self.problem = False, problem
            self.has_tried.set()
            self.wake.wait(seconds)


@dataclass
class _Slot:
    """One study's `join`, and how its last ones ended."""

    terms: object
    """What the operator had set when it was started. A change is a reason to start afresh."""
    join: Join | None = None
    stopping: bool = False
    started: float = field(default_factory=time.monotonic)
    failures: int = 0
    not_before: float = 0.0
    problem: str | None = None


class _Service:
    def __init__(
        self, home: Path, site: str, start: Callable[[str, _Tell], Join], tell: _Tell, pace: Pace
    ) -> None:
        self._home, self._site, self._start, self._tell, self._pace = home, site, start, tell, pace
        self._callers: dict[str, _Caller] = {}
        self._slots: dict[str, _Slot] = {}
        self._studies: list[Study] = []
        self._stamp: object = None
        self._said: dict[str, str] = {}
        self.live = ServiceLive()

    def look(self) -> None:
        ended = {name: slot.join.exit_code() for name, slot in self._slots.items() if slot.join}
        self._read_home()
        for url, caller in self._callers.items():
            _require_login(caller)
            # A coordinator ends with its study, so its absence matters only until then.
            is_due = any(
                s.offered and not s.finished for s in self._studies if s.coordinator == url
            )
            trouble = f"Cannot ask {url}, and will keep trying: {caller.problem}"
            self._say(url, trouble if caller.problem and is_due else "")
        due = {each.hash: each for each in self._studies if self._is_due(each)}
        for name, slot in self._slots.items():
            if slot.join and (code := ended[name]) is not None:
                self._note_end(name, slot, slot.join.problem, code, name in due)
            elif slot.join and not slot.stopping and not self._may_go_on(name, slot, due):
                slot.stopping = True
                slot.join.stop()
        for study in due.values():
            self._start_if_ready(study)
        over = {each.coordinator for each in self._studies if each.offered and each.finished}
        awaited = {url: each for url, each in self._callers.items() if url not in over}
        problems = {url: str(each.problem) for url, each in awaited.items() if each.problem}
        self.live = ServiceLive(studies=dict(self._states()), problems=problems)

    def close(self) -> None:
        """Let every `join` store its round. A second interrupt ends them at once."""
        joins = [slot.join for slot in self._slots.values() if slot.join]
        for caller in self._callers.values():
            caller.close()
        try:
            for join in joins:
                join.stop()
            while any(join.exit_code() is None for join in joins):
                time.sleep(0.1)
        finally:
            for join in joins:
                join.kill()

    def _read_home(self) -> None:
        folders = (APPROVALS, DISMISSED, DATASETS, COORDINATORS, JOIN_FOLDER)
        files = [path for each in folders for path in (self._home / each).glob("[!.]*.json")]
        if (stamp := _stamp_of(self._home / POLICY, *sorted(files))) == self._stamp:
            return
        try:
            studies, coordinators = list_studies(self._home), read_coordinators(self._home)
        except SecureFLError as error:
            # Each gate checks for itself, so the studies that are running may go on.
            self._say("", f"No study is started or stopped until this is mended: {error}")
            return
        self._say("", "")
        decided = {(each.coordinator, each.decision) for each in self._studies if each.offered}
        self._stamp, self._studies = stamp, studies
        for url, caller in list(self._callers.items()):
            if url not in coordinators or coordinators[url].ca != caller.ca:
                self._callers.pop(url).close()
        for url, each in coordinators.items():
            if url not in self._callers:
                self._callers[url] = new = _Caller(self._home, self._site, each, self._pace.ask)
                # One at a time, since each try of a wrong password may lock a proxy's account.
                new.has_tried.wait(_LOGIN_SECONDS)
                _require_login(new)
        for study in (each for each in studies if each.offered):
            self._say(f"proposal {study.coordinator}", _describe(study, self._site))
            is_news = (study.coordinator, study.decision) not in decided
            if is_news and (told := self._callers.get(study.coordinator or "")):
                told.wake.set()

    def _is_due(self, study: Study) -> bool:
        return study.state == "approved" and study.offered and not study.finished

    def _may_go_on(self, name: str, slot: _Slot, due: dict[str, Study]) -> bool:
        if name in due:
            return slot.terms == self._terms(due[name])
        return any(each.hash == name and each.finished for each in self._studies)

    def _terms(self, study: Study) -> object:
        approval = study.approval
        dataset = [dataset_path(self._home, approval.dataset)] if approval else []
        return approval, _stamp_of(self._home / POLICY, *dataset)

    def _start_if_ready(self, study: Study) -> None:
        terms, caller = self._terms(study), self._callers.get(study.coordinator or "")
        slot = self._slots.get(study.hash)
        if slot and (slot.join or (slot.terms == terms and time.monotonic() < slot.not_before)):
            return
        # A run that has begun may have its last round, and so a model to export, without it.
        if not (caller and caller.reached) and not (study.run and not _has_exported(study.run)):
            return
        if self._is_joined_elsewhere(study.hash):
            return
        failures = slot.failures if slot and slot.terms == terms else 0
        join = self._start(study.hash, lambda text: self._tell(f"{study.hash[:12]}: {text}"))
        self._slots[study.hash] = _Slot(terms, join, failures=failures)

    def _is_joined_elsewhere(self, name: str) -> bool:
        """The operator's own `join` may hold the study, or one that is storing its last round."""
        if not (folder := self._home / JOIN_FOLDER / name).exists():
            return False
        with contextlib.suppress(FolderInUse), lock_folder(folder):
            return False
        return True

    def _note_end(self, name: str, slot: _Slot, problem: str, code: int, is_due: bool) -> None:
        pace, now, slot.join = self._pace, time.monotonic(), None
        if slot.stopping or not is_due:
            self._tell(f"{name[:12]}: Its `join` has {'ended' if code == 0 else 'been stopped'}.")
            return
        slot.failures = 1 if now - slot.started > pace.longest else slot.failures + 1
        # Exit code 2 needs the operator, whose changes to the home start the study at once.
        seconds = pace.longest if code == 2 else pace.retry * 2 ** min(slot.failures - 1, 16)
        slot.not_before = now + (seconds := min(seconds, pace.longest))
        if code:
            slot.problem = problem or "its process was killed."
            self._tell(f"{name[:12]}: Stopped: {slot.problem} Next try in {duration(seconds)}.")

    def _states(self) -> Iterator[tuple[str, ServedStudy]]:
        for study in self._studies:
            if study.state == "approved" and study.coordinator:
                slot = self._slots.get(study.hash) or _Slot(None)
                if study.finished or slot.join:
                    yield study.hash, ServedStudy(state="finished" if study.finished else "running")
                else:
                    problem = slot.problem if study.offered else None
                    state: Literal["stopped", "waiting"] = "stopped" if problem else "waiting"
                    yield study.hash, ServedStudy(state=state, problem=problem)

    def _say(self, subject: str, text: str) -> None:
        """Say what has changed since the last thing that was said on this subject."""
        if text and text != self._said.get(subject):
            self._tell(visible(text).replace("\n", " "))
        self._said[subject] = text


def _require_login(caller: _Caller) -> None:
    if isinstance(caller.problem, WrongLogin):
        raise InputError(str(caller.problem))


def _describe(study: Study, site: str) -> str:
    name = study.hash[:12]
    match study.state:
        case "proposed":
            approve = f"secure-fl approve {name} --site {site}"
            return f"{study.coordinator} proposes the study {name}. To read it, run `{approve}`."
        case "enrolling":
            return f"{study.coordinator} waits for other sites to enrol."
        case "unusable":
            return f"{study.coordinator}: {study.problem}"
    return f"The study {name} of {study.coordinator} is {study.state}."


def _has_exported(folder: Path) -> bool:
    with contextlib.suppress(StorageError):
        return read_run_record(folder).results is not None
    return False


def _stamp_of(*paths: Path) -> list[object]:
    """Changes when one of the files does."""
    stamps: list[object] = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps.append((path, status.st_ino, status.st_mtime_ns))
    return stamps
