"""Whose updates each sum covered, and what changes of those members revealed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from secure_fl.audit.log import Log
from secure_fl.audit.words import listed, rounds
from secure_fl.federation.events import (
    EpochBegan,
    Members,
    MembersChanged,
    Received,
    Sent,
    Transfer,
)


@dataclass(frozen=True)
class Summed:
    """An upload or a sum, with the sites whose pads cancel in it."""

    line: Transfer
    round: int
    cohort: Members
    members: Members

    @property
    def is_of_updates(self) -> bool:
        return self.line.slot == 0


@dataclass(frozen=True)
class MemberChange:
    summed: Summed
    left: Members
    returned: Members

    @property
    def text(self) -> str:
        parts = [f"without {listed(self.left, 4)}"] if self.left else []
        parts += [f"with {listed(self.returned, 4)} again"] if self.returned else []
        return f"from round {self.summed.round} {' and '.join(parts)}"


def summed(log: Log, messages: Iterable[Transfer], type_: str) -> list[Summed]:
    """Return one entry for each upload or sum of this type, however many parts it had."""
    present = {epoch.epoch: epoch.sites for epoch in log.all(EpochBegan)}
    first: dict[object, Transfer] = {}
    for message in (each for each in messages if each.type == type_):
        first.setdefault((message.epoch, message.round, message.slot, message.cohort), message)
    found = []
    for line in first.values():
        pinned = log.pinned_at(line)
        members = cohort = pinned.members(line.cohort)
        if pinned.config.absence == "continue" and line.cohort is not None:
            members = tuple(site for site in cohort if site in present.get(line.epoch, cohort))
        found.append(Summed(line, line.round or 0, cohort, members))
    return found


def sums_seen(log: Log) -> list[Summed]:
    """Return the sums of updates that the aggregator sent, or that a site received."""
    return [each for each in _every_sum(log) if each.is_of_updates]


def _every_sum(log: Log) -> list[Summed]:
    return summed(log, (*log.all(Sent), *log.all(Received)), "sum")


def member_changes(log: Log) -> Iterator[MemberChange]:
    """Yield each time that a cohort's sum covered other sites than the one before it."""
    last: dict[Members, Members] = {}
    for each in sums_seen(log):
        before, last[each.cohort] = last.get(each.cohort, each.cohort), each.members
        if before != each.members:
            left = tuple(site for site in before if site not in each.members)
            yield MemberChange(each, left, tuple(s for s in each.members if s not in before))


def two_sets_of_members(log: Log) -> Iterator[str]:
    """Find rounds in which one update went into sums over different sites."""
    for round_, one, other in _clashes(_every_sum(log)):
        differing = listed(sorted(set(one.members) ^ set(other.members)))
        yield (
            f"Round {round_} was summed both with and without {differing}. The difference of the "
            "two sums shows the other sites what was left out: a single update, if it is one site."
        )
    # The first release uploaded again after an amendment, which is harmless without a first sum.
    clashes = _clashes(summed(log, log.all(Sent), "upload"))
    if twice := [round_ for round_, _, later in clashes if not log.is_old(later.line)]:
        yield f"{log.name} uploaded for two sets of members in {rounds(twice)}."


def _clashes(found: Sequence[Summed]) -> Iterator[tuple[int, Summed, Summed]]:
    by_turn: dict[tuple[int, int], dict[frozenset[str], Summed]] = defaultdict(dict)
    for each in found:
        by_turn[each.round, each.line.slot].setdefault(frozenset(each.members), each)
    for (round_, _), sets in by_turn.items():
        for one, other in combinations(sets, 2):
            if one & other:
                yield round_, sets[one], sets[other]


def absence_against_policy(log: Log) -> Iterator[str]:
    for each in summed(log, log.all(Sent), "upload"):
        if policy := log.pinned_at(each.line).policy:
            if each.members != each.cohort and not policy.allow_absence:
                yield f"{log.name} went on without a member, which its policy did not allow."
            if len(each.members) < policy.smallest_cohort:
                yield f"{log.name} uploaded for a sum over fewer sites than its policy allowed."
    for number, change in enumerate(log.all(MembersChanged), 1):
        if (policy := log.pinned_at(change).policy) and number > policy.member_changes:
            yield f"The members changed more often than the policy of {log.name} allowed."
