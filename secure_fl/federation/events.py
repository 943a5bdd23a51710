"""The events that a party writes in its journal. The audit reads them through the same types.

To add one, subclass `Line` and give it an `event`. A field that is added to an existing event
needs a default, because older journals lack it.
"""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from secure_fl.caveats import Caveat
from secure_fl.config.agreed import SiteName
from secure_fl.config.base import Positive
from secure_fl.privacy.ledger import Mark
from secure_fl.protocol.position import Standing
from secure_fl.storage.place import RunId

Members = tuple[SiteName, ...]
Natural = Annotated[int, Field(ge=0, lt=2**53)]
Delta = Annotated[float, Field(gt=0, lt=1)]

KINDS: dict[str, type["Line"]] = {}
"""Each type of line, by the name under which it is stored."""


class Line(BaseModel):
    """One line of a journal. `seq`, `end` and `time` are filled in when it is read."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, cache_strings=False)

    event: ClassVar[str]
    seq: int = Field(default=0, exclude=True)
    end: int = Field(default=0, exclude=True)
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC), exclude=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "event" in vars(cls):
            KINDS[cls.event] = cls

    def stored(self) -> dict[str, Any]:
        """The fields to write: those that were given."""
        return self.model_dump(mode="json", include=self.model_fields_set)


class InRound(Line):
    round: Natural


# Written by every party.


class Opened(Line):
    """The party started, or started again, and had stored `completed` rounds."""

    event = "opened"
    completed: Natural
    shared_parameters: Natural = 0
    moments: Natural = 0


class Transfer(Line):
    """A protocol message, a request or a reply that crossed the party's border."""

    type: str
    size: Natural
    sha256: str
    sender: SiteName | None = None
    epoch: str = ""
    round: Natural | None = None
    slot: Natural = 0
    cohort: int | None = None

    @property
    def is_control(self) -> bool:
        return self.type in ("request", "reply")


class Sent(Transfer):
    event = "sent"
    to: tuple[str, ...] = ()
    code: str = ""
    """Of a reply."""


class Received(Transfer):
    event = "received"
    step: str = ""
    """Of a request."""


class EpochBegan(Line):
    event = "epoch"
    epoch: str
    sites: Members
    dealer: SiteName


class Refused(InRound):
    """A protocol message was wrong, and was ignored."""

    event = "refused"
    site: str | None = None
    reason: str


class Failed(Line):
    event = "failed"
    code: str


class Finished(InRound):
    event = "finished"


# Written by a site.


class Shared(Line):
    """Metrics that the site put in a reply."""

    event = "metrics_shared"
    loss: float | None = None
    validation_score: float | None = None
    epsilon: float | None = None
    rollback: str | None = None
    test: dict[str, Any] = Field(default_factory=dict)


class JobRefused(Line):
    """A site would not open a job. These have a journal of their own, in the site's home."""

    event = "job_refused"
    party: SiteName
    run: RunId
    digest: str | None
    """Of the job's configuration; None if that was not valid."""
    code: str


class UpdateStored(InRound):
    """The round's one update is on disk. Written before any of it leaves."""

    event = "update_stored"
    members: Members
    """The only sites with which it may be summed. Empty while it has been sent for none."""


class MembersChanged(InRound):
    """Under `absence: continue`, the site uploads for other members than it last did."""

    event = "members_changed"
    cohort: int
    members: Members


class HeldBack(InRound):
    """One of the site's own rules kept it from uploading in this round."""

    event = "held_back"
    reason: str
    """A `Readiness`."""


class SumsDiffered(InRound):
    """Two members opened different sums of their cohort in this round. The cohort is stopped."""

    event = "sums_differed"


class Extended(InRound):
    """The site's operator allowed further rounds after this one, in a run that had finished."""

    event = "extended"
    rounds_before: Natural
    rounds: Natural


class GlobalModelExported(InRound):
    """The site exported the mean of these cohorts' sums of this round."""

    event = "global_model"
    cohorts: tuple[int, ...]


class Rejoined(InRound):
    """The site's home was a copy from round `recorded`. It gave up the rounds to this one."""

    event = "rejoined"
    recorded: Natural


class Cleared(Line):
    """The site's operator cleared its strikes, and its count of rounds without a sum."""

    event = "cleared"


class EndedByOperator(InRound):
    event = "ended_by_operator"


class Rollback(InRound):
    event = "rollback"
    reason: str


class KeepsRejecting(InRound):
    """This site has rejected every sum for several rounds running, and so is training alone."""

    event = "keeps_rejecting"


class LabelsChecked(InRound):
    """A site stood aside after this round, or has since gone on. The aggregator records it too."""

    event = "labels"
    standing: Standing
    site: SiteName | None = None
    """Only in the aggregator's journal."""


class RoundMerged(InRound):
    event = "merged"
    accepted: dict[int, bool]
    skipped: tuple[int, ...]


class TagFailed(InRound):
    event = "failed_tag"
    cohort: int | None
    """None for the sum of the votes."""
    banned: bool


class LocalUnitsAdopted(InRound):
    event = "mask_adopted"
    units: Natural
    local_units: Natural
    shared_parameters: Natural = 0
    moments: Natural = 0


class Restored(InRound):
    """The site loaded its checkpoint of this round."""

    event = "restored"


class Capped(InRound):
    """The site's privacy budget allows no round after this one."""

    event = "capped"


class DpPlan(Line):
    """The site's plan of releases. Fields of the plan that are not named here are kept too."""

    model_config = ConfigDict(extra="allow")

    event = "dp_plan"
    epsilon: Positive
    delta: Delta
    rounds: Natural
    sample_rate: float
    steps: Natural
    images_per_patient: Natural
    clip_norm: Positive


class RoundLost(InRound):
    """The round was charged, and its training never ended. It is not trained again."""

    event = "round_lost"


class Spent(Line):
    """The ledger's epsilon and hash, when the site opens and after each round that it trains."""

    event = "dp"
    round: Natural | None = None
    epsilon: float
    delta: Delta
    mark: Mark


class DataWarning(Line):
    """The site trains or tests in spite of a warning. `caveat_sentences` explains each code."""

    event = "data_warning"
    code: Caveat
    count: Natural | None = None
    """How many images were removed, added or changed. Left out under DP."""
