"""What both ends say of the sites that a study waits for, and how often they say it."""

from collections.abc import Callable, Mapping

from secure_fl.federation.lines import duration
from secure_fl.liveness import Clock
from secure_fl.network.bodies import Cause

CAUSES: dict[Cause, str] = {
    "loading": "is loading its data and model",
    "working": "is at work",
    "away": "is not connected",
    "upload": "cannot send its answer, though its small requests pass",
    "download": "cannot fetch its call, though its small requests pass",
    "fault": "has met a fault, or refuses the study",
    "suspended": "is suspended by the coordinator",
    "holding_back": "is held back by its own rules",
    "aside": "has found that its labels or weights disagree with its peers' (`labels_disagree`)",
}
ORDINARY: frozenset[Cause] = frozenset({"loading", "working"})
_FIRST_SECONDS, _AGAIN_SECONDS = 300.0, 1800.0


def describe_waits(waits: Mapping[str, Cause]) -> str:
    each = "; ".join(f"{site}, which {CAUSES[cause]}" for site, cause in waits.items())
    return f"The study waits for {each}." if waits else ""


class Reminder:
    """Says a wait once it has lasted five minutes, and then every half hour."""

    def __init__(self, tell: Callable[[str], None], clock: Clock) -> None:
        self._tell, self._clock = tell, clock
        self._text, self._since, self._due = "", 0.0, 0.0

    def note(self, text: str, at_once: bool = False) -> None:
        """`text` describes the present wait, and is empty if there is none."""
        now = self._clock()
        if text != self._text:
            self._text, self._since, self._due = text, now, now + _FIRST_SECONDS
            if text and at_once:
                self._tell(text)
        elif text and now >= self._due:
            self._due = now + _AGAIN_SECONDS
            self._tell(f"No change for {duration(now - self._since)}. {text}")
