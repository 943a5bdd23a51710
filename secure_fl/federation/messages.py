"""What a site answers to the coordinator's steps: a closed list of typed fields."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from secure_fl.caveats import Caveat
from secure_fl.config.agreed import SiteName
from secure_fl.config.plan import Plan
from secure_fl.federation.codes import Code
from secure_fl.files.records import Record, Versioned
from secure_fl.protocol.position import Position, Readiness

Device = Literal["cpu", "cuda", "mps"]
Rollback = Literal["non_finite", "out_of_range", "worse", "unmoved"]
Voucher = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]
Ending = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){1,8192}$")]
"""In hexadecimal, the position that a site signed when it had finished the run."""
_Interval = tuple[float, float] | None


class Reply(Versioned):
    code: Code = "ok"
    about: SiteName | None = None
    """The site that a `mismatch` is about."""


class Scores(Record):
    """A model's test results. The gate holds the keys of its mappings to the study's own names."""

    dice: float | None = None
    dice_interval: _Interval = None
    dice_by_class: dict[str, float | None] = Field(default={})
    hd95: float | None = None
    hd95_interval: _Interval = None
    hd95_unit: Literal["mm", "pixels"] | None = None
    accuracy: float | None = None
    accuracy_interval: _Interval = None
    balanced_accuracy: float | None = None
    balanced_accuracy_interval: _Interval = None
    auc: float | None = None
    auc_interval: _Interval = None
    auc_by_class: dict[str, float | None] = Field(default={})
    sensitivity: float | None = None
    sensitivity_interval: _Interval = None
    specificity: float | None = None
    specificity_interval: _Interval = None
    precision: float | None = None
    precision_interval: _Interval = None
    lesion_sensitivity: float | None = None
    lesion_sensitivity_interval: _Interval = None
    lesion_precision: float | None = None
    lesion_precision_interval: _Interval = None
    extra: dict[str, float | None] = Field(default={})
    data_warnings: tuple[Caveat, ...] = Field(default=(), max_length=32)

    @model_serializer(mode="wrap")
    def _only_those_given(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        """A figure that is None was measured, and is undefined."""
        return {key: each for key, each in serialise(self).items() if key in self.model_fields_set}


class Metrics(Record):
    """Sent only if the site's policy has `share_metrics`."""

    loss: float | None = None
    validation_score: float | None = None
    epsilon: float | None = None
    rollback: Rollback | None = None
    test: Scores | None = None
    test_global: Scores | None = None

    def scores(self) -> dict[str, Any]:
        """The test results as summary.json and the journal hold them."""
        own, shared = (
            each.model_dump(mode="json") if each else {} for each in (self.test, self.test_global)
        )
        return own | ({"global": shared} if shared else {})


class FailedTag(Record):
    cohort: int | None
    """None for a sum over all sites."""
    banned: bool


class Attendance(Record):
    """Under `absence: continue`, what the driver needs to choose members that a site accepts."""

    members: tuple[SiteName, ...]
    """The last set of sites that it uploaded for."""
    changes_left: int
    fewest: int


class SiteReply(Reply):
    """Everything that a site ever tells the coordinator."""

    round: int = 0
    """The last round that it has merged."""
    position: Position = Position()
    bytes_sent: int = 0
    """Over the whole run, up to but without this reply."""
    bytes_received: int = 0
    shared_parameters: int = 0
    device: Device | None = None
    gpu_unusable: bool = False
    """When it opens: it takes the CPU because PyTorch cannot use its GPU."""
    roster: dict[SiteName, str] = Field(default={})
    """The public keys that it has pinned, when it opens."""
    readiness: Readiness = "ready"
    """After `contribute`: why it has sent nothing, if it has not."""
    lost_rounds: int = 0
    """How many rounds were charged to its ledger, and never stored."""
    attendance: Attendance | None = None
    failed_tag: FailedTag | None = None
    """The sum that failed its tag in this step."""
    needs_keys: bool = False
    """After a failed tag the site decrypts nothing until a new epoch."""
    plan: Plan | None = None
    """When it opens, and until the study is complete: what follows from the total of the survey."""
    voucher: Voucher | None = None
    """Its signature of that plan."""
    ending: Ending | None = None
    finding: Ending | None = None
    """If it has ever stood aside: its signed word on when, and on whether it still does."""
    metrics: Metrics | None = None


def encode_reply(reply: Reply) -> bytes:
    """The reply as JSON. Fields at their defaults are left out, to keep a site's traffic small."""
    said = reply.model_dump(exclude_defaults=True).keys() | {"version", "code"}
    return reply.model_dump_json(include=said).encode()
