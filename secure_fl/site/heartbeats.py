"""Heartbeats, by which the coordinator knows that a site is still at work on a long step."""

import contextlib
import threading
from collections.abc import Iterator

from secure_fl.federation.lines import duration
from secure_fl.gate.client import Failure
from secure_fl.liveness import progress_count
from secure_fl.network.bodies import RequestRefused
from secure_fl.site.diagnosis import LinkError, of_failure
from secure_fl.site.link import Link


class Heartbeats:
    """They stop once the site has made no progress for `stall` seconds, and resume with it."""

    def __init__(self, link: Link, stall: float) -> None:
        self._link, self._stall = link, stall
        self.problem: LinkError | None = None
        self.hang = ""
        """What the operator is told while the site makes no progress."""

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        done, began = threading.Event(), self._link.timing.clock()
        threading.Thread(target=self._beat, args=(done, began), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.problem, self.hang = None, ""

    def _beat(self, done: threading.Event, moved: float) -> None:
        timing, seen = self._link.timing, progress_count()
        while not done.wait(timing.heartbeat_seconds):
            if seen != progress_count():
                seen, moved, self.hang = progress_count(), timing.clock(), ""
            if timing.clock() - moved <= self._stall:
                problem = self._send()
                self.problem = None if done.is_set() else problem
            elif not self.hang:
                self.hang = (
                    f"This site has made no progress for {duration(self._stall)}, so it sends no "
                    "heartbeats, and will count as absent. Check its disks, and restart `join`. "
                    "If it is only slow, raise `deadlines.round`."
                )
                self._link.tell(self.hang)

    def _send(self) -> LinkError | None:
        with contextlib.closing(self._link.client.twin()) as client:
            try:
                with contextlib.suppress(RequestRefused):
                    client.heartbeat()
            except Failure as failure:
                return of_failure(failure, client)
        return None
