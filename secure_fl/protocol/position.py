"""What each site signs for its cohort before a round: where it is, and whether it can go on."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self, get_args

from secure_fl.crypto.derive import DIGEST_BYTES
from secure_fl.protocol.wire import Message, fault

Readiness = Literal[
    "ready",  # It can upload in this round, for the members of this epoch.
    "passed",  # It has begun a later round.
    "lost",  # It paid for this round, or uploaded in it, but does not hold the update.
    "regrouped",  # It holds this round's update for another set of members.
    "members",  # The members are too few for its policy, or have changed too often.
    "waiting",  # It has gone too long without a sum.
    "stopped",  # It has struck off its own cohort.
    "capped",  # Its privacy budget is spent.
    "retired",  # It has trained on alone, and so never uploads again in this run.
]
NO_RECEIPT = bytes(DIGEST_BYTES)

_READINESS: tuple[Readiness, ...] = get_args(Readiness)
_BODY = struct.Struct(">BIIIII32s")


@dataclass(frozen=True)
class Position:
    readiness: Readiness = "ready"
    reached: int = 0
    """The last round in which it trained, or verified a sum."""
    lead: int = 0
    """The rounds that it has trained since the last sum of its own cohort."""
    changes: int = 0
    """How often the cohort's members have changed, counting this round."""
    most_changes: int = 0
    """How often its policy lets them change."""
    sum_round: int = 0
    """The last round in which it opened its own cohort's sum; 0 if it never has."""
    receipt: bytes = NO_RECEIPT
    """A keyed hash of that sum."""

    @classmethod
    def of(cls, message: Message) -> Self:
        if len(message.body) != _BODY.size or message.body[0] >= len(_READINESS):
            raise fault(message, "it does not hold a position")
        readiness, *fields = _BODY.unpack(message.body)
        return cls(_READINESS[readiness], *fields)

    def body(self) -> bytes:
        counts = self.reached, self.lead, self.changes, self.most_changes, self.sum_round
        return _BODY.pack(_READINESS.index(self.readiness), *counts, self.receipt)


def split_round(positions: Iterable[Position]) -> int | None:
    """A round in which two of these members opened different sums, if there is one."""
    receipts: dict[int, bytes] = {}
    for each in positions:
        if each.sum_round and receipts.setdefault(each.sum_round, each.receipt) != each.receipt:
            return each.sum_round
    return None
