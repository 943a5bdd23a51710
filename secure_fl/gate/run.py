"""A run at a site's gate. It reports events to the rules, stores their state, and then acts."""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.plan import Plan
from secure_fl.crypto.derive import digest
from secure_fl.federation import events, work
from secure_fl.federation.codes import Refusal
from secure_fl.federation.global_model import accepted_by_most, newest_global
from secure_fl.federation.messages import Metrics
from secure_fl.federation.programme import STEP, SURVEY, UPDATE, Shape
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.steps import Parcel
from secure_fl.gate import rules
from secure_fl.gate import state as st
from secure_fl.gate.noise import digest_of
from secure_fl.gate.outlet import Outlet, checked
from secure_fl.gate.record import RecordFile
from secure_fl.gate.release import hash_of_mean
from secure_fl.gate.sums import SumReader
from secure_fl.protocol.decisions import Decision
from secure_fl.protocol.position import Position, Readiness
from secure_fl.protocol.session import Opened, Session
from secure_fl.protocol.sums import Quantity, Sum, Turn, Values
from secure_fl.storage.place import Endorsed, RunPlace
from secure_fl.storage.strike_book import StrikeBook

_Sums = dict[int | None, tuple[int, Values]]
"""By cohort, the number of sites behind a mean, and that mean."""
Planner = Callable[[NDArray[np.int64]], Plan]
"""A pure function of the survey's total. The job has no say in what it gives."""


class Run:
    def __init__(
        self,
        role: st.Role,
        shape: Shape,
        place: RunPlace,
        file: RecordFile,
        outlet: Outlet,
        journal: Recorder,
        planner: Planner | None = None,
    ) -> None:
        self._planner = planner
        self.role, self._shape, self._place, self._file = role, shape, place, file
        self._outlet, self._journal, self._config = outlet, journal, role.programme.config
        self.sums = SumReader(StrikeBook(place.home), file, journal)
        self._positions: Mapping[str, Position] = {}
        self._sent: tuple[Sum, Values] | None = None
        self._means: dict[int | None, Opened] = {}
        """This turn's sums, kept for the global model until the decisions come."""
        self._cpu_seconds: dict[str, float] = {}

    @property
    def state(self) -> st.State:
        return self._file.record.state

    def apply(self, *happened: st.Event) -> list[st.Action]:
        """The only way in which the state changes. It is on disk before anything is done."""
        state, actions = self.state, []
        for event in happened:
            state, more = rules.step(self.role, state, event)
            actions += more
        # The new state forgets the sums that differed, so a crash must not come before the strike.
        for strike in (each for each in actions if isinstance(each, st.StrikeOff)):
            self.sums.strike_off(self.role.cohort, strike.round)
        before = self.state
        self._file.update(state=state)
        for owed in (each for each in actions if isinstance(each, st.ChargeUpTo)):
            self._catch_up(before, owed.round)
        return actions

    def epsilon(self) -> float | None:
        return self._outlet.budget.epsilon() if self._outlet.budget else None

    def quantities(self, turn: Turn) -> tuple[Quantity, ...]:
        """What is summed, as the approved study defines it."""
        outcome = bytes.fromhex(self._outcome)
        return self.role.programme.kind(turn).quantities(self._config, self._shape, outcome)

    def sum_of(self, turn: Turn, session: Session, cohort: int | None) -> Sum:
        """It opens only if each member was shown the others' present positions, and no old one."""
        cohort = None if self.role.programme.kind(turn).everyone else cohort
        shown = (self._positions.get(site, Position()) for site in session.epoch.members(cohort))
        context = digest("context/v1", self._outcome, *(each.body() for each in shown))
        return Sum(turn, cohort, self.quantities(turn), context)

    def sizes(self) -> dict[str, int]:
        weights, moments, *_ = (each.length for each in self.quantities(Turn(1, 0)))
        return {"shared_parameters": weights, "moments": moments}

    def position(self, session: Session | None) -> Position:
        now, held = self._situation(session), self._file.record.endorsed
        return dataclasses.replace(
            rules.position(self.role, self.state, now),
            endorsed=(held.round, *held.cohorts) if held else (),
            seen=tuple(self._file.record.seen.get(site, 0) for site in self._config.site_names),
            at_fault=self._file.record.standing != "sound",
        )

    def contribute(
        self, session: Session, others: Mapping[str, Position], findings: Mapping[str, Position]
    ) -> tuple[Readiness, Parcel]:
        """Play the turn that follows from the positions. Only `Send` lets values leave the site."""
        before, parts, values = self.state, tuple[bytes, ...](), cast(Values, {})
        readiness: Readiness = "ready"
        self._positions = {**others, self.role.site: self.position(session)}
        self._see({site: each.progress for site, each in others.items()})
        aside = frozenset((site, each.turn.round) for site, each in findings.items())
        actions = self.apply(st.Heard(self._situation(session), others, aside))
        self._sent, self._means, self._cpu_seconds = None, {}, {}
        self._report_changes(before, session.cohort)
        lacks_units = not before.outcome and any(each.settled for each in others.values())
        if lacks_units and before.turn != self.state.turn:
            cause = "This home is from before the vote on local units, so no sum can include it."
            note(self._place.home, f"{cause} Restore a later copy, or use `secure-fl finish`.")
        for action in actions:
            match action:
                case st.GiveUp(turn):
                    self._take(turn, {}, {})
                case st.Charge(round_):
                    self._outlet.charge(round_)
                    self._outlet.record_spending(None)
                case st.Make(turn):
                    values, withheld = self._make(turn)
                    if withheld:
                        self._report_holding_back(turn, "undone", worked=True)
                        return "undone", ()
                case st.Send(turn, members):
                    began, values = time.process_time(), self._for(members, values)
                    self._sent = self.sum_of(turn, session, session.cohort), values
                    parts = tuple(session.contribute(*self._sent))
                    self._cpu_seconds["encrypt"] = time.process_time() - began
                case st.StrikeOff():
                    readiness = "stopped"
                case st.HoldBack(turn, readiness):
                    self._report_holding_back(turn, readiness, worked=len(actions) > 1)
        return readiness, parts

    def take_sums(
        self, session: Session | None, sums: Sequence[tuple[int | None, Parcel]]
    ) -> work.Taken | None:
        """Verify the sums of the site's turn, and give them to the job. None if it played none."""
        turn, began = self.state.turn, time.process_time()
        kind = self.role.programme.kind(turn)
        if not self.state.contribution:
            return None
        opened, rejected = {}, {}
        whole = kind.everyone or kind is STEP or (kind is UPDATE and self._config.global_model)
        for cohort, parts in sums:
            if session is None or (cohort is None) != kind.everyone:
                raise Refusal("protocol", "The sums are not those of this turn.")
            sum_ = self.sum_of(turn, session, cohort)
            own = self._sent[1] if self._sent and self._sent[0] == sum_ else None
            result = self.sums.open(session, sum_, parts, own, whole)
            if isinstance(result, Opened):
                opened[cohort] = result
            elif result and cohort is not None:
                rejected[cohort] = result
        self._sent, self._cpu_seconds["decrypt"] = None, time.process_time() - began
        own_cohort = session.cohort if session else None
        own_sum = opened.get(own_cohort) if not kind.everyone else None
        own_hash = own_sum.digest.hex() if own_sum and own_sum.members > 1 else ""
        self._see(dict.fromkeys(self.state.members, 2 * turn.belongs_to) if own_hash else {})
        self.apply(st.Summed(own_hash, bool(opened.keys() - {own_cohort})))
        if self.state.turn == self.role.programme.survey and not opened:
            return None  # The survey is summed again, until the site has the total or a plan.
        if kind is not UPDATE and self.state.phase == "closed" and not opened:
            return None  # The job may hold this turn's totals, and must not hear that it has none.
        self._means = opened if kind is UPDATE and whole else {}
        # A turn with a global model stays open until the sites' decisions have come.
        own_cohort = None if kind is STEP else own_cohort
        return self._take(turn, opened, rejected, own_cohort, closes=not self._means)

    def endorse(self, decisions: Mapping[str, Decision]) -> None:
        """Store the round's global model, if this site holds the sums that have a majority."""
        means, self._means = self._means, {}
        cohorts = accepted_by_most(self._config, decisions)
        if cohorts and means.keys() >= set(cohorts):
            endorsed = Endorsed(round=self.state.turn.round, cohorts=cohorts)
            chosen: _Sums = {c: (means[c].members, means[c].whole or {}) for c in cohorts}
            self._file.update(endorsed=None)
            self._outlet.ask(work.KeepGlobal(endorsed=endorsed, **_as_sums(chosen)), work.Work)
            released = (scope := self._config.scope) and scope.model
            model = hash_of_mean([*chosen.values()]) if released else ""
            self._file.update(endorsed=endorsed, model=model)
        self.apply(st.Closed())

    def finish(self, endings: Mapping[str, Position], by_operator: bool = False) -> None:
        """Export the site's model if the run is over, and the global one if its peers hold it."""
        if self._config.needs_survey:
            return
        self.apply(st.Ending(endings, self._capped(), by_operator))
        if not self.state.finished:
            return
        results = self._file.record.results
        if results is None or (self._config.rounds and not (self._place.folder / "model").is_dir()):
            own = self._outlet.ask(work.Export(epsilon=self.epsilon()), work.Exported)
            results = Metrics(test=checked(own.scores, self._config), epsilon=self.epsilon())
            self.apply(st.Merged(min(own.round, self.state.turn.round)))
            self._journal.record(events.Finished(round=self.state.merged))
        if self._config.global_model and not results.test_global:
            results = results.model_copy(update=self._finish_global(endings, by_operator))
        self._journal.sync()
        self._file.update(results=results)

    @property
    def _outcome(self) -> str:
        return self.state.outcome if self.state.settled else ""

    def _for(self, members: st.Members, values: Values) -> Values:
        """A site's figures hardly change, so sums with and without it would give them away."""
        hidden = members == self.role.cohort and len(members) >= SMALLEST_HIDING_COHORT
        return {n: 0 * v if n == "figures" and not hidden else v for n, v in values.items()}

    def _see(self, progress: Mapping[str, int]) -> None:
        seen, last = self._file.record.seen, 2 * self._config.rounds + 1
        later = {site: each for site, each in progress.items() if seen.get(site, 0) < each <= last}
        self._file.update(seen=seen | later)

    def _catch_up(self, before: st.State, round_: int) -> None:
        if self._outlet.budget and self._outlet.budget.charge_up_to(round_):
            self._outlet.record_spending(None)
        if round_ > before.restored:
            self._journal.record(events.Rejoined(round=round_, recorded=before.turn.round))
            note(
                self._place.home,
                f"This home is a copy from round {before.turn.round}, and other sites have seen it "
                f"later. It rejoins after round {round_}. Under DP it pays for the rounds between.",
            )

    def _capped(self) -> bool:
        budget = self._outlet.budget
        if not (budget and self.role.private) or self.state.turn.belongs_to >= self._config.rounds:
            return False
        capped = not budget.can_afford(budget.plan.gradients)
        if capped and self._journal.record_new(events.Capped(round=budget.last_charged())):
            note(self._place.home, "The privacy budget is spent: this site trains no further.")
        return capped

    def _situation(self, session: Session | None) -> st.Situation:
        counts, budget, state = self.sums.book.read(), self._outlet.budget, self.state
        if counts.cleared not in ("", self._file.record.cleared):
            self.apply(st.Cleared())
            self._file.update(cleared=counts.cleared)
            self._journal.record(events.Cleared())
        now = st.Situation(
            self.role.cohort,
            charged=budget.last_charged() if budget else 0,
            capped=self._capped(),
            banned=counts.bans(self.role.cohort),
            aside=self._file.record.standing == "aside",
        )
        if session is None:
            return now
        others = (c for c in range(len(self._config.summed_cohorts)) if c != session.cohort)
        receipt = session.receipt(Turn(state.sum_round, 0), bytes.fromhex(state.sum_hash))
        outcome = session.receipt(Turn(0, 0), hashlib.sha256(state.outcome.encode()).digest())
        return now._replace(
            members=session.members,
            receipt=receipt.hex() if state.sum_round else "",
            outcome=outcome.hex() if state.outcome else "",
            other_sums=any(self.sums.can_open(session, cohort) for cohort in others),
        )

    def _make(self, turn: Turn) -> tuple[Values, bool]:
        """The job's values, and whether the rules withhold them."""
        kind, fresh = self.role.programme.kind(turn), not self.state.contribution
        quantities = self.quantities(turn) if self.role.contributes(turn) else ()
        names = tuple(quantity.name for quantity in quantities)
        step, back = self.role.programme.step(turn), 0 < self.state.back == turn.round
        request = work.Make(
            kind=kind.name, round=turn.round, step=step, names=names, outcome=self._outcome
        ).model_copy(update={"goes_back": back})
        values, made = self._outlet.contribution(request, quantities)
        if kind.release:
            values = self._outlet.noised(kind.release, turn, quantities, values)
        actions = self.apply(st.Made(digest_of(values), bool(made.rollback)))
        if any(isinstance(each, st.Refuse) for each in actions):
            raise Refusal("damaged", f"The job no longer holds what it sent in round {turn.round}.")
        if kind is UPDATE:
            self._journal.record_new(
                events.UpdateStored(round=turn.round, members=self.state.members)
            )
        if fresh and kind is UPDATE:
            self._outlet.record_spending(turn.round)
        if fresh and made.rollback:
            self._journal.record(events.Rollback(round=turn.round, reason=made.rollback))
        return values, bool(actions)

    def _take(
        self,
        turn: Turn,
        opened: Mapping[int | None, Opened],
        rejected: dict[int, str],
        own: int | None = None,
        closes: bool = False,
    ) -> work.Taken:
        """Of the cohort `own`, the job gets the mean of the other members."""
        kind = self.role.programme.kind(turn)
        given = {c: (each.members, each.whole or {}) for c, each in opened.items()}
        if own is not None and own in opened:
            members, _ = given.pop(own)
            given |= {own: (members - 1, others)} if (others := opened[own].others) else {}
        request = work.Take(
            kind=kind.name,
            round=turn.round,
            step=self.role.programme.step(turn),
            rejected=rejected,
            epsilon=self.epsilon(),
            cpu_seconds=self._cpu_seconds,
            **_as_sums(given),
        )
        taken, cohorts = self._outlet.ask(request, work.Taken), len(self._config.summed_cohorts)
        if kind is SURVEY and given and self._planner and self._config.needs_survey:
            self._file.update(plan=self._planner(given[None][1]["histograms"].astype(np.int64)))
        outcome = kind.settles(self._config, given[None][1]) if kind.settles and given else b""
        self.apply(st.Merged(turn.round * (kind is UPDATE), outcome.hex()), *[st.Closed()] * closes)
        if kind is not UPDATE:
            return work.Taken()
        accepted = {c: bit for c, bit in taken.accepted.items() if c in range(cohorts)}
        skipped = tuple(c for c in range(cohorts) if c not in {*opened, *rejected, *accepted})
        merged = events.RoundMerged(round=turn.round, accepted=accepted, skipped=skipped)
        self._journal.record_new(merged)
        if taken.keeps_rejecting:
            self._journal.record(events.KeepsRejecting(round=turn.round))
        return taken.model_copy(update={"accepted": accepted})

    def _finish_global(
        self, endings: Mapping[str, Position], by_operator: bool
    ) -> dict[str, object]:
        held = self._file.record.endorsed
        newest = newest_global(self._config, [*endings.values(), self.position(None)])
        if held and (by_operator or held == newest):
            request = work.Export(epsilon=self.epsilon(), endorsed=held)
            scores = self._outlet.ask(request, work.Exported).scores
            self._journal.record(events.GlobalModelExported(**dict(held)))
            return {"test_global": checked(scores, self._config)}
        if endings:
            cause = "this site missed its round" if newest else "no two sites hold the same one"
            note(self._place.home, f"No global model is exported, since {cause}.")
        return {}

    def _report_changes(self, before: st.State, cohort: int) -> None:
        state, round_ = self.state, self.state.turn.round
        if state.last_members != before.last_members:
            line = events.MembersChanged(round=round_, cohort=cohort, members=state.last_members)
            self._journal.record(line)
        if state.settled and not before.settled:
            local = bytes.fromhex(state.outcome)
            counts = {"units": len(local), "local_units": sum(local), **self.sizes()}
            self._journal.record(
                events.LocalUnitsAdopted.model_validate({"round": round_, **counts})
            )

    def _report_holding_back(self, turn: Turn, why: Readiness, worked: bool) -> None:
        line = events.HeldBack(round=turn.round, reason=why)
        if why != "capped" and self._journal.record_new(line) and why == "waiting" and not worked:
            note(
                self._place.home,
                f"Round {turn.round}: this site does not train, since it has gone too long "
                "without a sum of its cohort. If it goes on waiting, ask the coordinator why. "
                "`secure-fl clear` lets it train again.",
            )


def _as_sums(sums: _Sums) -> dict[str, Any]:
    """The fields by which a request gives sums to the job."""
    named = {"all" if cohort is None else str(cohort): each for cohort, each in sums.items()}
    return {
        "sites": {key: sites for key, (sites, _) in named.items()},
        "arrays": {
            f"{key}/{n}": v for key, (_, values) in named.items() for n, v in values.items()
        },
    }
