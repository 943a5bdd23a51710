"""A site's studies take turns on its device.

A study holds the device only while its job computes, and never while it waits for a coordinator
or a peer. So two consortia cannot block each other, in whatever order their sites serve them.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from secure_fl.federation import work
from secure_fl.files.locks import take_lock
from secure_fl.liveness import note_progress
from secure_fl.site.activity import Activity

QUEUED = "waiting for another study to free the device"
_LOOK_SECONDS = 1.0


class QueuedJob:
    """`folder` holds the locks, and is the same for all of a site's studies."""

    def __init__(self, job: work.Job, folder: Path, activity: Activity) -> None:
        self._job, self._folder, self._activity, self.close = job, folder, activity, job.close

    def call(self, request: work.Work, answer: work.Ask) -> work.Work:
        with contextlib.nullcontext() if isinstance(request, work.Check) else self._turn():
            return self._job.call(request, answer)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # Whoever is next in line holds the first lock, so the holder cannot take two turns running.
        with contextlib.ExitStack() as stack:
            with self._activity.doing(QUEUED), contextlib.ExitStack() as line:
                line.callback(self._wait_for("next.lock").release)
                stack.callback(self._wait_for("device.lock").release)
            yield

    def _wait_for(self, name: str) -> FileLock:
        while True:
            with contextlib.suppress(Timeout):
                return take_lock(self._folder / name, _LOOK_SECONDS)
            # This is no hang: the job that holds the device is ended if it makes no progress.
            note_progress()
