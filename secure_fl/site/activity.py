"""What a site is doing, for its log and for `status`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from secure_fl.federation import work
from secure_fl.federation.programme import STEP, UPDATE
from secure_fl.storage.finding import CASES, Finding, read_finding


class Activity:
    def __init__(self, site: str, tell: Callable[[str], None]) -> None:
        self._site, self.tell = site, tell
        self.text, self.since = "waiting for the coordinator", time.time()

    @contextlib.contextmanager
    def doing(self, text: str, logged: bool = False) -> Iterator[None]:
        before, self.text, self.since = self.text, text, time.time()
        if logged:
            self.tell(f"{self._site} is {text}.")
        try:
            yield
        finally:
            self.text, self.since = before, time.time()


class ReportedJob:
    """A job whose work shows in `activity`. The coordinator's steps name no round, but these do."""

    def __init__(self, job: work.Job, activity: Activity) -> None:
        self._job, self._activity, self.close = job, activity, job.close
        self._folder: Path | None = None
        self._finding: Finding | None = None

    def call(self, request: work.Work, answer: work.Ask) -> work.Work:
        is_step = isinstance(request, work.Make) and request.kind == STEP.name
        text, logged = _describe(request), not (is_step or isinstance(request, work.Take))
        with self._activity.doing(text, logged) if text else contextlib.nullcontext():
            reply = self._job.call(request, answer)
        self._folder = Path(request.folder) if isinstance(request, work.Load) else self._folder
        if self._folder and isinstance(reply, work.Loaded | work.Taken | work.Exported):
            self._tell_of_labels(self._folder, isinstance(reply, work.Exported))
        return reply

    def _tell_of_labels(self, folder: Path, exported: bool) -> None:
        finding, before = read_finding(folder), self._finding
        self._finding = finding
        if finding and finding != before:
            self._activity.tell(
                finding.warning + f" That folder is {folder}." * bool(finding.cases)
            )
        if exported and (folder / CASES).exists():
            self._activity.tell(f"Some cases look mislabelled, or are hard: see {folder / CASES}.")


def _describe(request: work.Work) -> str | None:
    match request:
        case work.Make(kind=UPDATE.name):
            return f"training round {request.round}"
        case work.Make(kind=STEP.name):
            return f"training round {request.round + 1}"
        case work.Make():
            return f"preparing its {request.kind}"
        case work.Take(kind=UPDATE.name):
            return f"merging round {request.round}"
        case work.Export(endorsed=None):
            return "testing and exporting its model"
        case work.Export():
            return "testing and exporting the global model"
    return None
