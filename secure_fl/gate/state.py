"""What `rules.step` works on: a site's role and state, its events, and its actions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.federation.programme import Programme
from secure_fl.protocol.position import START, Phase, Position, Readiness
from secure_fl.protocol.sums import Turn
from secure_fl.storage.policy import Policy

Members = tuple[str, ...]


@dataclass(frozen=True)
class State:
    """What a site remembers of a run, so that it need not believe the coordinator."""

    turn: Turn = START
    phase: Phase = "closed"
    contribution: str = ""
    """The hash of the only values that it gives to this turn's sum. Empty until it has them."""
    members: Members = ()
    """The only sites with which those values are summed. Empty until it sends them."""
    undone: bool = False
    """Whether those values are only its last merged model, which its peers may know."""
    merged: int = 0
    """The last round that it has merged."""
    basis: int = 0
    """The last round in which it verified a sum or needed none, or that its operator cleared."""
    restored: int = 0
    """The last round that it has given up because its record was behind what its peers had seen."""
    lost: tuple[int, ...] = ()
    """The rounds that were charged to the ledger, and whose training never ended."""
    alone: tuple[int, ...] = ()
    """The rounds that it has begun since the last sum that counts."""
    lead: tuple[int, ...] = ()
    """The rounds that it has trained since the last sum of its own cohort that counts."""
    unanswered: int = 0
    """The joint steps that it has begun since it last verified the sum of one."""
    sum_round: int = 0
    sum_hash: str = ""
    """Of the last sum of its own cohort that it verified."""
    cohort: Members = ()
    last_members: Members = ()
    changes: int = 0
    """How often its cohort's members have changed, apart from amendments."""
    limits: tuple[tuple[str, int], ...] = ()
    """How many changes each mate's policy allows."""
    outcome: str = ""
    """In hexadecimal, what it has worked out from a sum over all sites."""
    settled: bool = False
    finished: bool = False
    back: int = 0
    """The round that it trains from its last good model, because a peer had stood aside."""


@dataclass(frozen=True)
class Role:
    """A site's part in a study, from its own copy of the study and its own policy."""

    site: str
    programme: Programme
    cohort: Members
    fewest: int
    """The fewest sites in a sum of its cohort."""
    most_changes: int
    uploads: bool
    expects_sums: bool
    private: bool

    @classmethod
    def of(cls, programme: Programme, policy: Policy) -> Self:
        config, site = programme.config, policy.site
        cohort, hiding = config.cohort_of(site), not config.allow_peer_visibility
        fewest = max(policy.smallest_cohort, SMALLEST_HIDING_COHORT * hiding)
        uploads = config.merge_rule.uploads and config.site(site).trains
        return cls(
            site,
            programme,
            cohort,
            fewest=len(cohort) if config.absence == "wait" else min(len(cohort), fewest),
            most_changes=min(policy.member_changes, 2**32 - 1),
            uploads=uploads,
            expects_sums=uploads and sum(map(len, config.summed_cohorts)) > 1,
            private=config.dp_at(site) is not None,
        )

    def contributes(self, turn: Turn) -> bool:
        return self.uploads or self.programme.kind(turn).everyone

    def limit(self, state: State) -> int:
        return min([self.most_changes, *(n for site, n in state.limits if site in self.cohort)])


class Situation(NamedTuple):
    """What the rules need to know of the epoch, the ledger and the strikes."""

    members: Members
    """Whose uploads its cohort's sum covers in this epoch."""
    receipt: str = ""
    outcome: str = ""
    """The state's `sum_hash` and `outcome`, hashed under a key of this epoch."""
    charged: int = 0
    """The last round of this run that the ledger holds."""
    capped: bool = False
    """Whether the budget rules out a further round."""
    banned: bool = False
    other_sums: bool = False
    """Whether this epoch can give it the sum of another cohort."""
    aside: bool = False


# Events.


class Restarted(NamedTuple):
    stored: int
    """The last round whose update the job holds."""
    charged: int


class Extended(NamedTuple):
    """The site's operator has approved more rounds of a finished run."""


class Heard(NamedTuple):
    now: Situation
    others: Mapping[str, Position]
    """The positions that other sites have signed in this epoch."""
    findings: frozenset[tuple[str, int]] = frozenset()
    """The sites that have signed that they stood aside, each with the round after which it did."""


class Made(NamedTuple):
    digest: str
    undone: bool = False


class Summed(NamedTuple):
    own: str
    """The hash of its own cohort's sum in this turn, if it has verified one."""
    others: bool
    """Whether it has verified another cohort's."""


class Merged(NamedTuple):
    round: int = 0
    outcome: str = ""


class Closed(NamedTuple):
    pass


class Cleared(NamedTuple):
    pass


class Ending(NamedTuple):
    others: Mapping[str, Position]
    """The last positions of sites that have signed that they have finished."""
    capped: bool = False
    by_operator: bool = False


# Actions.


class GiveUp(NamedTuple):
    """Have the job close this turn without its sums."""

    turn: Turn


class Charge(NamedTuple):
    round: int


class ChargeUpTo(NamedTuple):
    """Charge every round up to this one that the ledger lacks, since it may have been trained."""

    round: int


class Make(NamedTuple):
    """Get the contribution from the job, and report it with `Made`."""

    turn: Turn


class Send(NamedTuple):
    turn: Turn
    members: Members


class HoldBack(NamedTuple):
    turn: Turn
    why: Readiness


class StrikeOff(NamedTuple):
    """Stop summing with its own cohort, whose members opened different sums in this round."""

    round: int


class Refuse(NamedTuple):
    """The job has changed its contribution. Nothing may be sent."""


Event = Restarted | Extended | Heard | Made | Summed | Merged | Closed | Cleared | Ending
Action = GiveUp | Charge | ChargeUpTo | Make | Send | HoldBack | StrikeOff | Refuse
