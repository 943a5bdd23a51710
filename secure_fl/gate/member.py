"""A site's part in a round: its position, its upload and its merge, each held to the rules."""

from collections.abc import Sequence
from pathlib import Path

from secure_fl.federation import events
from secure_fl.federation.dp_events import RoundLost
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.transport import Parcel
from secure_fl.gate.rules import MOST_ALONE, Rules, Situation
from secure_fl.gate.sums import SumReader
from secure_fl.jobs.training import Trainee
from secure_fl.protocol.decisions import read_decision
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.position import NO_RECEIPT, Position, Readiness, split_round
from secure_fl.protocol.session import Session
from secure_fl.storage.metrics import RoundMetrics


class Member:
    def __init__(self, rules: Rules, trainee: Trainee, home: Path, journal: Recorder) -> None:
        self._rules, self._trainee, self._home, self._journal = rules, trainee, home, journal
        self.sums = SumReader(home, journal)
        self._give_up_lost_rounds()

    def position(self, session: Session, round_: int) -> tuple[Readiness, Parcel]:
        position = self._position(session, self._situation(session, round_))
        if position.readiness == "ready":
            self._trainee.require_room(round_)
        self._report(round_, position.readiness)
        signed = (session.sign_position(round_, position),) if self._rules.uploads else ()
        return position.readiness, signed

    def upload(self, session: Session, round_: int, positions: Parcel) -> tuple[Readiness, Parcel]:
        """Train the round, unless its update is stored already, and encrypt that for the cohort."""
        rules, trainee = self._rules, self._trainee
        mates = session.read_positions(round_, positions)
        now = self._situation(session, round_)
        own = self._position(session, now)
        if split := split_round([own, *mates.values()]):
            self._strike_off(session, split)
            now = self._situation(session, round_)
        else:
            rules.hear(own, mates, len(now.members))
        before, permit = rules.record.last_members, rules.permit(now, mates)
        self._report(round_, permit.readiness)
        if permit.members not in ((), before):
            self._journal.record(
                events.MembersChanged(round=round_, cohort=session.cohort, members=permit.members)
            )
        if not permit.trains:
            return permit.readiness, ()
        stored = trainee.train(round_)
        line = events.UpdateStored(round=round_, members=rules.record.members)
        if not (last := self._journal.last(events.UpdateStored)) or last.stored() != line.stored():
            self._journal.record(line)
        if not permit.members:
            return permit.readiness, ()
        # An update that is sent again must not count twice among those that were clipped.
        self.sums.strikes.saturated = {} if now.holds_update else dict(rules.record.saturated)
        with trainee.timed("encrypt"):
            parts = tuple(session.upload(round_, stored.layout, stored.trained.update))
        if not now.holds_update:
            rules.remember(saturated={k: n for k, n in self.sums.strikes.saturated.items() if n})
        return permit.readiness, parts

    def merge(
        self, session: Session, round_: int, sums: Sequence[tuple[int, Parcel]]
    ) -> RoundMetrics | None:
        """Verify the sums, and merge them if this round is trained and not yet merged.

        Returns how the round went, or None if the site did not train in it.
        """
        rules, trainee = self._rules, self._trainee
        if round_ < rules.record.round:
            return None
        session.keeps_own_mean = trainee.global_model.wanted
        with trainee.timed("decrypt"):
            opened = self.sums.open_sums(session, round_, trainee.learner.layout, sums)
        cohorts = {source.cohort for source in opened.sources}
        if cohorts - {session.cohort}:
            rules.opened_other_sum(round_)
        own_sum = session.own_sum if session.cohort in cohorts else None
        if own_sum and not rules.opened_own_sum(*own_sum):
            self._strike_off(session, round_)
        trainee.global_model.hold(session, round_, opened.sources)
        return trainee.merge(round_, opened.sources, opened.rejected, [c for c, _ in sums])

    def endorse(self, session: Session, round_: int, messages: Parcel) -> None:
        """Make the round's global model. A wrong decision counts as silence, and stops nobody."""
        decisions, wrong = [], None
        for message in messages:
            try:
                decisions.append(read_decision(session.epoch.roster, message, session.epoch.id))
            except PeerError as error:
                wrong = error
        if wrong:
            self.sums.refuse(round_, wrong)
        self._trainee.global_model.endorse(round_, decisions)

    def _situation(self, session: Session, round_: int) -> Situation:
        if (cleared := self.sums.refresh()) not in ("", self._rules.record.cleared):
            self._rules.clear(cleared)
            self._journal.record(events.Cleared())
        roster, trainee = session.epoch.roster, self._trainee
        others = (c for c in range(trainee.summed_cohorts) if c != session.cohort)
        return Situation(
            round=round_,
            members=session.members,
            stored=trainee.stored_round,
            capped=round_ > trainee.stored_round and trainee.capped,
            banned=self.sums.strikes.banned(roster.cohorts[session.cohort]),
            other_sums=any(map(session.can_open, others)),
        )

    def _position(self, session: Session, now: Situation) -> Position:
        record, receipt = self._rules.record, NO_RECEIPT
        if record.sum_round:
            receipt = session.receipt(record.sum_round, bytes.fromhex(record.sum_hash))
        return self._rules.position(now, receipt)

    def _strike_off(self, session: Session, round_: int) -> None:
        self.sums.strike_off(session.epoch.roster.cohorts[session.cohort], round_)
        # Otherwise the same two hashes would stop the cohort again once it has been cleared.
        self._rules.forget_sum()

    def _report(self, round_: int, readiness: Readiness) -> None:
        """Journal, once a round, why the site holds back."""
        line = events.HeldBack(round=round_, reason=readiness)
        last = self._journal.last(events.HeldBack)
        if readiness in ("ready", "capped") or (last and last.stored() == line.stored()):
            return
        self._journal.record(line)
        if readiness == "waiting":
            note(
                self._home,
                f"Round {round_}: this site does not train, since it has gone too long without a "
                f"sum ({MOST_ALONE} rounds at most), or none is possible. If it goes on waiting, "
                "ask the coordinator why. `secure-fl clear` lets it train again.",
            )

    def _give_up_lost_rounds(self) -> None:
        """Mark charged, unstored rounds as lost. A retry could reveal what made training fail."""
        for round_ in self._trainee.unstored_charges():
            self._rules.lose(round_)
        told = self._journal.last(RoundLost)
        for round_ in self._rules.record.lost:
            if not told or round_ > told.round:
                self._journal.record(RoundLost(round=round_))
                note(self._home, f"Round {round_} was charged, and its training never ended.")
