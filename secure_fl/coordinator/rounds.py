"""The one loop over a study's turns. It relays and has sums added, and never opens a parcel.

The sites work out each turn from one another's positions. The driver works out the same turn, only
to know which sums to wait for.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from secure_fl.coordinator import epochs
from secure_fl.coordinator.explanations import HELD_BACK, LACKS_UNITS
from secure_fl.coordinator.findings import Findings
from secure_fl.coordinator.parties import Parties, Setback
from secure_fl.coordinator.retries import Retries, SitesHoldBack, SitesMissing
from secure_fl.errors import RunStopped
from secure_fl.federation import aggregator_steps as hub
from secure_fl.federation import steps
from secure_fl.federation.messages import Metrics, SiteReply
from secure_fl.federation.programme import STEP, UPDATE
from secure_fl.federation.progress import Listener, Notice, RoundStarted, SiteProgress, SiteRound
from secure_fl.federation.transport import Handle
from secure_fl.protocol.position import START, Position, Readiness
from secure_fl.protocol.sums import Turn

_THIS_TURN_ONLY: frozenset[Readiness] = frozenset({"lost", "regrouped", "undone"})
"""A site that says one of these will never contribute to this turn, but may to the next."""
_UNTIL_FURTHER_NOTICE: frozenset[Readiness] = frozenset(
    {"members", "waiting", "stopped", "passed", "aside"}
)


@dataclass(frozen=True)
class Played:
    """A turn that is over. `sites` are those that trained in it and stored it, and may be none."""

    turn: Turn
    sites: Mapping[str, SiteRound] = field(default_factory=dict)
    summed: Collection[int | None] = ()


class Rounds:
    def __init__(
        self, parties: Parties, retries: Retries, findings: Findings, listener: Listener
    ) -> None:
        self._findings = findings
        self._parties, self._retries, self._listener = parties, retries, listener
        self._config, self._programme = parties.state.config, parties.programme
        self._readiness: dict[str, Readiness] = {}
        self._said: set[str] = set()
        self._started = 0

    def start(self) -> None:
        """Open every party. A new run needs all its sites, and a handshake among them."""
        self._retries.keep_trying("The start", self._start)
        self._retries.go_on()

    def play(self) -> Played | None:
        """Play the next turn, repeating it if need be. Returns None once the study has no more."""
        what = f"Round {self._parties.state.completed + 1}"
        return self._retries.keep_trying(
            "The survey" if self._config.needs_survey else what, self._play
        )

    def _start(self, again: bool) -> None:
        parties, new = self._parties, self._parties.state.status == "starting"
        parties.open_sites(strict=True, everyone=True)
        # Every site must agree to a new run, and to more rounds of a finished one.
        needed = 1 if parties.state.status == "running" else len(self._config.sites)
        if len(parties.present) >= needed:
            parties.open_aggregator()
            if new:
                epochs.open_epoch(parties)
        if len(parties.present) < needed:
            raise SitesMissing("not every site is there")

    def _play(self, again: bool) -> Played | None:
        parties = self._parties
        parties.read_suspensions()
        self._findings.ask_again()
        parties.open_sites()
        self._findings.report()
        if self._had_ended():
            return None
        self._findings.require_a_sum()
        signed, turn = self._prepare()
        self._name_bystanders()
        if given_up := self._given_up_before(turn):
            return self._pass_over(given_up)
        if turn is None:
            return None
        kind = self._programme.kind(turn)
        if not (kind.settles or self._can_be_played(turn)):
            return self._pass_over(turn)
        self._retries.go_on()
        if kind in (STEP, UPDATE) and self._started != turn.belongs_to:
            # Without joint steps, a round that is repeated starts again.
            self._started = turn.belongs_to if self._programme.steps else 0
            self._listener(RoundStarted(turn.belongs_to))
        sums = self._sums(turn, signed)
        needs_sum = not kind.settles and not (kind is UPDATE and parties.sums_are_over)
        if needs_sum and not sums:
            if "undone" in self._readiness.values() and not self._can_be_played(turn):
                return self._pass_over(turn)
            raise self._no_sum()
        groups = parties.groups(turn)
        unmoved = parties.playing == parties.epoch and not self._at(turn)
        merged, decisions = self._deliver(turn, sums)
        # A turn counts once all the members of some sum have stored it.
        stored = any(merged.keys() >= set(groups[c]) for c in sums if c in groups)
        # A vote that no site has begun would only be called again.
        if not (stored if needs_sum else merged or (kind.settles and not unmoved)):
            raise self._no_sum()
        if kind is not UPDATE:
            return Played(turn)
        if self._config.global_model and sums:
            self._endorse(turn, decisions, again)
        return Played(turn, self._reports(merged, decisions), sums.keys())

    def _had_ended(self) -> bool:
        """Whether a run that was taken up had played its last round, and some sites have left."""
        parties = self._parties
        through = [s for s in parties.present if parties.latest[s].round == self._config.rounds]
        no_sum = not (parties.state.held or parties.members()) and parties.given_up()
        return parties.waits_for_sites and no_sum and len(through) >= 2

    def _name_bystanders(self) -> None:
        """Say once why a site that is there takes part in no further sum."""
        texts = [f"{site} {LACKS_UNITS}" for site in self._without_units()]
        for site, position in self._positions().items():
            round_ = self._parties.latest[site].round
            if position.onward == "finished" and round_ < self._config.rounds:
                texts.append(f"{site} has ended its run after round {round_}, and trains no more.")
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                self._listener(Notice(text))

    def _without_units(self) -> list[str]:
        positions = self._positions()
        in_force = any(each.settled for each in positions.values())
        return [site for site, each in positions.items() if in_force and not each.outcome]

    def _prepare(self) -> tuple[list[Handle], Turn | None]:
        """Open an epoch if need be, and collect each site's signed position."""
        parties, second_chance, closed = self._parties, True, False
        furthest = START
        while True:
            epochs.open_epoch(parties)
            before = parties.playing, parties.wanted()
            tickets = list(parties.ask_sites(steps.StatePosition(), parties.playing))
            positions = self._positions()
            turn = self._programme.next_turn(positions)
            # If it could fall again, a site that trains no further might be left out of the epoch
            # and let back in for ever.
            parties.turn = furthest = max(furthest, turn or parties.turn)
            if before != (parties.playing, parties.wanted()):
                if second_chance:
                    # This is where a site that has restarted since the last turn is first missed.
                    second_chance = False
                    parties.open_sites()
            elif turn and turn <= parties.state.stored and (late := self._holding(turn)):
                if closed:
                    raise Setback(f"{late[0]} does not leave round {turn.round}")
                # The others have gone on, so a site that missed this turn's sums does without.
                closed = bool(self._deliver(turn, {}))
            else:
                self._readiness = {site: _readiness(each, turn) for site, each in positions.items()}
                return [ticket.take() for ticket in tickets], turn

    def _positions(self) -> dict[str, Position]:
        return {site: self._parties.latest[site].position for site in self._parties.playing}

    def _holding(self, turn: Turn) -> list[str]:
        at = self._positions().items()
        return [site for site, each in at if (each.turn, each.phase) == (turn, "holding")]

    def _given_up_before(self, turn: Turn | None) -> Turn | None:
        """A round that the sites have already left behind, because they all lost it."""
        parties, front = self._parties, self._programme.front(self._positions())
        lost = [s for s, at in self._positions().items() if (at.turn, at.again) == (front, "lost")]
        merged = any(parties.latest[site].round >= front.round for site in parties.playing)
        if merged or front == turn or front <= parties.state.stored or not lost:
            return None
        self._readiness = dict.fromkeys(lost, "lost")
        return front

    def _can_be_played(self, turn: Turn) -> bool:
        """False if the turn must be passed over. Raises if it can be neither played nor passed."""
        parties, said = self._parties, self._readiness
        if self._programme.kind(turn) is UPDATE and parties.sums_are_over:
            groups = [{said[site]} & _THIS_TURN_ONLY for site in parties.training]
        else:
            groups = [
                {said[site] for site in each} - {"ready"} for each in parties.groups(turn).values()
            ]
        if not all(groups):
            return True
        if not any(group <= _THIS_TURN_ONLY for group in groups):
            raise self._no_sum()
        return False

    def _pass_over(self, turn: Turn) -> Played:
        parties, said = self._parties, self._readiness
        if parties.fresh_losses and not parties.waits_for_sites:
            raise RunStopped(
                f"round {turn.round} failed. {' '.join(parties.fresh_losses.values())} Fix the "
                "cause, so that no more budget is lost, and go on with --resume."
            )
        reasons = [f"{s} {HELD_BACK[said[s]]}" for s in said if said[s] in _THIS_TURN_ONLY]
        self._retries.go_on()
        what = "A step of round" if self._programme.kind(turn) is STEP else "Round"
        why = ", and ".join(reasons)
        self._listener(Notice(f"{what} {turn.belongs_to} gives no sum, since {why}."))
        parties.ask_aggregator(hub.StartTurn(turn=turn))
        parties.ask_aggregator(hub.CloseTurn())
        return Played(turn, self._reports(*self._deliver(turn, {})))

    def _sums(self, turn: Turn, positions: Sequence[Handle]) -> dict[int | None, Handle]:
        """Relay the positions, and have each upload added as it comes."""
        parties, seconds, additions = self._parties, self._config.deadlines.round, []
        parties.ask_aggregator(hub.StartTurn(turn=turn))
        learns = self._programme.kind(turn) in (STEP, UPDATE)
        sites = parties.training if learns else parties.playing
        relayed = parties.ask_aggregator(hub.Relay(to=sites), positions).take()
        step = steps.Contribute(findings=self._findings.signed())
        for ticket in parties.ask_sites(step, sites, [relayed], seconds):
            site, self._readiness[ticket.party] = ticket.party, ticket.reply.readiness
            if ticket.reply.readiness == "ready":
                self._listener(SiteProgress(site, "uploaded"))
                additions.append(parties.tell_aggregator(hub.Add(), [ticket.take()]))
        parties.settle(additions)
        summed = parties.ask_aggregator(hub.CloseTurn()).reply.cohorts
        to = tuple(self._at(turn))
        tickets = [parties.tell_aggregator(hub.GiveSum(cohort=c, to=to)) for c in summed]
        parties.settle(tickets)
        return {cohort: ticket.take() for cohort, ticket in zip(summed, tickets, strict=True)}

    def _at(self, turn: Turn) -> list[str]:
        """The sites that have a contribution to this turn."""
        at = self._positions().items()
        return [s for s, p in at if p.turn == turn and p.phase != "begun" and p.again != "lost"]

    def _deliver(
        self, turn: Turn, sums: Mapping[int | None, Handle]
    ) -> tuple[dict[str, SiteReply], list[Handle]]:
        """Give the sites the sums. Returns the replies and decisions of those that took them."""
        parties, seconds = self._parties, self._config.deadlines.round
        step, merged, decisions = steps.TakeSums(cohorts=tuple(sums)), {}, []
        for ticket in parties.ask_sites(step, self._at(turn), list(sums.values()), seconds):
            merged[ticket.party] = ticket.reply
            decisions.append(ticket.take())
            parties.merged(ticket.party, sent=ticket.reply.position.again != "undone")
            self._listener(SiteProgress(ticket.party, "merged"))
        return merged, decisions

    def _endorse(self, turn: Turn, decisions: Sequence[Handle], again: bool) -> None:
        """Give every site the round's decisions, from which each makes the global model."""
        parties, seconds, sites = self._parties, self._config.deadlines.round, self._at(turn)
        relayed = parties.ask_aggregator(hub.Relay(to=tuple(sites)), decisions).take()
        list(parties.ask_sites(steps.Endorse(), sites, [relayed], seconds))
        if turn.round == self._config.rounds and parties.playing != parties.epoch and not again:
            # No later round can make up for it, and a repeated round trains nothing again.
            raise SitesMissing("a site was lost before it had the global model")

    def _no_sum(self) -> Exception:
        """The exception that says why the turn gave no sum."""
        said, parties = self._readiness, self._parties
        held = {s: HELD_BACK[said[s]] for s in parties.playing if said[s] in _UNTIL_FURTHER_NOTICE}
        held |= dict.fromkeys(self._without_units(), LACKS_UNITS)
        if held and parties.playing == parties.epoch:
            return SitesHoldBack(held)
        return SitesMissing(epochs.NO_COHORT)

    def _reports(
        self, merged: Mapping[str, SiteReply], decisions: Sequence[Handle]
    ) -> dict[str, SiteRound]:
        recorded = hub.AggregatorReply()
        # The sites have stored the round, so losing the aggregator now must not undo it.
        with contextlib.suppress(Setback):
            recorded = self._parties.ask_aggregator(hub.RecordDecisions(), decisions).reply
        for cohort in recorded.cohorts:
            members = ", ".join(self._config.cohort_members[cohort or 0])
            self._listener(
                Notice(
                    f"Cohort {cohort} ({members}) keeps being rejected. Its images may differ from "
                    "the others', or a site in it may be faulty, which spoils the cohort's sum."
                )
            )
        self._parties.fresh_losses.clear()
        return {s: self._report(s, merged[s], recorded.decisions.get(s, {})) for s in merged}

    def _report(self, site: str, merged: SiteReply, bits: Mapping[int, bool]) -> SiteRound:
        metrics = merged.metrics or Metrics()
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


def _readiness(position: Position, turn: Turn | None) -> Readiness:
    if turn is None or position.turn < turn:
        return position.onward
    return position.again if position.turn == turn else "passed"
