"""A site as a party: each step that it can be asked to take, and all that it says in return."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch

from secure_fl.config.rehearsal import generated_data
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation import events, steps
from secure_fl.federation.amendment import check_resumable
from secure_fl.federation.codes import Refusal
from secure_fl.federation.messages import FailedTag, Metrics, SiteReply
from secure_fl.federation.pinning import (
    LOCK_PATIENCE,
    pin,
    record_epoch,
    roster_of,
)
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.transport import Parcel
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import read_bytes, write_record
from secure_fl.privacy.ledger import LedgerError
from secure_fl.protocol.epoch import Terms
from secure_fl.protocol.errors import PeerError, SumRejected
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.session import Session
from secure_fl.protocol.strikes import Strikes
from secure_fl.site.admission import admit
from secure_fl.site.budget import check_budget
from secure_fl.site.trainee import Proposal, RunPlace, Trainee, finite
from secure_fl.site.workshop import Workshop
from secure_fl.storage.home import REHEARSALS, RUNS
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.metrics import Verdict
from secure_fl.storage.run_state import SITE, SiteState
from secure_fl.update import Source

_Outcome = tuple[SiteReply, Parcel]
_T = TypeVar("_T")
_STRIKES = "strikes.json"


class Site:
    def __init__(
        self, name: str, request: steps.OpenSite, home: Path, workshop: Workshop, *, simulated: bool
    ) -> None:
        config = StudyConfig.model_validate(request.config)
        self._identity, self._policy = admit(name, config, home, simulated)
        if share := check_budget(config, self._policy, home, request.run, request.completed):
            note(home, share.sentence)
        data = generated_data(config, name) if config.rehearsal else self._policy.data
        self._name, self._config = name, _with_data(config, name, data)
        self._place = RunPlace(home, home if simulated else home / RUNS / request.run, request.run)
        if config.rehearsal and not simulated:
            # Like a simulation, it keeps a split and a ledger of its own.
            folder = home / REHEARSALS / request.run
            self._place = RunPlace(folder, folder, request.run)
        self._roster = roster_of(config, self._policy.roster)
        self._handshake: Handshake | None = None
        self._session: Session | None = None
        self._failed_tag: FailedTag | None = None
        self._place.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack, _coded():
            stack.enter_context(lock_folder(self._place.folder, LOCK_PATIENCE))
            self.journal = Recorder(self._place.folder, self._identity)
            self._pin(request, simulated)
            self._strikes = self._read_strikes()
            self._stored_strikes = self._strikes.dump()
            self._trainee = Trainee(
                self._config, self._policy, self._place, self.journal, stack, workshop
            )
            self._trainee.take_up(request.completed, request.held)
            self.journal.record(events.Opened(completed=request.completed, **self._model_size()))
            self.close = stack.pop_all().close

    def opened(self) -> SiteReply:
        return self._reply(
            roster=self._policy.roster,
            device=self._trainee.device,
            shared_parameters=self._trainee.learner.shared_parameters,
        )

    def handle(self, step: steps.SiteStep, parcels: Sequence[Parcel]) -> _Outcome:
        if isinstance(step, steps.ForRound) and not 0 <= step.round <= self._config.rounds:
            raise Refusal("protocol", f"The study has no round {step.round}.")
        self._failed_tag = None
        try:
            with _coded():
                return self._take(step, parcels)
        finally:
            self._store_strikes()

    def _take(self, step: steps.SiteStep, parcels: Sequence[Parcel]) -> _Outcome:
        messages = tuple(chain.from_iterable(parcels))
        match step:
            case steps.SayHello():
                return self._hello()
            case steps.JoinEpoch():
                return self._join(messages)
            case steps.ConfirmKeys():
                return self._confirm(messages)
            case steps.BeginEpoch():
                return self._begin(messages)
            case steps.Train():
                return self._train(step.round)
            case steps.MergeSums():
                return self._merge(step.round, step.cohorts, parcels)
            case steps.Vote():
                return self._vote(step.round)
            case steps.SignLocalUnits():
                return self._sign(step.round, messages)
            case steps.AdoptLocalUnits():
                return self._adopt(step.round, messages)
            case steps.Finish():
                return self._finish(step.round)

    def _hello(self) -> _Outcome:
        terms = Terms(self._config.digest(), self._trainee.learner.initial_digest)
        ranges, self._session = self._config.quantisation, None
        self._handshake = Handshake(
            self._name, self._identity, self._roster, terms, ranges, self._strikes
        )
        return self._reply(), (self._handshake.hello,)

    def _join(self, hellos: Parcel) -> _Outcome:
        keys = _needed(self._handshake).join(hellos)
        return self._reply(), (keys,) if keys else ()

    def _confirm(self, keys: Parcel) -> _Outcome:
        return self._reply(), (_needed(self._handshake).confirm(b"".join(keys)),)

    def _begin(self, confirmations: Parcel) -> _Outcome:
        self._session, self._handshake = _needed(self._handshake).finish(confirmations), None
        record_epoch(self.journal, self._session.epoch)
        return self._reply(), ()

    def _train(self, round_: int) -> _Outcome:
        session, trainee = _needed(self._session), self._trainee
        trained = trainee.train(round_)
        if trained is None:
            # Its peers could predict an untrained update, which would then hide nobody in the sum.
            return self._reply(), ()
        upload: Parcel = ()
        if (
            self._config.merge_rule.uploads
            and session.can_upload
            and self._config.site(self._name).trains
        ):
            with trainee.timed("encrypt"):
                upload = tuple(session.upload(round_, trainee.learner.layout, trained.update))
        return self._reply(), upload

    def _merge(self, round_: int, cohorts: Sequence[int], sums: Sequence[Parcel]) -> _Outcome:
        session, trainee = _needed(self._session), self._trainee
        with trainee.timed("decrypt"):
            pairs = zip(cohorts, sums, strict=True)
            opened = [self._open_sum(round_, cohort, parts) for cohort, parts in pairs]
        sources = [each for each in opened if isinstance(each, Source)]
        metrics = trainee.merge(round_, sources, [v for v in opened if isinstance(v, Verdict)])
        accepted = {verdict.cohort: verdict.accepted for verdict in metrics.decisions}
        skipped = tuple(c for c in range(len(self._config.summed_cohorts)) if c not in cohorts)
        self.journal.record(events.RoundMerged(round=round_, accepted=accepted, skipped=skipped))
        shared = Metrics(
            loss=metrics.loss,
            validation_score=metrics.validation_score,
            epsilon=metrics.epsilon,
            rollback=metrics.rollback,
        )
        wants_vote = trainee.learner.wants_vote(round_) and session.can_vote
        decision = (session.decide(round_, accepted),) if accepted else ()
        return self._reply(shared, wants_vote=wants_vote), decision

    def _open_sum(self, round_: int, cohort: int, parts: Parcel) -> Source | Verdict | None:
        """The cohort's mean, or why it is rejected unseen; None if there is nothing to judge."""
        session = _needed(self._session)
        if session.can_open(cohort):
            try:
                return session.open_sum(round_, self._trainee.learner.layout, cohort, parts)
            except PeerError as error:
                return Verdict(cohort=cohort, accepted=False, reason=self._refuse(round_, error))
        banned = self._strikes.banned(self._roster.cohorts[cohort])
        return Verdict(cohort=cohort, accepted=False, reason="banned") if banned else None

    def _refuse(self, round_: int, error: PeerError) -> str:
        # First of all: the time that the rest of the step takes shows that a sum was rejected.
        self._store_strikes()
        note(self._place.home, str(error))
        if not isinstance(error, SumRejected):
            self.journal.record(events.Refused(round=round_, site=error.site, reason=str(error)))
            return "invalid_sum"
        self._failed_tag = FailedTag(cohort=error.cohort, banned=error.banned)
        self.journal.record(events.TagFailed(round=round_, **self._failed_tag.model_dump()))
        return "failed_tag"

    def _vote(self, round_: int) -> _Outcome:
        self._expect_vote(round_)
        votes = self._trainee.learner.votes()
        return self._reply(), tuple(_needed(self._session).vote(round_, votes))

    def _sign(self, round_: int, parts: Parcel) -> _Outcome:
        self._expect_vote(round_)
        session = _needed(self._session)
        try:
            totals = session.open_votes(round_, parts)
        except PeerError as error:
            self._refuse(round_, error)
            return self._reply(), ()
        mask = self._trainee.learner.mask_from(totals, len(self._roster.sites))
        signature = session.sign_mask(round_, mask)
        # Stored before it leaves: once the others hold the signature, they may adopt the units.
        self._trainee.propose(Proposal(mask, signature))
        return self._reply(signed=True), (signature,)

    def _expect_vote(self, round_: int) -> None:
        if self._trainee.round != round_ or not self._trainee.learner.wants_vote(round_):
            raise Refusal("protocol", f"The study holds no vote in round {round_}.")

    def _adopt(self, round_: int, signatures: Parcel) -> _Outcome:
        proposal = _needed(self._trainee.proposal)
        try:
            _needed(self._session).check_mask(proposal.signature, signatures)
        except PeerError as error:
            self._refuse(round_, error)
        else:
            self._trainee.adopt(proposal)
            units = {"units": proposal.mask.size, "local_units": int(proposal.mask.sum())}
            self.journal.record(
                events.LocalUnitsAdopted(round=round_, **units, **self._model_size())
            )
        return self._reply(), ()

    def _finish(self, round_: int) -> _Outcome:
        trainee = self._trainee
        shared = Metrics(test=trainee.finish(round_), epsilon=finite(trainee.epsilon()))
        self.journal.record(events.Finished(round=trainee.round))
        return self._reply(shared, shared_parameters=trainee.learner.shared_parameters), ()

    def _reply(self, metrics: Metrics | None = None, **fields: Any) -> SiteReply:
        return SiteReply(
            round=self._trainee.round,
            capped=self._trainee.capped,
            awaits_local_units=self._trainee.proposal is not None,
            failed_tag=self._failed_tag,
            metrics=metrics if self._policy.share_metrics else None,
            **fields,
        )

    def _model_size(self) -> dict[str, int]:
        layout = self._trainee.learner.layout
        return {"shared_parameters": layout.weights, "moments": layout.moments}

    def _pin(self, request: steps.OpenSite, simulated: bool) -> None:
        """Whatever the driver says, a run goes on only under the settings that it began with."""
        folder, before = self._place.folder, self.journal.last(events.Pinned)
        if request.held and not before:
            raise Refusal("damaged", f"{folder} lacks this run's journal. Restore it.")
        if before:
            try:
                check_resumable(before.config, self._config)
            except ConfigError as error:
                raise Refusal("changed", str(error)) from None
        terms = self._policy.model_dump(exclude={"version", "site", "data", "roster", "cohorts"})
        pin(
            self.journal,
            self._name,
            request.run,
            self._config,
            self._policy.roster,
            simulated=simulated,
            policy=terms,
        )
        home = os.path.relpath(self._place.home, folder)
        state = SiteState(site=self._name, run=request.run, home=home, config=self._config)
        write_record(folder / SITE, state)

    def _read_strikes(self) -> Strikes:
        path = self._place.folder / _STRIKES
        if path.exists() or self.journal.last(events.TagFailed):
            return Strikes.load(read_bytes(path))
        return Strikes()

    def _store_strikes(self) -> None:
        """Write the strikes if they changed. Restoring a checkpoint never undoes one."""
        if (strikes := self._strikes.dump()) != self._stored_strikes:
            write_atomically(self._place.folder / _STRIKES, strikes)
            self._stored_strikes = strikes


def _with_data(config: StudyConfig, name: str, data: str) -> StudyConfig:
    sites = [s.model_copy(update={"data": data}) if s.name == name else s for s in config.sites]
    return config.model_copy(update={"sites": tuple(sites)})


def _needed(value: _T | None) -> _T:
    if value is None:
        raise Refusal("protocol", "Asked for a step that is out of order.")
    return value


@contextlib.contextmanager
def _coded() -> Iterator[None]:
    """Give codes to the errors whose types the host cannot import without loading torch."""
    try:
        yield
    except LedgerError as error:
        raise Refusal("ledger", str(error)) from error
    except torch.OutOfMemoryError as error:
        raise Refusal("memory", str(error)) from error
