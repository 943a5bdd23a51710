"""What the driver reports while a study runs. Nothing here is private to a site."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Activity = Literal["loading", "ready", "uploaded", "merged", "absent", "capped", "finished"]


@dataclass(frozen=True)
class Started:
    """The output folder is ready, and the sites are about to load their data."""

    cohorts: tuple[tuple[str, ...], ...]
    rounds: int
    completed: int
    """Rounds stored so far; above zero only on a resume."""


@dataclass(frozen=True)
class SiteProgress:
    """A site has reached a step. `capped`: its privacy budget allows no further round."""

    site: str
    activity: Activity


@dataclass(frozen=True)
class RoundStarted:
    """Comes again for the same round if that has to be repeated."""

    round: int


@dataclass(frozen=True)
class SiteRound:
    """One site's part in a round. Metrics are None unless its policy shares them."""

    accepted: tuple[int, ...]
    rejected: tuple[int, ...]
    bytes_sent: int
    """Over the whole run so far."""
    loss: float | None = None
    validation_score: float | None = None
    epsilon: float | None = None


@dataclass(frozen=True)
class RoundFinished:
    """A round is stored: a resume would go on from here."""

    round: int
    seconds: float
    skipped: tuple[int, ...]
    """Cohorts that gave no sum."""
    sites: Mapping[str, SiteRound]
    """The sites that finished the round."""


@dataclass(frozen=True)
class Notice:
    """Something the operator should read, in whole sentences."""

    text: str


@dataclass(frozen=True)
class Paused:
    """No sum is possible, and the study waits. Comes again if the sites in question change."""

    missing: tuple[str, ...]
    reason: str = ""
    """Why each of them is, in whole sentences, and what can be done."""
    causes: Mapping[str, Literal["fault", "suspended", "holding_back", "aside"]] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class Resumed:
    """A pause is over."""


Event = Started | SiteProgress | RoundStarted | RoundFinished | Notice | Paused | Resumed
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a run that nobody watches."""
