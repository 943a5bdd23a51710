"""The aggregator as a party: it relays, adds and records. Its one key only signs its journal."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Refusal
from secure_fl.federation.messages import AggregatorReply, Ask, OpenAggregator
from secure_fl.federation.pinning import LOCK_PATIENCE, pin, record_epoch, roster_of
from secure_fl.federation.transport import Parcel
from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.errors import PeerError
from secure_fl.storage.home import IDENTITY, create_identity, load_identity
from secure_fl.storage.journal import Journal
from secure_fl.storage.lock import lock_folder

REJECTIONS_IN_A_ROW = 3

_Outcome = tuple[AggregatorReply, Parcel]
_OK = AggregatorReply()


class _Signatures(Versioned):
    """Every site's signature of the agreed mask, kept for sites that have yet to adopt it."""

    messages: tuple[str, ...]


class AggregatorParty:
    def __init__(self, request: OpenAggregator, folder: Path) -> None:
        self._config = StudyConfig.model_validate(request.config)
        self._roster = roster_of(self._config, request.roster)
        self._signatures = folder / "mask.json"
        self._current: Aggregator | None = None
        self._sums: Mapping[int, Sequence[bytes]] = {}
        self._rejections: Counter[int] = Counter()
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_folder(folder, LOCK_PATIENCE))
            if not (folder / IDENTITY).exists():
                create_identity(folder)
            self.journal = Journal(folder, load_identity(folder))
            pin(self.journal, "aggregator", request.run, self._config, request.roster)
            self.journal.record("opened", completed=request.completed)
            self.close = stack.pop_all().close

    def opened(self) -> AggregatorReply:
        return _OK

    def handle(self, ask: Ask, parcels: Sequence[Parcel]) -> _Outcome:
        steps: dict[str, Callable[[Ask, Parcel], _Outcome]] = {
            "epoch": self._open_epoch,
            "relay": lambda ask, messages: (_OK, messages),
            "start_round": self._start_round,
            "add": self._add,
            "close_round": self._close_round,
            "sum": lambda ask, _: (_OK, tuple(self._sums[ask.cohorts[0]])),
            "decisions": self._decisions,
            "vote_sum": self._vote_sum,
            "keep_signatures": self._keep_signatures,
            "signatures": self._give_signatures,
            "end": self._end,
        }
        return steps[ask.step](ask, tuple(chain.from_iterable(parcels)))

    @property
    def _aggregator(self) -> Aggregator:
        if self._current is None:
            raise Refusal("not_open")
        return self._current

    def _open_epoch(self, ask: Ask, hellos: Parcel) -> _Outcome:
        self._current = Aggregator(self._roster, self._config.digest(), hellos)
        record_epoch(self.journal, self._current.epoch)
        return _OK, hellos

    def _start_round(self, ask: Ask, _: Parcel) -> _Outcome:
        self._sums = {}
        self._aggregator.begin(ask.round)
        return _OK, ()

    def _add(self, ask: Ask, parts: Parcel) -> _Outcome:
        for part in parts:
            try:
                self._aggregator.add(part)
            except PeerError as error:
                self._record_refusal(ask, error)
        return _OK, ()

    def _close_round(self, ask: Ask, _: Parcel) -> _Outcome:
        self._sums = self._aggregator.sums()
        summed = sorted(self._sums)
        absent = [site for site in self._roster.sites if site not in self._aggregator.epoch.sites]
        self.journal.record(
            "sums",
            round=ask.round,
            summed=summed,
            skipped=[c for c in range(len(self._roster.cohorts)) if c not in summed],
            missing=[*absent, *self._aggregator.missing()],
        )
        return AggregatorReply(cohorts=tuple(summed)), ()

    def _decisions(self, ask: Ask, messages: Parcel) -> _Outcome:
        decisions: dict[str, dict[int, bool]] = {}
        for message in messages:
            try:
                decision = self._aggregator.decision(message)
            except PeerError as error:
                self._record_refusal(ask, error)
            else:
                decisions[decision.site] = dict(decision.accepted)
        self.journal.record("decisions", round=ask.round, accepted=decisions)
        rejected = self._keep_being_rejected(list(decisions.values()))
        for cohort in rejected:
            self.journal.record("keeps_rejected", round=ask.round, cohort=cohort)
        return AggregatorReply(decisions=decisions, cohorts=rejected), ()

    def _keep_being_rejected(self, decisions: Sequence[Mapping[int, bool]]) -> tuple[int, ...]:
        """The cohorts that half or more of their judges have now rejected several times running."""
        judged = sorted({cohort for bits in decisions for cohort in bits})
        for cohort in judged:
            verdicts = [bits[cohort] for bits in decisions if cohort in bits]
            rejected = 2 * sum(verdicts) <= len(verdicts)
            self._rejections[cohort] = self._rejections[cohort] + 1 if rejected else 0
        return tuple(c for c in judged if self._rejections[c] == REJECTIONS_IN_A_ROW)

    def _vote_sum(self, ask: Ask, _: Parcel) -> _Outcome:
        parts = self._aggregator.vote_sum()
        return AggregatorReply(whole=parts is not None), tuple(parts or ())

    def _keep_signatures(self, ask: Ask, messages: Parcel) -> _Outcome:
        write_record(self._signatures, _Signatures(messages=tuple(m.hex() for m in messages)))
        self.journal.record("mask_signed", round=ask.round)
        return _OK, ()

    def _give_signatures(self, ask: Ask, _: Parcel) -> _Outcome:
        return _OK, tuple(map(bytes.fromhex, read_record(self._signatures, _Signatures).messages))

    def _end(self, ask: Ask, _: Parcel) -> _Outcome:
        self.journal.record("finished", round=ask.round)
        return _OK, ()

    def _record_refusal(self, ask: Ask, error: PeerError) -> None:
        self.journal.record("refused", round=ask.round, site=error.site, reason=str(error))
