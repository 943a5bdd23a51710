"""What each site signs before a turn: where it is, and whether it can go on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from secure_fl.crypto.derive import digest
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import Message, fault

Phase = Literal[
    "begun",  # The site is working on its contribution.
    "holding",  # It holds its contribution, and waits for the sums.
    "closed",  # It needs nothing more from this turn.
]
Readiness = Literal[
    "ready",
    "finished",  # It has ended the run.
    "passed",  # It has begun a later turn.
    "lost",  # It gave this turn up without a contribution.
    "undone",  # It has undone this round's training, so its update would hide nobody.
    "capped",  # Its privacy budget is spent.
    "aside",  # It has found its own labels or weights at fault.
    "stopped",  # It has stopped trusting its cohort's sums.
    "members",  # The members are too few for its policy, or have changed too often.
    "regrouped",  # It has sent this turn's contribution for other members.
    "waiting",  # It has gone too long without a sum.
    "unmatched",  # Another member has not signed that it is ready.
]
Standing = Literal["sound", "aside", "overruled"]
"""What came of a site's second opinion. If its operator has overruled that, the site goes on."""
Number = Annotated[int, Field(ge=0, lt=2**32)]
Hash = Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")]
"""SHA-256 in hexadecimal, or empty for none."""

START = Turn(0, 0)


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class Position:
    turn: Turn = START
    """The last turn that the site began."""
    phase: Phase = "closed"
    again: Readiness = "lost"
    """Whether it can contribute to that turn, for the members of this epoch."""
    onward: Readiness = "ready"
    """Whether it can train a further round for them."""
    basis: Number = 0
    """The last round in which it verified a sum or needed none, or that its operator cleared."""
    lead: Annotated[float, Field(ge=0)] = 0.0
    """The rounds that it has trained since its cohort's last sum, weighed by learning rate."""
    changes: Number = 0
    """How often its cohort's members have changed, counting this epoch."""
    most_changes: Number = 0
    """How often its policy lets them change."""
    sum_round: Number = 0
    """The last round in which it opened its own cohort's sum; 0 if it never has."""
    receipt: Hash = ""
    """A hash of that sum, under a key of this epoch."""
    outcome: Hash = ""
    """The same for what it has worked out from a sum over all sites, such as the local units."""
    settled: bool = False
    """Whether that outcome is in force."""
    endorsed: tuple[Number, ...] = ()
    """The round of the global model that it holds, and then the cohorts behind that model."""
    seen: tuple[Number, ...] = ()
    """For each site of the study, the furthest `progress` that this site has seen of it."""
    at_fault: bool = False
    """Whether it has found that its own labels or weights disagree with its peers'."""

    @property
    def progress(self) -> int:
        """Twice the round, and one more once the site has closed that round with its update."""
        if self.turn.belongs_to > self.turn.round:
            return 2 * self.turn.belongs_to
        closed = self.turn > START and self.phase == "closed" and self.again != "lost"
        return 2 * self.turn.round + (closed or self.turn.slot > 0)

    def body(self) -> bytes:
        return _JSON.dump_json(self, exclude_defaults=True)

    def is_ready(self, turn: Turn, trains: bool) -> bool:
        if self.turn >= turn:
            return self.turn == turn and self.again == "ready"
        return self.onward == "ready" if trains else self.onward != "finished"


_JSON = TypeAdapter(Position)


def read_position(message: Message) -> Position:
    try:
        return _JSON.validate_json(bytes(message.body), strict=True)
    except ValidationError:
        raise fault(message, "it does not hold a position") from None


def finding_label(run: str) -> bytes:
    """Stands for the epoch in a *finding*: a position whose turn is when the site stood aside."""
    return digest("finding/v1", run)


def split_round(positions: Iterable[Position]) -> int | None:
    """A round in which two of these members opened different sums, if there is one."""
    receipts: dict[int, str] = {}
    for each in positions:
        if each.sum_round and receipts.setdefault(each.sum_round, each.receipt) != each.receipt:
            return each.sum_round
    return None
