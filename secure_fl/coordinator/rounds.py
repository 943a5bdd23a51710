"""The one round loop. It moves handles between parties, and never looks inside a parcel."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from secure_fl.coordinator.parties import Parties, Setback
from secure_fl.errors import RunStopped
from secure_fl.federation import steps
from secure_fl.federation.messages import Metrics, SiteReply
from secure_fl.federation.progress import (
    Listener,
    Notice,
    RoundStarted,
    SiteProgress,
    SiteRound,
)
from secure_fl.federation.transport import Handle

ATTEMPTS = 3

_T = TypeVar("_T")
_NO_COHORT = "no cohort is complete"


@dataclass(frozen=True)
class Played:
    """A round that every site in `sites` has stored. There is none if no site could afford it."""

    sites: Mapping[str, SiteRound]
    skipped: tuple[int, ...]
    mask_agreed: bool


class Rounds:
    def __init__(self, parties: Parties, listener: Listener) -> None:
        self._parties, self._listener = parties, listener
        self._config = parties.state.config

    def start(self) -> None:
        """Open every party and a first epoch. A new run needs all its sites."""
        self._persist("The start", self._start)

    def play(self, round_: int) -> Played:
        return self._persist(f"Round {round_}", lambda repeat: self._play(round_, repeat))

    def finish(self) -> dict[str, SiteReply]:
        """Have the sites test and export their models. Returns the replies of those that did."""
        parties, deadlines = self._parties, self._config.deadlines
        ask = steps.Finish(round=parties.state.completed)
        done: dict[str, SiteReply] = {}
        for _ in range(ATTEMPTS):
            if len(done) < len(self._config.sites):
                parties.open_sites(patient=True)
                sites = [site for site in parties.present if site not in done]
                for ticket in parties.ask_sites(ask, sites=sites, seconds=deadlines.round):
                    done[ticket.party] = parties.latest[ticket.party]
                    self._listener(SiteProgress(ticket.party, "finished"))
        self._persist("The end", self._end)
        return done

    def _persist(self, what: str, attempt: Callable[[bool], _T]) -> _T:
        for number in range(1, ATTEMPTS + 1):
            try:
                return attempt(number > 1)
            except Setback as setback:
                cause = str(setback)
            # A step is never taken twice in one epoch, so that no pad is used twice.
            self._parties.epoch_is_good = False
            if number < ATTEMPTS:
                self._listener(Notice(f"{what} is tried again, since {cause}."))
        state = self._parties.state
        remedy = f"Fix that, and go on after round {state.completed} with --resume."
        sentences = (
            f"{what.lower()} failed {ATTEMPTS} times: {cause}.",
            self._parties.absences(),
            "Fix that, and start again." if state.status == "starting" else remedy,
        )
        raise RunStopped(" ".join(filter(None, sentences)))

    def _start(self, repeat: bool) -> None:
        parties = self._parties
        parties.open_sites(strict=True, patient=True)
        everyone = len(self._config.sites)
        needed = everyone if parties.state.status == "starting" else 1
        if len(parties.present) >= needed:
            self._open_epoch()
        if len(parties.present) < needed:
            raise Setback("not every site is there")

    def _end(self, repeat: bool) -> None:
        self._parties.open_aggregator()
        self._parties.ask_aggregator(steps.EndRun(round=self._parties.state.completed))

    def _open_epoch(self) -> None:
        """Shake hands until an epoch holds. Each failed try has lost a site, so this ends."""
        parties, second_chance = self._parties, True
        parties.open_aggregator()
        while not parties.epoch_is_good:
            self._require_a_cohort()
            parties.epoch_is_good = self._handshake()
            if not parties.epoch_is_good and second_chance:
                # This is where sites that merely shared a lost worker are first missed.
                second_chance = False
                parties.open_sites()

    def _handshake(self) -> bool:
        parties, sites = self._parties, self._parties.present
        hellos = self._gather(steps.SayHello())
        if parties.present != sites:
            return False
        relayed = parties.ask_aggregator(steps.OpenEpoch(to=sites), hellos).take()
        for step in (steps.JoinEpoch(), steps.ConfirmKeys()):
            answers = self._gather(step, parcels=[relayed])
            if parties.present != sites:
                return False
            relayed = parties.ask_aggregator(steps.Relay(to=sites), answers).take()
        self._gather(steps.BeginEpoch(), parcels=[relayed])
        return parties.present == sites

    def _play(self, round_: int, repeat: bool) -> Played:
        parties = self._parties
        self._listener(RoundStarted(round_))
        parties.open_sites()
        self._open_epoch()
        self._adopt_local_units(round_)
        self._require_a_cohort()
        sums = self._train_and_sum(round_, repeat)
        cohorts = range(len(self._config.summed_cohorts))
        skipped = [c for c in cohorts if c not in sums] if self._config.merge_rule.uploads else ()
        replies, decisions = self._merge(round_, sums)
        self._require_stored(sums, set(replies))
        accepted: Mapping[str, Mapping[int, bool]] = {}
        agreed = parties.state.mask_agreed
        # The sites have stored the round, so losing the aggregator now must not undo it.
        with contextlib.suppress(Setback):
            accepted = self._record_decisions(round_, decisions)
            agreed = self._vote(round_, replies) or agreed
        sites = {site: self._report(site, replies[site], accepted) for site in replies}
        return Played(sites, tuple(skipped), agreed)

    def _train_and_sum(self, round_: int, repeat: bool) -> dict[int, Handle]:
        parties, seconds = self._parties, self._config.deadlines.round
        parties.ask_aggregator(steps.StartRound(round=round_))
        train, add = steps.Train(round=round_, repeat=repeat), steps.Add(round=round_)
        additions = []
        for ticket in parties.ask_sites(train, sites=parties.training, seconds=seconds):
            if ticket.reply.capped:
                continue
            self._listener(SiteProgress(ticket.party, "uploaded"))
            if self._config.merge_rule.uploads:
                additions.append(parties.tell_aggregator(add, [ticket.take()]))
        if not self._config.merge_rule.uploads:
            return {}
        parties.settle(additions)
        summed = parties.ask_aggregator(steps.CloseRound(round=round_)).reply.cohorts
        if not summed and not self._alone:
            raise Setback(_NO_COHORT)
        asks = [steps.GiveSum(round=round_, cohort=c, to=parties.training) for c in summed]
        tickets = [parties.tell_aggregator(ask) for ask in asks]
        parties.settle(tickets)
        return {cohort: ticket.take() for cohort, ticket in zip(summed, tickets, strict=True)}

    def _merge(
        self, round_: int, sums: Mapping[int, Handle]
    ) -> tuple[dict[str, SiteReply], list[Handle]]:
        parties, seconds = self._parties, self._config.deadlines.round
        ask, parcels = steps.MergeSums(round=round_, cohorts=tuple(sums)), list(sums.values())
        replies, decisions = {}, []
        for ticket in parties.ask_sites(ask, parcels, sites=parties.training, seconds=seconds):
            replies[ticket.party] = ticket.reply
            decisions.append(ticket.take())
            self._listener(SiteProgress(ticket.party, "merged"))
        return replies, decisions

    def _record_decisions(
        self, round_: int, decisions: Sequence[Handle]
    ) -> Mapping[str, Mapping[int, bool]]:
        reply = self._parties.ask_aggregator(steps.RecordDecisions(round=round_), decisions).reply
        for cohort in reply.cohorts:
            members = ", ".join(self._config.cohort_members[cohort])
            self._listener(
                Notice(
                    f"Cohort {cohort} ({members}) keeps being rejected. Ask its sites to check "
                    "their data and training: one faulty site spoils a whole cohort's sum."
                )
            )
        return reply.decisions

    def _vote(self, round_: int, merged: Mapping[str, SiteReply]) -> bool:
        """Try to agree on the local units. If anyone is missing, a later round will."""
        parties, everyone = self._parties, len(self._config.sites)
        if sum(reply.wants_vote for reply in merged.values()) < everyone:
            return False
        votes = self._gather(steps.Vote(round=round_))
        parties.ask_aggregator(steps.Add(round=round_), votes)
        total = parties.ask_aggregator(steps.GiveVoteSum(round=round_, to=parties.present))
        if not total.reply.complete:
            return False
        answers = parties.ask_sites(steps.SignLocalUnits(round=round_), [total.take()])
        signatures = [ticket.take() for ticket in answers if ticket.reply.signed]
        if len(signatures) < everyone:
            return False
        parties.ask_aggregator(steps.KeepSignatures(round=round_), signatures)
        return True

    def _adopt_local_units(self, round_: int) -> None:
        """Have sites adopt the agreed local units, once the round of the vote is stored."""
        parties = self._parties
        waiting = tuple(site for site in parties.present if parties.latest[site].awaits_local_units)
        if parties.state.mask_agreed and waiting:
            signatures = parties.tell_aggregator(steps.GiveSignatures(round=round_, to=waiting))
            parties.settle([signatures])
            ask = steps.AdoptLocalUnits(round=round_)
            list(parties.ask_sites(ask, [signatures.take()], sites=waiting))

    def _gather(self, step: steps.SiteStep, parcels: Sequence[Handle] = ()) -> list[Handle]:
        answers = self._parties.ask_sites(step, parcels)
        return [ticket.take() for ticket in answers]

    @property
    def _alone(self) -> bool:
        """Whether no sum is to be expected even if every site is there."""
        config = self._config
        return not config.merge_rule.uploads or not self._parties.complete_cohorts(
            config.site_names
        )

    def _require_a_cohort(self) -> None:
        parties = self._parties
        there = parties.training if self._alone else parties.complete_cohorts(parties.present)
        if not (there or parties.budgets_spent):
            raise Setback(_NO_COHORT)

    def _require_stored(self, summed: Collection[int], merged: set[str]) -> None:
        """A round counts once all the sites of some sum have stored it."""
        members = self._config.cohort_members
        if summed and not any(merged >= set(members[cohort]) for cohort in summed):
            raise Setback(_NO_COHORT)
        if not (merged or self._parties.budgets_spent):
            raise Setback(_NO_COHORT)

    def _report(
        self, site: str, merged: SiteReply, accepted: Mapping[str, Mapping[int, bool]]
    ) -> SiteRound:
        bits, metrics = accepted.get(site, {}), merged.metrics or Metrics()
        if metrics.rollback:
            cause = metrics.rollback.replace("_", " ")
            self._listener(Notice(f"{site} undid its training in round {merged.round} ({cause})."))
        return SiteRound(
            accepted=tuple(cohort for cohort in bits if bits[cohort]),
            rejected=tuple(cohort for cohort in bits if not bits[cohort]),
            bytes_sent=self._parties.latest[site].bytes_sent,
            loss=metrics.loss,
            validation_score=metrics.validation_score,
            epsilon=metrics.epsilon,
        )
