"""status.json, which `coordinate` and `join` keep up to date for `secure-fl status`."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from secure_fl.files.records import Versioned, write_record
from secure_fl.network.bodies import Blocked

STATUS = "status.json"
REFRESH_SECONDS = 2.0
_STALE_SECONDS = 30.0


@dataclass(frozen=True)
class Presence:
    """What the coordinator knows of a site right now. Times are in seconds."""

    silent_for: float
    """Counted from the coordinator's start if the site has never been heard."""
    connected: bool
    task: str | None
    awaited_for: float | None
    stuck_for: float = 0.0
    """Since it last showed progress, or had nothing to do. A repeated request is no progress."""
    blocked: Blocked | None = None


class LiveState(Versioned):
    written: float = Field(default_factory=time.time)
    stopped: bool = False
    url: str

    @property
    def is_running(self) -> bool:
        """A process that is killed cannot say that it has stopped."""
        return not self.stopped and time.time() - self.written < _STALE_SECONDS


class CoordinatorLive(LiveState):
    round: int
    """The round under way, or 0 before the first."""
    missing: tuple[str, ...]
    """If the study is paused, the sites that it waits for."""
    reason: str = ""
    """Why it is paused, and what can be done."""
    sites: dict[str, Presence]
    refused: dict[str, int]
    """Requests since this start, by reason."""


class SiteLive(LiveState):
    activity: str
    since: float
    problem: str | None
    """Why the coordinator cannot be reached."""
    waiting: str = ""
    """Whom the study waits for, and why."""


@contextlib.contextmanager
def publishing(folder: Path, snapshot: Callable[[], LiveState]) -> Iterator[None]:
    lock, stopped = threading.Lock(), threading.Event()

    def publish() -> None:
        # A full disk is for the study to report.
        with lock, contextlib.suppress(OSError):
            write_record(
                folder / STATUS, snapshot().model_copy(update={"stopped": stopped.is_set()})
            )

    def repeat() -> None:
        while not stopped.wait(REFRESH_SECONDS):
            publish()

    publish()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        publish()
