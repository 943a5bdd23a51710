"""Find a site that hangs. Its heartbeats then stop, so that the study is not held for ever."""

from secure_fl.federation.lines import duration
from secure_fl.federation.progress import Listener, Notice
from secure_fl.gate.enrolment import Enrolment
from secure_fl.liveness import Clock, progress_count


class Stall:
    """Watches one call to a site."""

    def __init__(self, enrolment: Enrolment, listener: Listener, clock: Clock) -> None:
        self._site, self._seconds = enrolment.site, enrolment.config.deadlines.stall
        self._listener, self._clock = listener, clock
        self._count, self._moved, self._stalled = progress_count(), clock(), False

    def check(self) -> bool:
        """Return whether the site has made no progress for too long. Tells the operator once."""
        if (count := progress_count()) != self._count:
            self._count, self._moved = count, self._clock()
        before, self._stalled = self._stalled, self._clock() - self._moved > self._seconds
        if self._stalled and not before:
            self._listener(
                Notice(
                    f"{self._site} has made no progress for {duration(self._seconds)}, and will "
                    "count as absent. Restart `join`; if the site is only slow, raise `deadlines`."
                )
            )
        return self._stalled
