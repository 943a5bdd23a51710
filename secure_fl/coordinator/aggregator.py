"""The aggregator as a party: it relays, adds and records. Its one key only signs its journal."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.released import agreed_figures, store_model
from secure_fl.federation import aggregator_steps as steps
from secure_fl.federation import events
from secure_fl.federation.aggregator_events import Decisions, KeepsBeingRejected, Sums
from secure_fl.federation.aggregator_steps import AggregatorReply
from secure_fl.federation.codes import Refusal
from secure_fl.federation.pinned import pin
from secure_fl.federation.pinning import LOCK_PATIENCE, record_epoch, roster_of
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.steps import Parcel
from secure_fl.liveness import note_progress
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.decisions import read_decision
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.position import START, Standing, finding_label, read_position
from secure_fl.protocol.wire import Kind, receive
from secure_fl.storage.home import IDENTITY, load_identity
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.new_identity import create_identity
from secure_fl.storage.run_state import AGGREGATOR_FOLDER

REJECTIONS_IN_A_ROW = 3

_Result = tuple[AggregatorReply, Parcel]
_OK = AggregatorReply()


def aggregator_in(
    out: Path, deployment: str | None = None
) -> Callable[[steps.OpenAggregator], "AggregatorParty"]:
    """How a `Host` opens the aggregator of the run in `out`."""
    return functools.partial(AggregatorParty, folder=out / AGGREGATOR_FOLDER, deployment=deployment)


class AggregatorParty:
    def __init__(self, request: steps.OpenAggregator, folder: Path, deployment: str | None) -> None:
        self._config = StudyConfig.model_validate(request.config)
        self._roster = roster_of(self._config, request.roster)
        self._turn, self._folder, self._label = START, folder, finding_label(request.run)
        self._current: Aggregator | None = None
        self._sums: Mapping[int | None, Sequence[bytes]] = {}
        self._findings: dict[str, str] = {}
        self._rejections: Counter[int] = Counter()
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_folder(folder, LOCK_PATIENCE))
            if not (folder / IDENTITY).exists():
                create_identity(folder)
            self.journal = Recorder(folder, load_identity(folder))
            pin(
                self.journal,
                "aggregator",
                request.run,
                self._config,
                request.roster,
                deployment=deployment,
            )
            self.journal.record(events.Opened(completed=request.completed))
            self.close = stack.pop_all().close

    def opened(self) -> AggregatorReply:
        return _OK

    def handle(self, step: steps.AggregatorStep, parcels: Sequence[Parcel]) -> _Result:
        # Not gathered, so that only one part of an upload is in memory at a time.
        messages = chain.from_iterable(parcels)
        match step:
            case steps.OpenEpoch():
                return self._open_epoch(tuple(messages))
            case steps.Relay():
                return _OK, tuple(messages)
            case steps.StartTurn():
                self._sums, self._turn = {}, step.turn
                self._aggregator.begin(step.turn)
            case steps.Add():
                self._add(messages)
            case steps.CloseTurn():
                return self._close_turn()
            case steps.GiveSum():
                return _OK, tuple(self._sums[step.cohort])
            case steps.RecordDecisions():
                return self._decisions(messages)
            case steps.TakeRelease(model=model):
                take = store_model if model else agreed_figures
                released = take(self._roster, messages, self._folder, self._record_refusal)
                return AggregatorReply(released=released), ()
            case steps.RecordFindings():
                self._record_findings(step.findings)
            case steps.EndRun():
                self.journal.record(events.Finished(round=step.round))
        return _OK, ()

    @property
    def _aggregator(self) -> Aggregator:
        if self._current is None:
            raise Refusal("not_open")
        return self._current

    def _open_epoch(self, hellos: Parcel) -> _Result:
        self._current = Aggregator(self._roster, self._config.digest(), hellos)
        record_epoch(self.journal, self._current.epoch)
        return _OK, hellos

    def _add(self, parts: Iterable[bytes]) -> None:
        for part in parts:
            try:
                self._aggregator.add(part)
            except PeerError as error:
                self._record_refusal(error)
            note_progress()

    def _close_turn(self) -> _Result:
        self._sums, epoch = self._aggregator.sums(), self._aggregator.epoch
        if self._turn.slot == 0 and self._config.merge_rule.uploads:
            summed = tuple(cohort for cohort in self._sums if cohort is not None)
            absent = [site for site in self._roster.sites if site not in epoch.sites]
            line = Sums(
                round=self._turn.round,
                summed=summed,
                skipped=tuple(
                    c for c in range(len(self._config.summed_cohorts)) if c not in summed
                ),
                missing=(
                    *absent,
                    *(s for s in self._aggregator.missing() if self._config.site(s).trains),
                ),
                members={cohort: epoch.members(cohort) for cohort in summed},
            )
            self.journal.record(line)
        return AggregatorReply(cohorts=tuple(self._sums)), ()

    def _decisions(self, messages: Iterable[bytes]) -> _Result:
        round_, decisions = self._turn.round, dict[str, dict[int, bool]]()
        for message in messages:
            try:
                decision = read_decision(self._roster, message, self._aggregator.epoch.id)
            except PeerError as error:
                self._record_refusal(error)
            else:
                decisions |= {decision.site: decision.accepted} if decision.round == round_ else {}
        self.journal.record(Decisions(round=round_, accepted=decisions))
        rejected = self._keep_being_rejected(list(decisions.values()))
        for cohort in rejected:
            self.journal.record(KeepsBeingRejected(round=round_, cohort=cohort))
        return AggregatorReply(decisions=decisions, cohorts=rejected), ()

    def _record_findings(self, findings: Iterable[str]) -> None:
        for finding in findings:
            try:
                data = bytes.fromhex(finding)
                message = receive(data, self._roster, Kind.POSITION, epoch=self._label)
                said = read_position(message)
            except PeerError as error:
                self._record_refusal(error)
                continue
            standing: Standing = "aside" if said.onward == "aside" else "overruled"
            line = events.LabelsChecked(
                round=said.turn.round,
                standing=standing if said.at_fault else "sound",
                site=message.sender,
            )
            if self._findings.get(message.sender) != finding:
                self._findings[message.sender] = finding
                self.journal.record(line)

    def _keep_being_rejected(self, decisions: Sequence[Mapping[int, bool]]) -> tuple[int, ...]:
        """The cohorts that half or more of their judges have now rejected several times running."""
        judged = sorted({cohort for bits in decisions for cohort in bits})
        for cohort in judged:
            verdicts = [bits[cohort] for bits in decisions if cohort in bits]
            rejected = 2 * sum(verdicts) <= len(verdicts)
            self._rejections[cohort] = self._rejections[cohort] + 1 if rejected else 0
        return tuple(c for c in judged if self._rejections[c] == REJECTIONS_IN_A_ROW)

    def _record_refusal(self, error: PeerError) -> None:
        line = events.Refused(round=self._turn.round, site=error.site, reason=str(error))
        self.journal.record(line)
