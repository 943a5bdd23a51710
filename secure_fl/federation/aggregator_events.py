"""The events that only the aggregator writes in its journal."""

from pydantic import Field

from secure_fl.config.agreed import SiteName
from secure_fl.federation.events import InRound, Members


class Sums(InRound):
    event = "sums"
    summed: tuple[int, ...]
    skipped: tuple[int, ...]
    missing: Members
    members: dict[int, Members] = Field(default_factory=dict)
    """Whose uploads each sum covers. In version 1 of the protocol, that was the whole cohort."""


class Decisions(InRound):
    event = "decisions"
    accepted: dict[SiteName, dict[int, bool]]


class KeepsBeingRejected(InRound):
    event = "keeps_rejected"
    cohort: int
