"""A site as a party: each step that it can be asked to take, and all that it says in return."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from secure_fl.config.study import StudyConfig
from secure_fl.federation import events, steps
from secure_fl.federation.codes import Refusal
from secure_fl.federation.messages import Attendance, Metrics, SiteReply
from secure_fl.federation.pinning import LOCK_PATIENCE, record_epoch, roster_of
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.transport import Parcel
from secure_fl.gate.admission import admit, journalling_refusal, with_own_paths
from secure_fl.gate.budget import check_budget
from secure_fl.gate.extension import is_final
from secure_fl.gate.member import Member
from secure_fl.gate.resume import take_up_run
from secure_fl.gate.rules import Rules
from secure_fl.jobs.factories import Workshop
from secure_fl.jobs.training import Proposal, Trainee, finite
from secure_fl.privacy.ledger import LedgerError
from secure_fl.protocol.epoch import Terms, run_digest
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.session import Session
from secure_fl.storage.home import REHEARSALS, RUNS
from secure_fl.storage.lock import LOCK, lock_folder
from secure_fl.storage.run_state import RunPlace

_Result = tuple[SiteReply, Parcel]
_T = TypeVar("_T")


class Site:
    """`deployment` names the command that runs it, for the journal."""

    def __init__(
        self,
        name: str,
        request: steps.OpenSite,
        home: Path,
        workshop: Workshop,
        *,
        simulated: bool,
        deployment: str | None = None,
    ) -> None:
        self._handshake: Handshake | None = None
        self._session: Session | None = None
        with journalling_refusal(name, request, home), contextlib.ExitStack() as stack, _coded():
            self._admit(name, request, home, simulated)
            place, policy = self._place, self._policy
            place.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(lock_folder(place.folder, LOCK_PATIENCE))
            with _removed_on_failure(place.folder):
                self.journal = Recorder(place.folder, self._identity)
                record = take_up_run(
                    self._config, policy, request, place, self.journal, simulated, deployment
                )
                self._rules = Rules(self._config, policy, place.folder, record)
                self._trainee = Trainee(
                    self._config, policy, place, self.journal, stack, workshop, record.salt
                )
                self._trainee.take_up(request.held)
                self._member = Member(self._rules, self._trainee, place.home, self.journal)
            self.journal.record(events.Opened(completed=request.completed, **self._model_size()))
            self.close = stack.pop_all().close

    def _admit(self, name: str, request: steps.OpenSite, home: Path, simulated: bool) -> None:
        """Decide on the job from the policy alone, before any data is read or folder made."""
        try:
            config = StudyConfig.model_validate(request.config)
        except ValidationError:
            raise Refusal(
                "config", "The job's configuration is not valid in this release."
            ) from None
        self._identity, self._policy = admit(name, config, home, simulated, request.run)
        if share := check_budget(config, self._policy, home, request.run, request.completed):
            note(home, share.sentence)
        self._name, self._config = name, with_own_paths(config, self._policy)
        self._place = RunPlace(home, home if simulated else home / RUNS / request.run, request.run)
        if config.rehearsal and not simulated:
            # Like a simulation, it keeps a split and a ledger of its own.
            folder = home / REHEARSALS / request.run
            self._place = RunPlace(folder, folder, request.run)
        self._roster = roster_of(config, self._policy.roster)

    def opened(self) -> SiteReply:
        return self._reply(
            roster=self._policy.roster,
            device=self._trainee.device,
            shared_parameters=self._trainee.learner.shared_parameters,
        )

    def handle(self, step: steps.SiteStep, parcels: Sequence[Parcel]) -> _Result:
        if isinstance(step, steps.ForRound):
            first = 0 if isinstance(step, steps.Finish) else 1
            if not first <= step.round <= self._config.rounds:
                raise Refusal("protocol", f"The study has no round {step.round}.")
        self._member.sums.failed_tag = None
        with _coded():
            if is_final(self.journal) and isinstance(step, steps.ForRound):
                return self._when_finished(step)
            return self._take(step, parcels)

    def _take(self, step: steps.SiteStep, parcels: Sequence[Parcel]) -> _Result:
        messages, member = tuple(chain.from_iterable(parcels)), self._member
        match step:
            case steps.SayHello():
                return self._hello()
            case steps.JoinEpoch():
                keys = _needed(self._handshake).join(messages)
                return self._reply(), (keys,) if keys else ()
            case steps.ConfirmKeys():
                return self._reply(), (_needed(self._handshake).confirm(b"".join(messages)),)
            case steps.BeginEpoch():
                return self._begin(messages)
            case steps.StatePosition():
                readiness, position = member.position(_needed(self._session), step.round)
                return self._reply(readiness=readiness), position
            case steps.Train():
                readiness, upload = member.upload(_needed(self._session), step.round, messages)
                return self._reply(readiness=readiness), upload
            case steps.MergeSums():
                return self._merge(step.round, step.cohorts, parcels)
            case steps.Vote():
                return self._vote(step.round)
            case steps.SignLocalUnits():
                return self._sign(step.round, messages)
            case steps.AdoptLocalUnits():
                return self._adopt(step.round, messages)
            case steps.Endorse():
                member.endorse(_needed(self._session), step.round, messages)
                return self._reply(), ()
            case steps.Finish():
                return self._finish(step)

    def _when_finished(self, step: steps.ForRound) -> _Result:
        """Say again what it has said, for a driver that died before it had heard."""
        if isinstance(step, steps.StatePosition) and self._trainee.capped:
            return self._reply(readiness="capped"), ()
        if not isinstance(step, steps.Finish) or step.round < self._trainee.round:
            raise Refusal("finished")
        if not self._trainee.exported:
            # Finishing may have tailored the model in memory.
            self._trainee.restore(self._trainee.round)
            return self._finish(step)
        said = self.journal.last(events.Shared)
        return self._final_reply(said.test if said else {})

    def _hello(self) -> _Result:
        initial, run = self._trainee.learner.initial_digest, run_digest(self._place.run)
        terms, self._session = Terms(self._config.digest(), initial, run), None
        ranges, strikes = self._config.quantisation, self._member.sums.strikes
        self._handshake = Handshake(
            self._name, self._identity, self._roster, terms, ranges, strikes
        )
        return self._reply(), (self._handshake.hello,)

    def _begin(self, confirmations: Parcel) -> _Result:
        self._session, self._handshake = _needed(self._handshake).finish(confirmations), None
        record_epoch(self.journal, self._session.epoch)
        return self._reply(), ()

    def _merge(self, round_: int, cohorts: Sequence[int], sums: Sequence[Parcel]) -> _Result:
        session, known = _needed(self._session), range(len(self._config.summed_cohorts))
        if len(set(cohorts) & set(known)) != len(sums) or len(cohorts) != len(sums):
            raise Refusal("protocol", "The sums do not each belong to one cohort.")
        metrics = self._member.merge(session, round_, list(zip(cohorts, sums, strict=True)))
        if metrics is None:
            return self._reply(), ()
        shared = Metrics(
            loss=metrics.loss,
            validation_score=metrics.validation_score,
            epsilon=metrics.epsilon,
            rollback=metrics.rollback,
        )
        wants_vote = self._trainee.learner.wants_vote(round_) and session.can_vote
        accepted = {verdict.cohort: verdict.accepted for verdict in metrics.decisions}
        # A round that was merged before may have had other sums than it has now.
        judged = bool(accepted) and accepted.keys() <= set(cohorts)
        decision = (session.decide(round_, accepted),) if judged else ()
        return self._reply(shared, wants_vote=wants_vote), decision

    def _vote(self, round_: int) -> _Result:
        self._expect_vote(round_)
        session = _needed(self._session)
        if not self._rules.may_vote(round_, session.epoch.sites):
            return self._reply(), ()
        return self._reply(), tuple(session.vote(round_, self._trainee.learner.votes()))

    def _sign(self, round_: int, parts: Parcel) -> _Result:
        self._expect_vote(round_)
        session = _needed(self._session)
        totals = self._member.sums.open_votes(session, round_, parts)
        if totals is None:
            return self._reply(), ()
        local = self._trainee.learner.elected(totals, len(self._roster.sites))
        signature = session.sign_local_units(round_, local)
        # Stored before it leaves: once the others hold the signature, they may adopt the units.
        self._trainee.propose(Proposal(local, signature))
        return self._reply(signed=True), (signature,)

    def _expect_vote(self, round_: int) -> None:
        trainee = self._trainee
        current = trainee.round == round_ == self._rules.record.round
        if not (current and trainee.learner.wants_vote(round_)):
            raise Refusal("protocol", f"The study holds no vote in round {round_}.")

    def _adopt(self, round_: int, signatures: Parcel) -> _Result:
        proposal = _needed(self._trainee.proposal)
        if round_ <= self._trainee.stored_round:
            # That round's update is stored with every unit, and stays as it is.
            return self._reply(), ()
        try:
            _needed(self._session).check_local_units(proposal.signature, signatures)
        except PeerError as error:
            self._member.sums.refuse(round_, error)
        else:
            self._trainee.adopt(proposal)
            units: dict[str, Any] = {
                "units": proposal.local.size,
                "local_units": int(proposal.local.sum()),
            }
            adopted = events.LocalUnitsAdopted(round=round_, **units, **self._model_size())
            self.journal.record(adopted)
        return self._reply(), ()

    def _finish(self, step: steps.Finish) -> _Result:
        trainee, round_ = self._trainee, step.round
        if round_ < max(trainee.round, trainee.stored_round):
            raise Refusal("protocol", f"Asked to finish at round {round_}, behind its last upload.")
        scores = trainee.finish() | trainee.finish_global(step.endorsed)
        planned = {"planned": self._config.rounds} if self.journal.last(events.Extended) else {}
        self.journal.record(events.Finished.model_validate({"round": trainee.round, **planned}))
        # The test patients of a split that is not stored may yet become training patients.
        return self._final_reply({} if trainee.idle else scores)

    def _final_reply(self, scores: dict[str, Any]) -> _Result:
        trainee = self._trainee
        shared = Metrics(test=scores, epsilon=finite(trainee.epsilon()))
        return self._reply(shared, shared_parameters=trainee.learner.shared_parameters), ()

    def _reply(self, metrics: Metrics | None = None, **fields: Any) -> SiteReply:
        rules, attendance = self._rules, None
        if self._roster.allows_absence and rules.uploads:
            attendance = Attendance(
                round=rules.record.round,
                members=rules.record.last_members,
                changes_left=rules.changes_left,
                fewest=rules.fewest,
            )
        return SiteReply(
            round=self._trainee.round,
            lost_rounds=len(rules.record.lost),
            attendance=attendance,
            endorsed=self._trainee.global_model.endorsed,
            awaits_local_units=self._trainee.proposal is not None,
            failed_tag=self._member.sums.failed_tag,
            metrics=metrics if self._policy.share_metrics else None,
            **fields,
        )

    def _model_size(self) -> dict[str, Any]:
        layout = self._trainee.learner.layout
        return {"shared_parameters": layout.weights, "moments": layout.moments}


def _needed(value: _T | None) -> _T:
    if value is None:
        raise Refusal("protocol", "Asked for a step that is out of order.")
    return value


@contextlib.contextmanager
def _removed_on_failure(folder: Path) -> Iterator[None]:
    """A job that is refused before it has begun leaves no run behind. `folder` is locked."""
    empty = all(path.name == LOCK for path in folder.iterdir())
    try:
        yield
    except Exception:
        if empty:
            shutil.rmtree(folder, ignore_errors=True)
        raise


@contextlib.contextmanager
def _coded() -> Iterator[None]:
    """Give a code to the ledger's errors, which the host does not know."""
    try:
        yield
    except LedgerError as error:
        raise Refusal("ledger", str(error)) from error
