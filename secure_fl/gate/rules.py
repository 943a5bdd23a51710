"""When a site trains, and for whom it uploads. It goes by its own record and its mates' signatures.

docs/protocol.md gives the reason for each rule. Nothing here reads data or a model.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.schedule import rate_share
from secure_fl.config.study import StudyConfig
from secure_fl.protocol.position import Position, Readiness
from secure_fl.storage.policy import Policy
from secure_fl.storage.site_record import Mate, SiteRecord, write_site_record

MOST_ALONE = 3
"""Rounds that a site trains without a verified sum, before it waits."""
_WITNESSES = 2
"""Mates whose word a site needs, where it has so many. One may be in league with the driver."""
_MOST_CHANGES = 2**32 - 1


@dataclass(frozen=True)
class Situation:
    """A round that the site is asked about."""

    round: int
    members: tuple[str, ...]
    """Whose uploads its cohort's sum would cover in this epoch."""
    stored: int
    """The round of the update that the site holds; 0 if none."""
    capped: bool
    banned: bool
    """Whether it has struck off its own cohort."""
    other_sums: bool
    """Whether this epoch can give it the sum of another cohort."""

    @property
    def holds_update(self) -> bool:
        return self.stored == self.round


@dataclass(frozen=True)
class Permit:
    readiness: Readiness
    trains: bool = False
    """Whether to train, or to take up the round's stored update."""
    members: tuple[str, ...] = ()
    """Empty if nothing may be uploaded."""


class Rules:
    """Every change to the record is on disk before the method returns."""

    def __init__(self, config: StudyConfig, policy: Policy, folder: Path, record: SiteRecord):
        self._name, self._folder, self.record = policy.site, folder, record
        self._config = config
        self._cohort = config.cohort_of(self._name)
        self._own_limit = min(policy.member_changes, _MOST_CHANGES)
        hiding = 1 if config.allow_peer_visibility else SMALLEST_HIDING_COHORT
        self.fewest = min(len(self._cohort), max(policy.smallest_cohort, hiding))
        if config.absence == "wait":
            self.fewest = len(self._cohort)
        self.uploads = config.merge_rule.uploads and config.site(self._name).trains
        self._expects_sums = self.uploads and sum(map(len, config.summed_cohorts)) > 1
        if record.cohort != self._cohort:
            # An amendment is the operator's own doing, so it is not counted as a change.
            mates = {name: mate for name, mate in record.mates.items() if name in self._cohort}
            self.remember(cohort=self._cohort, last_members=self._cohort, mates=mates)

    @property
    def changes_left(self) -> int:
        return max(0, self._limit - self.record.changes)

    def position(self, now: Situation, receipt: bytes) -> Position:
        """The position to sign. It assumes that the mates will confirm the last sum."""
        record = self.record
        alone = _others(record.alone, now.round, after=record.sum_round)
        return Position(
            readiness=self._cannot_train(now, alone) or self._cannot_upload(now) or "ready",
            reached=record.reached,
            lead=_others(record.lead, now.round, after=record.sum_round),
            changes=min(self._changes(now), _MOST_CHANGES),
            most_changes=self._own_limit,
            sum_round=record.sum_round,
            receipt=receipt,
        )

    def hear(self, own: Position, mates: Mapping[str, Position], members: int) -> None:
        """Take in the mates' positions. The cohort's last sum counts once they confirm it.

        Any one site's keys can forge a sum, so a valid tag alone does not show that they trained.
        """
        record, last = self.record, (own.sum_round, own.receipt)
        confirming = sum((mate.sum_round, mate.receipt) == last for mate in mates.values())
        confirmed = confirming >= min(_WITNESSES, max(members, self.fewest) - 1)
        since = own.sum_round if confirmed else 0
        heard = {
            name: Mate(
                most_changes=mate.most_changes,
                uploads=mate.readiness not in ("capped", "retired"),
            )
            for name, mate in mates.items()
        }
        self.remember(
            alone=_after(record.alone, since),
            lead=_after(record.lead, since),
            mates=record.mates | heard,
        )

    def permit(self, now: Situation, mates: Mapping[str, Position]) -> Permit:
        """Decide on a round. If it is to be trained or sent, that is on disk first."""
        alone = _others(self.record.alone, now.round)
        if why := self._cannot_train(now, alone):
            return Permit(why)
        changes = max([self._changes(now), *(mate.changes for mate in mates.values())])
        why = self._cannot_upload(now, changes)
        if not why and self._far_ahead(now, mates):
            why = "waiting"
        everyone = all(
            name == self._name or (name in mates and mates[name].readiness == "ready")
            for name in now.members
        )
        members = now.members if self.uploads and everyone and not why else ()
        if not now.holds_update and self._expects_sums:
            too_far = self._skips_too_far(now, mates)
            # Without an upload it stops a round early, and so can still join the next sum.
            worthwhile = members or (now.other_sums and alone < MOST_ALONE - 1)
            if not self._free and (why == "waiting" or too_far or not worthwhile):
                return Permit(why or "waiting")
            if too_far or alone >= MOST_ALONE:
                self.remember(retired=True)
                why, members = "retired", ()
        self._begin(now, members, changes)
        return Permit(why or "ready", True, members)

    def opened_own_sum(self, round_: int, sum_hash: bytes) -> bool:
        """Remember the sum. Returns False if the site has opened another in the same round."""
        record = self.record
        if record.sum_round == round_ and record.sum_hash != sum_hash.hex():
            return False
        self.remember(sum_round=round_, sum_hash=sum_hash.hex())
        return True

    def opened_other_sum(self, round_: int) -> None:
        record = self.record
        self.remember(alone=_after(record.alone, round_), reached=max(record.reached, round_))

    def forget_sum(self) -> None:
        self.remember(sum_round=0, sum_hash="")

    def lose(self, round_: int) -> None:
        """Give up a round that was charged, and never stored."""
        record = self.record
        if round_ not in record.lost:
            self.remember(lost=(*record.lost, round_), round=max(record.round, round_))

    def may_vote(self, round_: int, voters: tuple[str, ...]) -> bool:
        """A round's vote, like its update, goes into a sum over one set of sites only."""
        record = self.record
        if round_ < record.vote_round or (round_ == record.vote_round and voters != record.voters):
            return False
        self.remember(vote_round=round_, voters=voters)
        return True

    def clear(self, cleared: str) -> None:
        """Forget the rounds without a sum, since the operator has run `secure-fl clear`."""
        self.remember(alone=(), lead=(), cleared=cleared, cleared_in=self.record.round)

    def remember(self, **changes: Any) -> None:
        if (record := self.record.model_copy(update=changes)) != self.record:
            write_site_record(self._folder, record)
            self.record = record

    def _cannot_train(self, now: Situation, alone: int) -> Readiness | None:
        record = self.record
        if now.round < record.round:
            return "passed"
        if now.holds_update:
            return None
        if now.round in record.lost or now.round <= record.unrepeatable:
            return "lost"
        if now.capped:
            return "capped"
        lost_in_a_row = len(_after(record.lost, max(now.stored, record.cleared_in or 0)))
        if lost_in_a_row >= MOST_ALONE or (alone >= MOST_ALONE and not self._free):
            return "waiting"
        return None

    def _cannot_upload(self, now: Situation, changes: int = 0) -> Readiness | None:
        record, changes = self.record, max(changes, self._changes(now))
        if not self.uploads:
            return None
        if record.retired:
            return "retired"
        if now.banned:
            return "stopped"
        if len(now.members) < self.fewest or changes > max(self._limit, record.changes):
            return "members"
        if now.holds_update and record.members not in ((), now.members):
            return "regrouped"
        return None

    def _begin(self, now: Situation, members: tuple[str, ...], changes: int) -> None:
        record = self.record
        begun: dict[str, Any] = {}
        if not now.holds_update:
            begun = {"round": now.round, "members": (), "reached": max(record.reached, now.round)}
        if not now.holds_update and self._expects_sums:
            begun["alone"] = tuple(sorted({*record.alone, now.round}))
            begun["lead"] = tuple(sorted({*record.lead, now.round}))
        if members:
            begun |= {"members": members, "last_members": members, "changes": changes}
        self.remember(**begun)

    @property
    def _free(self) -> bool:
        """Whether it may train on alone, because it can never upload again."""
        done = [name for name, mate in self.record.mates.items() if not mate.uploads]
        too_few = len(self._cohort) - len(done) < self.fewest
        return not self._expects_sums or self.record.retired or too_few

    @property
    def _limit(self) -> int:
        """The cohort's lowest limit on changes. An absent site's counts, since it pays for them."""
        return min([self._own_limit, *(mate.most_changes for mate in self.record.mates.values())])

    def _changes(self, now: Situation) -> int:
        return self.record.changes + (now.members != self.record.last_members)

    def _far_ahead(self, now: Situation, mates: Mapping[str, Position]) -> bool:
        """Whether its update would dwarf theirs, after rounds on other cohorts' sums alone."""
        if not mates or len(mates) < len(now.members) - 1:
            return False
        theirs = min(max(mate.lead for mate in mates.values()), now.round - 1)
        if _others(self.record.lead, now.round) > MOST_ALONE + theirs:
            return True
        # A few early rounds outweigh many late ones. The mates' may have been the latest possible.
        allowed = [*range(now.round - theirs, now.round), *[now.round] * MOST_ALONE]
        return self._weight(self._unshared(now, mates)) > self._weight(allowed)

    def _unshared(self, now: Situation, mates: Mapping[str, Position]) -> list[int]:
        """The earlier rounds that it has trained since any mate last had a sum with it."""
        record, summed = self.record, {mate.sum_round for mate in mates.values()}
        if self._config.absence == "wait":
            # Every true sum includes this site, so one that it never saw may be forged.
            summed &= {record.sum_round}
        since = max(summed, default=0)
        return [r for r in _after(record.lead, since) if r != now.round and r not in record.lost]

    def _weight(self, rounds: Iterable[int]) -> float:
        """How far these rounds move a model, in rounds at the full learning rate."""
        config = self._config
        return sum(rate_share(config.training.schedule, each, config.rounds) for each in rounds)

    def _skips_too_far(self, now: Situation, mates: Mapping[str, Position]) -> bool:
        """Whether the round is too far ahead. At its low learning rate an update hides nobody."""
        if self.record.cleared_in == self.record.round:
            return False
        theirs = sorted((mate.reached for mate in mates.values()), reverse=True)
        needed = min(_WITNESSES, len(self._cohort) - 1)
        vouched = theirs[needed - 1] if 0 < needed <= len(theirs) else 0
        return now.round > max(self.record.reached, vouched) + MOST_ALONE + 1


def _after(rounds: tuple[int, ...], round_: int) -> tuple[int, ...]:
    return tuple(each for each in rounds if each > round_)


def _others(rounds: tuple[int, ...], round_: int, after: int = 0) -> int:
    """How many of `rounds` are later than `after`, apart from `round_` itself."""
    return sum(each > after and each != round_ for each in rounds)
