"""A site as the coordinator meets it: each step that it takes, and all that it says in return."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

from secure_fl.config.agreed import Study
from secure_fl.crypto.derive import digest
from secure_fl.crypto.identity import Identity
from secure_fl.federation import events, steps, vouchers, work
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import Refusal
from secure_fl.federation.messages import Attendance, Metrics, SiteReply
from secure_fl.federation.pinning import record_epoch, roster_of
from secure_fl.federation.programme import Programme
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.steps import Parcel
from secure_fl.gate.outlet import Outlet
from secure_fl.gate.record import RecordFile
from secure_fl.gate.release import Release, global_weights
from secure_fl.gate.run import Planner, Run
from secure_fl.gate.state import Restarted, Role
from secure_fl.privacy.ledger import read_ledger
from secure_fl.privacy.spending import open_budget
from secure_fl.protocol import wire
from secure_fl.protocol.decisions import decision_body, read_decision
from secure_fl.protocol.epoch import Terms, run_digest
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.position import Position, Readiness, finding_label, read_position
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.session import Session
from secure_fl.protocol.sums import Turn
from secure_fl.results.sums import Figures
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy

_Result = tuple[SiteReply, Parcel]
_T = TypeVar("_T")


class Gate:
    """An admitted run, opened. `config` has this site's own paths. Closing `stack` closes it."""

    def __init__(
        self,
        config: Study,
        identity: Identity,
        policy: Policy,
        place: RunPlace,
        file: RecordFile,
        journal: Recorder,
        job: work.Job,
        stack: contextlib.ExitStack,
        planner: Planner | None = None,
    ) -> None:
        self._config, self._identity, self._policy, self._place = config, identity, policy, place
        self._file, self.journal, self.close = file, journal, stack.close
        role = Role.of(Programme(config), policy)
        self._has_dp = config.dp_for(role.site) is not None
        self._handshake: Handshake | None = None
        self._session: Session | None = None
        self._release: Release | None = None
        ledger, witness = place.home / LEDGER_FOLDER, place.home / LEDGER_WITNESS
        more = file.record.extension
        budget_for = partial(
            open_budget,
            config,
            role.site,
            folder=ledger,
            cap=policy.epsilon_cap,
            cap_delta=policy.delta_cap,
            run=place.run,
            witness=witness,
            extended_after=more.after if more and more.after < config.rounds else 0,
        )
        self._outlet = outlet = Outlet(job, file, journal, budget_for if self._has_dp else None)
        stack.callback(outlet.close)
        # The shape, and so the length of every sum, is fixed before the job is told of any data.
        describe = work.Describe(config=without_paths(config), site=role.site, home=str(place.home))
        self._shape = outlet.ask(describe, work.Described).shape
        spent = read_ledger(ledger, witness)
        load = work.Load(
            data=config.site(role.site).data,
            folder=str(place.folder),
            salt=file.record.salt,
            spent=bool(spent and any(each.patients != "all" for each in spent.releases())),
            exported=file.record.results is not None,
        )
        self._loaded = outlet.ask(load, work.Loaded)
        self.run = Run(role, self._shape, place, file, outlet, journal, planner)
        self._resume()

    def _resume(self) -> None:
        run, loaded, budget = self.run, self._loaded, self._outlet.budget
        state, folder = run.state, self._place.folder
        made = state.turn.round if state.contribution and not state.turn.slot else 0
        if (loaded.merged or 0) < state.merged or not made <= loaded.stored <= state.turn.round:
            raise Refusal("damaged", f"{folder} lacks its newest checkpoint, update or record.")
        if 0 < self._file.record.owes_noise <= loaded.stored:
            raise Refusal("damaged", f"{folder} holds an update without its noise. Start afresh.")
        if loaded.merged is not None:
            self.journal.record(events.Restored(round=loaded.merged))
        if budget:
            if mark := self._file.record.ledger:
                budget.ledger.require(mark)
            self._outlet.record_plan()
            self._outlet.record_spending(None)
        run.apply(
            Restarted(max(loaded.stored, state.merged), budget.last_charged() if budget else 0)
        )
        for round_ in run.state.lost[len(state.lost) :]:
            self.journal.record(events.RoundLost(round=round_))
            note(self._place.home, f"Round {round_} was charged, and its training never ended.")
        self.journal.record(
            events.Opened.model_validate({"completed": state.merged, **run.sizes()})
        )

    @cached_property
    def _roster(self) -> Roster:
        return roster_of(self._config, self._policy.roster)

    def opened(self) -> SiteReply:
        device = self._loaded.model_dump(include={"device", "gpu_unusable"})
        return self._reply(roster=self._policy.roster, **device).model_copy(update=self._plan())

    def handle(self, step: steps.SiteStep, parcels: Sequence[Parcel]) -> _Result:
        run, messages = self.run, tuple(chain.from_iterable(parcels))
        run.sums.failed_tag = None
        match step:
            case steps.ShakeHands():
                said = self._shake_hands(step, messages)
                return self._reply(), said
            case steps.StatePosition():
                # Before anyone is charged, this finds a job that has died and a disk that is full.
                self._outlet.ask(work.Check(round=run.state.turn.round + 1), work.Work)
                if self._session is None and self._file.record.stood_aside:
                    return self._reply(), ()  # It is asked whether it returns, and is in no epoch.
                position = run.position(_needed(self._session))
                signed = _needed(self._session).sign(
                    wire.Kind.POSITION, position.turn, position.body()
                )
                return self._reply(), (signed,)
            case steps.Contribute():
                session = _needed(self._session)
                others = self._positions(messages, session.epoch.id)
                signed_findings = list(map(bytes.fromhex, step.findings))
                findings = self._positions(signed_findings, finding_label(self._place.run))
                readiness, upload = run.contribute(session, others, findings)
                return self._reply(readiness=readiness), upload
            case steps.TakeSums():
                return self._take_sums(step.cohorts, parcels)
            case steps.Endorse():
                read = partial(read_decision, self._roster, epoch=_needed(self._session).epoch.id)
                decisions = self._valid(read, messages)
                run.endorse({d.site: d for d in decisions if d.round == run.state.turn.round})
                return self._reply(), ()
            case steps.Finish():
                run.finish(self._positions(list(map(bytes.fromhex, step.endings)), self._end_label))
                return self._final_reply(), ()
            case steps.Pool():
                return self._pool(step, messages)

    def _pool(self, step: steps.Pool, total: Parcel) -> _Result:
        record, scope, run = self._file.record, self._config.scope, self.run
        if not (scope and record.results and (scope.model or not step.model)):
            raise Refusal("protocol", "The study releases no such thing, or has not ended.")
        if step.model:
            exported = record.model and record.results.test_global
            parts = (
                global_weights(self._outlet, self._shape.weights, record.model) if exported else ()
            )
            return self._reply(), [self._signed(wire.Kind.MODEL, part) for part in parts]
        if not total:
            self._release = Release(scope, _needed(self._session), self._file, self._outlet)
        # After a failure, or at the end, nothing goes on from this attempt.
        release, self._release = _needed(self._release), None
        if isinstance(said := release.go_on(run.sums, total), Figures):
            figures = said.model_dump_json()
            self._outlet.ask(work.Released(run=self._place.run, figures=figures), work.Work)
            signed = self._signed(wire.Kind.RESULTS, figures.encode())
            return self._reply(readiness="finished"), (signed,)
        self._release = release if said else None
        return self._reply(readiness="regrouped" if said is None else "ready"), said or ()

    def _signed(self, kind: wire.Kind, body: bytes) -> bytes:
        message = wire.Message(kind, self._end_label, body, self._policy.site, self.run.state.turn)
        return wire.sign(message, self._identity)

    def _shake_hands(self, step: steps.ShakeHands, messages: Parcel) -> Parcel:
        if step.step == "hello":
            shape = digest("shape/v1", self._shape.model_dump_json())
            terms, self._session = (
                Terms(self._config.digest(), shape, run_digest(self._place.run)),
                None,
            )
            self._handshake = Handshake(self._policy.site, self._identity, self._roster, terms)
            return (self._handshake.hello,)
        handshake = _needed(self._handshake)
        if step.step != "begin":
            return (
                handshake.join(messages) if step.step == "join" else handshake.confirm(messages),
            )
        self._session = handshake.finish(messages)
        record_epoch(self.journal, self._session.epoch)
        return ()

    def _take_sums(self, cohorts: Sequence[int | None], sums: Sequence[Parcel]) -> _Result:
        known = {None, *range(len(self._config.summed_cohorts))}
        if len(set(cohorts) & known) != len(sums) or len(cohorts) != len(sums):
            raise Refusal("protocol", "The sums do not each belong to one cohort.")
        session = self._session
        taken = self.run.take_sums(session, list(zip(cohorts, sums, strict=True)))
        if taken is None:
            return self._reply(), ()
        figures = {"epsilon": self.run.epsilon(), "test": None, "test_global": None}
        reply = self._reply(taken.metrics and taken.metrics.model_copy(update=figures))
        # A round that was merged before may have had other sums than it has now.
        if not (session and taken.accepted and taken.accepted.keys() <= set(cohorts)):
            return reply, ()
        body = decision_body(self._roster, taken.accepted)
        return reply, (session.sign(wire.Kind.DECISION, self.run.state.turn, body),)

    @property
    def _end_label(self) -> bytes:
        """Stands for the epoch in an ending, which outlasts epochs but not further rounds."""
        return digest("ending/v1", self._place.run, self._config.rounds)

    def _positions(self, messages: Parcel, epoch: bytes) -> dict[str, Position]:
        def read(data: bytes) -> tuple[str, Position]:
            message = wire.receive(data, self._roster, wire.Kind.POSITION, epoch=epoch)
            return message.sender, read_position(message)

        return {
            site: each for site, each in self._valid(read, messages) if site != self._policy.site
        }

    def _valid(self, read: Callable[[bytes], _T], messages: Parcel) -> list[_T]:
        """A wrong message counts as silence, and stops nobody."""
        valid, wrong = [], None
        for message in messages:
            try:
                valid.append(read(message))
            except PeerError as error:
                wrong = error
        if wrong:
            self.run.sums.ignore(self.run.state.turn.round, wrong)
        return valid

    def _final_reply(self) -> SiteReply:
        if (results := self._file.record.results) is None:
            return self._reply()
        own = self.run.position(None)
        body = dataclasses.replace(own, phase="closed", onward="finished").body()
        return self._reply(results, ending=self._signed(wire.Kind.POSITION, body).hex())

    def _plan(self) -> dict[str, Any]:
        """The plan from the total that this site opened itself, if any, and its signature."""
        if not (plan := self._file.record.plan):
            return {}
        subject = vouchers.subject(self._config, self._place.run, plan)
        return {"plan": plan, "voucher": self._identity.sign(vouchers.LABEL, subject).hex()}

    def _finding(self) -> str | None:
        standing, turn = self._file.record.standing, Turn(self._file.record.stood_aside, 0)
        onward: Readiness = "aside" if standing == "aside" else "ready"
        body = Position(turn, onward=onward, at_fault=standing != "sound").body()
        label = finding_label(self._place.run)
        message = wire.Message(wire.Kind.POSITION, label, body, self._policy.site, turn)
        return wire.sign(message, self._identity).hex() if turn.round else None

    def _reply(self, metrics: Metrics | None = None, **fields: Any) -> SiteReply:
        run, session, attendance = self.run, self._session, None
        if metrics and self._has_dp:
            # Losses and scores have no noise. Those two follow from the noised sums alone.
            metrics = Metrics(epsilon=metrics.epsilon, rollback=metrics.rollback)
        if self._roster.allows_absence and run.role.uploads:
            left = max(0, run.role.limit(run.state) - run.state.changes)
            attendance = Attendance(
                members=run.state.last_members, changes_left=left, fewest=run.role.fewest
            )
        return SiteReply(
            round=run.state.merged,
            position=run.position(session),
            shared_parameters=run.sizes()["shared_parameters"],
            lost_rounds=len(run.state.lost),
            attendance=attendance,
            finding=self._finding(),
            failed_tag=run.sums.failed_tag,
            needs_keys=bool(session and session.halted),
            metrics=metrics if self._policy.share_metrics else None,
            **(self._plan() if self._config.needs_survey else {}),
            **fields,
        )


def _needed(value: _T | None) -> _T:
    if value is None:
        raise Refusal("protocol", "Asked for a step that is out of order.")
    return value
