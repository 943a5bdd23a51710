"""What the driver asks of the aggregator, and what that answers."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, TypeAdapter

from secure_fl.federation.messages import Ending, Reply
from secure_fl.files.records import Versioned
from secure_fl.protocol.sums import Turn
from secure_fl.storage.place import RunId


class OpenAggregator(Versioned):
    step: Literal["open_aggregator"] = "open_aggregator"
    run: RunId
    config: dict[str, Any]
    completed: NonNegativeInt
    roster: dict[str, str]


class Delivery(Versioned):
    """A step in which the aggregator returns messages for sites."""

    to: tuple[str, ...]
    """The sites that will be given them, for the aggregator's journal."""


class OpenEpoch(Delivery):
    """Read the hellos, and pass them on."""

    step: Literal["epoch"] = "epoch"


class Relay(Delivery):
    step: Literal["relay"] = "relay"


class StartTurn(Versioned):
    step: Literal["start_turn"] = "start_turn"
    turn: Turn


class Add(Versioned):
    """Add the parts of uploads to their sums."""

    step: Literal["add"] = "add"


class CloseTurn(Versioned):
    """Take no more uploads, and say which cohorts have a sum."""

    step: Literal["close_turn"] = "close_turn"


class GiveSum(Delivery):
    step: Literal["sum"] = "sum"
    cohort: int | None


class RecordDecisions(Versioned):
    step: Literal["decisions"] = "decisions"


class TakeRelease(Versioned):
    """Read the figures, or the global model, that the sites have signed."""

    step: Literal["release"] = "release"
    model: bool = False


class RecordFindings(Versioned):
    step: Literal["findings"] = "findings"
    findings: tuple[Ending, ...]


class EndRun(Versioned):
    step: Literal["end"] = "end"
    round: int


class AggregatorReply(Reply):
    detail: str = ""
    """The aggregator holds nothing private, so it may explain a failure."""
    cohorts: tuple[int | None, ...] = ()
    """`close_turn`: those with a sum. `decisions`: those that keep being rejected."""
    decisions: dict[str, dict[int, bool]] = Field(default_factory=dict)
    released: str = ""
    """`release`: the figures, or the model's file. Empty unless the sites agree."""


AggregatorStep = (
    OpenEpoch
    | Relay
    | StartTurn
    | Add
    | CloseTurn
    | GiveSum
    | RecordDecisions
    | TakeRelease
    | RecordFindings
    | EndRun
)
AGGREGATOR_REQUESTS: TypeAdapter[OpenAggregator | AggregatorStep] = TypeAdapter(
    Annotated[OpenAggregator | AggregatorStep, Field(discriminator="step")]
)
