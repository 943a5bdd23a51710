"""The console's words for states, times and failures."""

import json
import re
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from secure_fl.config.study import StudyConfig
from secure_fl.errors import SecureFLError

_ORDINARY_START = r"^(an?|cannot|its?|no|nothing|run|several|the|there|this)(?= )"


@dataclass(frozen=True)
class State:
    """A short label, with a sentence that says what it means or what to do."""

    label: str
    tone: Literal["good", "busy", "warning", "bad", "quiet"]
    text: str = ""


def title_of(config: StudyConfig | None) -> str:
    return (config and config.about.title) or "Untitled study"


def moment(when: datetime | float | str) -> str:
    """Format a time in this machine's zone."""
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    local = (when if isinstance(when, datetime) else datetime.fromtimestamp(when)).astimezone()
    day = "today" if local.date() == datetime.now().date() else f"{local.day} {local:%b %Y}"
    return f"{day} at {local:%H:%M %Z}"


def roughly(seconds: float) -> str:
    """Format a span of time so coarsely that a page need not change every second."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length):,} {unit}s"
    return "about a minute" if seconds >= 45 else "less than a minute"


def from_now(seconds: float) -> str:
    return moment(time.time() + seconds).replace(" at ", " at about ")


def setting(value: object) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def sentence(text: str) -> str:
    """Make a sentence of a command's message. A first word that may be a name is left alone."""
    text = re.sub(_ORDINARY_START, lambda found: found[0].capitalize(), text.strip())
    return text if not text or text.endswith((".", "?")) else f"{text}."


def explain(error: Exception) -> str:
    if isinstance(error, SecureFLError):
        return sentence(str(error))
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: " * bool(error.filename) + f"{error.strerror}."
    return f"Unexpected error: {type(error).__name__}: {error}. Please report it."
