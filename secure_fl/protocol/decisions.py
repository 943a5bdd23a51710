"""A site's signed accept and reject bits: all that leaves it about its screening."""

from collections.abc import Mapping
from dataclasses import dataclass

from secure_fl.protocol.errors import LocalError
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.wire import Kind, fault, receive

_REJECTED, _ACCEPTED, _NOT_JUDGED = range(3)


@dataclass(frozen=True)
class Decision:
    site: str
    round: int
    accepted: dict[int, bool]
    """By cohort, for those that the site judged."""


def decision_body(roster: Roster, accepted: Mapping[int, bool]) -> bytes:
    cohorts = range(len(roster.cohorts))
    if not all(cohort in cohorts for cohort in accepted):
        raise LocalError("a decision names a cohort that is not in the roster")
    return bytes(bool(accepted[c]) if c in accepted else _NOT_JUDGED for c in cohorts)


def read_decision(roster: Roster, data: bytes, epoch: bytes) -> Decision:
    message = receive(data, roster, Kind.DECISION, epoch=epoch)
    if len(message.body) != len(roster.cohorts) or max(message.body) > _NOT_JUDGED:
        raise fault(message, "it does not hold one verdict for each cohort")
    verdicts = enumerate(message.body)
    accepted = {cohort: v == _ACCEPTED for cohort, v in verdicts if v != _NOT_JUDGED}
    return Decision(message.sender, message.turn.round, accepted)
