"""What the driver and the parties say to each other. Protocol messages travel apart from these."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, TypeAdapter

from secure_fl.config.study import SiteName
from secure_fl.federation.codes import Code
from secure_fl.files.records import Record, Versioned
from secure_fl.storage.run_state import RunId

SiteStep = Literal[
    "hello", "join", "confirm", "begin", "train", "merge", "vote", "sign", "adopt", "finish"
]
AggregatorStep = Literal[
    "epoch",
    "relay",
    "start_round",
    "add",
    "close_round",
    "sum",
    "decisions",
    "vote_sum",
    "keep_signatures",
    "signatures",
    "end",
]


class OpenSite(Versioned):
    """Load data and model, and take up the run after its last whole round."""

    step: Literal["open_site"] = "open_site"
    run: RunId
    config: dict[str, Any]
    """The whole configuration, with no site's data path."""
    completed: int
    held: int
    """The last round that this site is known to have finished."""


class OpenAggregator(Versioned):
    step: Literal["open_aggregator"] = "open_aggregator"
    run: RunId
    config: dict[str, Any]
    completed: int
    roster: dict[str, str]


class Ask(Versioned):
    """One step of the handshake or of a round."""

    step: SiteStep | AggregatorStep
    round: int = 0
    repeat: bool = False
    """Whether this round has been tried before."""
    cohorts: tuple[int, ...] = ()
    """For `merge`, the cohort of each parcel; for `sum`, the one that is wanted."""
    to: tuple[str, ...] = ()
    """The sites that will be given what the aggregator returns."""


Request = OpenSite | OpenAggregator | Ask
REQUESTS: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="step")])


class Reply(Versioned):
    code: Code = "ok"
    about: SiteName | None = None
    """The site that a `mismatch` is about."""


class Metrics(Record):
    """Sent only if the site's policy has `share_metrics`."""

    loss: float | None = None
    validation_score: float | None = None
    epsilon: float | None = None
    rollback: str | None = None
    test: dict[str, JsonValue] = Field(default_factory=dict)


class FailedTag(Record):
    cohort: int | None
    """None for the sum of the votes."""
    banned: bool


class SiteReply(Reply):
    """Everything that a site ever tells the driver."""

    round: int = 0
    """The last round that it has finished."""
    bytes_sent: int = 0
    """Over the whole run, up to but without this reply."""
    bytes_received: int = 0
    shared_parameters: int = 0
    device: Literal["cpu", "cuda", "mps"] | None = None
    roster: dict[SiteName, str] = Field(default_factory=dict)
    """The public keys that it has pinned, when it opens."""
    capped: bool = False
    """Its privacy budget allows no more training."""
    wants_vote: bool = False
    signed: bool = False
    """It has signed the mask of local units."""
    awaits_mask: bool = False
    failed_tag: FailedTag | None = None
    """After one, the site decrypts nothing until a new epoch."""
    metrics: Metrics | None = None


class AggregatorReply(Reply):
    detail: str = ""
    """The aggregator holds nothing private, so it may explain a failure."""
    cohorts: tuple[int, ...] = ()
    """`close_round`: those with a sum. `decisions`: those that keep being rejected."""
    whole: bool = False
    """`vote_sum`: whether every site's vote is in it."""
    decisions: dict[str, dict[int, bool]] = Field(default_factory=dict)


def encode_reply(reply: Reply) -> bytes:
    """Without defaults, since a site's every byte is counted."""
    said = reply.model_dump(exclude_defaults=True).keys() | {"version", "code"}
    return reply.model_dump_json(include=said).encode()
