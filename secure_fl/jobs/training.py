"""A site's model from round to round: training, the privacy budget and checkpoints.

It never goes back behind its last update. `Rules` decides whether a round may be trained at all.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig
from secure_fl.data.caveats import SUMMARY_KEY
from secure_fl.data.layouts.split import FILE_NAME as SPLIT
from secure_fl.federation import events
from secure_fl.federation.codes import Refusal
from secure_fl.federation.dp_events import DpPlan, Spent
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.steps import Endorsed
from secure_fl.jobs.data_record import recorded
from secure_fl.jobs.device import choose_device
from secure_fl.jobs.factories import Workshop
from secure_fl.jobs.finish import export_global, remove_global
from secure_fl.jobs.global_model import GlobalModel
from secure_fl.jobs.stored_update import (
    UPDATE,
    StoredUpdate,
    read_update,
    require_room,
    with_mapped_weights,
    write_update,
)
from secure_fl.privacy.ledger import read_ledger
from secure_fl.screening.history import KEEPS_REJECTING, REJECTING_ROUNDS
from secure_fl.storage.checkpoints import Checkpoint, Checkpoints, mapped
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS
from secure_fl.storage.metrics import MetricsLog, RoundMetrics, Verdict, read_metrics
from secure_fl.storage.policy import Policy
from secure_fl.storage.run_state import RunPlace
from secure_fl.training.private import open_privacy
from secure_fl.training.records import LearnerState, Trained
from secure_fl.update import Source

_PROPOSED_UNITS = "(proposed mask)"


@dataclass(frozen=True, eq=False)
class Proposal:
    """Local units that this site has signed, but has not yet seen everyone else sign."""

    local: NDArray[np.bool_]
    signature: bytes
    """The whole message, which still says what was agreed once the roster has been amended."""


def _require_split(home: Path) -> None:
    """Refuse to make a new split once the ledger holds a charge."""
    if not (home / SPLIT).exists():
        spent = read_ledger(home / LEDGER_FOLDER, home / LEDGER_WITNESS)
        if spent and spent.entries:
            raise Refusal(
                "ledger",
                f"{home / SPLIT} is lost. A new split could make training patients validation "
                "patients, whom the ledger's epsilon does not cover. Restore it.",
            )


class Trainee:
    """Locks and files are registered with `stack`, which the site closes."""

    def __init__(
        self,
        config: StudyConfig,
        policy: Policy,
        place: RunPlace,
        journal: Recorder,
        stack: contextlib.ExitStack,
        workshop: Workshop,
        salt: int,
    ) -> None:
        self._config, self._place, self._journal = config, place, journal
        site = config.site(policy.site)
        self.device = choose_device(
            config.resources_at(site.name).wanted_device,
            lambda text: note(place.home, f"Warning: {text}"),
        )
        self._metrics = MetricsLog(place.folder, config.tensorboard)
        stack.callback(self._metrics.close)
        self._workshop = workshop
        _require_split(place.home)
        data = workshop.load(config, site, place.home)
        data = recorded(data, place.home, place.folder, journal, bool(config.dp_at(site.name)))
        self._caveats = {SUMMARY_KEY: list(data.caveats)} if data.caveats else {}
        self._privacy = open_privacy(
            config,
            site,
            data,
            place.home / LEDGER_FOLDER,
            cap=policy.epsilon_cap,
            cap_delta=policy.delta_cap,
            run=place.run,
            witness=place.home / LEDGER_WITNESS,
            extended_after=extended.round if (extended := journal.last(events.Extended)) else 0,
        )
        if self._privacy:
            stack.callback(self._privacy.close)
        self.learner = workshop.learner(
            config, site, data, device=self.device, privacy=self._privacy, salt=salt
        )
        self._checkpoints = Checkpoints(place.folder)
        self.global_model = GlobalModel(config, place.folder)
        self._keep_split: Callable[[], None] | None = data.keep_split
        self._stored: StoredUpdate | None = None
        self._cpu_seconds: dict[str, float] = {}
        self._affordable: bool | None = None
        self.summed_cohorts = len(config.summed_cohorts)
        self.round = 0
        """The last round that it has merged."""
        self.proposal: Proposal | None = None

    @property
    def stored_round(self) -> int:
        """The round of the update that it holds; 0 if none."""
        return self._stored.round if self._stored else 0

    @property
    def idle(self) -> bool:
        """Whether it is meant to train and never has. Its split then binds no later study."""
        return self.learner.site.trains and not (self.round or self.stored_round)

    @property
    def exported(self) -> bool:
        return (self._place.folder / "model").is_dir()

    @property
    def capped(self) -> bool:
        """Whether the privacy budget rules out a further round."""
        if self._affordable is None:
            self._affordable = not self._privacy or self._privacy.can_afford_round()
            if not self._affordable:
                self._journal.record(events.Capped(round=self.round))
                note(self._place.home, "The privacy budget is spent: this site trains no further.")
        return not self._affordable

    def take_up(self, held: int) -> None:
        """Go on from the newest state on disk. The driver says that it merged round `held`."""
        self._take_up_ledger()
        folder, rounds = self._place.folder, self._checkpoints.rounds()
        self._stored, trained_state = read_update(folder) or (None, None)
        if (line := self._journal.last(events.UpdateStored)) and line.round > self.stored_round:
            raise Refusal("damaged", f"{folder} lacks the {UPDATE} of round {line.round}.")
        if not (rounds or held or self._stored):
            self._save()
            return
        if max(rounds, default=-1) < held:
            raise Refusal("damaged", f"{folder} lacks the checkpoint of round {held}.")
        self.restore(rounds[-1])
        if self._stored and trained_state and self._stored.round > self.round:
            self.learner.restore(trained_state)
            self.learner.resume(self._stored.trained.update)
        self._rest()

    def unstored_charges(self) -> list[int]:
        """The rounds since its last update that this run was charged for."""
        later = range(max(self.round, self.stored_round) + 1, self._config.rounds + 1)
        return list(filter(self._privacy.charged, later)) if self._privacy else []

    def epsilon(self) -> float | None:
        return self._privacy.epsilon() if self._privacy else None

    def require_room(self, round_: int) -> None:
        """Check for disk space: under DP, an unstored update wastes the whole cohort's round."""
        if self._privacy and round_ > self.stored_round:
            require_room(self._place.folder)

    def train(self, round_: int) -> StoredUpdate:
        """The round's update: the stored one if there is one, or else a new one, now stored."""
        if self._stored and self._stored.round == round_:
            return self._stored
        self._close_round()
        self._fix_split()
        self._cpu_seconds, self._affordable = {}, None
        with self.timed("train"):
            trained = self.learner.train(round_)
        stored = StoredUpdate(round_, self.learner.layout, trained)
        write_update(self._place.folder, stored, self.learner.state(copy=False))
        self._stored = stored
        self._rest()
        self._record_spending(round_)
        if trained.rollback:
            self._journal.record(events.Rollback(round=round_, reason=trained.rollback))
            note(self._place.home, f"Round {round_}: training was undone ({trained.rollback}).")
        return self._stored

    def merge(
        self,
        round_: int,
        sources: Sequence[Source] = (),
        unopened: Sequence[Verdict] = (),
        summed: Collection[int] = (),
    ) -> RoundMetrics | None:
        """Screen, merge and store a trained round, once. Asked again, it only says how that went.

        Returns None for a round that it has not trained.
        """
        if self._stored and self._stored.round == round_ > self.round:
            metrics = self._merge(round_, self._stored.trained, sources, unopened)
        elif self.round == round_ and (log := read_metrics(self._place.folder)):
            metrics = log[-1]
        else:
            return None
        accepted = {verdict.cohort: verdict.accepted for verdict in metrics.decisions}
        last = self._journal.last(events.RoundMerged)
        if not last or (last.round, last.accepted) != (round_, accepted):
            skipped = tuple(c for c in range(self.summed_cohorts) if c not in summed)
            self._journal.record(
                events.RoundMerged(round=round_, accepted=accepted, skipped=skipped)
            )
        return metrics

    def _merge(
        self, round_: int, trained: Trained, sources: Sequence[Source], unopened: Sequence[Verdict]
    ) -> RoundMetrics:
        with self.timed("merge"):
            merged = self.learner.merge(round_, sources)
        if sources and merged.rejecting == REJECTING_ROUNDS:
            self._journal.record(events.KeepsRejecting(round=round_))
            note(self._place.home, f"Round {round_}: {KEEPS_REJECTING}")
        verdicts = [Verdict(**finite(dataclasses.asdict(each))) for each in merged.decisions]
        metrics = RoundMetrics(
            round=round_,
            loss=finite(trained.loss),
            trained_validation_loss=finite(trained.validation_loss),
            validation_loss=finite(merged.validation_loss),
            validation_score=finite(merged.validation_score),
            temperature=finite(merged.temperature),
            epsilon=self.epsilon(),
            rollback=trained.rollback,
            decisions=tuple(sorted([*verdicts, *unopened], key=lambda each: each.cohort)),
            cpu_seconds={name: round(spent, 4) for name, spent in self._cpu_seconds.items()},
        )
        self._metrics.append(metrics)
        self.round = round_
        self._save()
        return metrics

    def propose(self, proposal: Proposal) -> None:
        self.proposal = proposal
        self._save()

    def adopt(self, proposal: Proposal) -> None:
        self._close_round()
        self.learner.adopt(proposal.local)
        self.proposal = None
        self._save()

    def finish(self) -> dict[str, Any]:
        """Test and export the newest model."""
        self._close_round()
        if not self.idle:
            self._fix_split()
        scores = self._workshop.finish(self.learner, self._place.folder).summary()
        self._rest()
        return dict(finite(scores)) | self._caveats

    def finish_global(self, wanted: Endorsed | None) -> dict[str, Any]:
        """Export and test the global model, if this site holds the one that its peers export."""
        folder, held = self._place.folder, self.global_model.endorsed
        if not self._config.global_model:
            return {}
        if held is None or held != wanted:
            remove_global(folder)
            cause = "this site missed its round" if wanted else "most sites accepted no sum"
            note(self._place.home, f"No global model is exported, since {cause}.")
            return {}
        scores = export_global(self.learner, self.global_model.weights(), held, folder).summary()
        self._journal.record(events.GlobalModelExported(round=held.round, cohorts=held.cohorts))
        return {"global": finite(scores)} if scores else {}

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = time.process_time()
        yield
        self._cpu_seconds[phase] = self._cpu_seconds.get(phase, 0.0) + time.process_time() - began

    def _close_round(self) -> None:
        """Store a round whose sums never came, so that the next goes on from its training."""
        if self.stored_round > self.round:
            self.merge(self.stored_round)

    def _fix_split(self) -> None:
        """Store the split, just before the first result depends on it."""
        if self._keep_split:
            self._keep_split()
            self._keep_split = None

    def _save(self) -> None:
        state = self.learner.state(copy=False)
        arrays, values = dict(state.arrays), {"learner": state.values, "proposal": ""}
        if self.proposal:
            arrays[_PROPOSED_UNITS] = self.proposal.local
            values["proposal"] = self.proposal.signature.hex()
        self._checkpoints.write(Checkpoint(self.round, arrays, values))
        self._rest()

    def _rest(self) -> None:
        """Until they are next needed, leave large arrays in the files that hold them anyway."""
        folder, upload = self._place.folder, None
        if self._stored:
            self._stored = with_mapped_weights(folder, self._stored)
            upload = self._stored.trained.update.weights
        trained = self.stored_round > self.round
        state = mapped(folder / UPDATE) if trained else self._checkpoints.mapped(self.round)
        self.learner.use_memory_mapped(state, upload)

    def restore(self, round_: int) -> None:
        """Load the checkpoint of the newest round."""
        checkpoint = self._checkpoints.read(round_)
        arrays = dict(checkpoint.arrays)
        local = arrays.pop(_PROPOSED_UNITS, None)
        self.learner.restore(LearnerState(arrays, checkpoint.values["learner"]))
        signature = checkpoint.values["proposal"]
        self.proposal = None if local is None else Proposal(local, bytes.fromhex(signature))
        self.round = checkpoint.round
        self._metrics.drop_after(self.round)
        self._journal.record(events.Restored(round=self.round))

    def _take_up_ledger(self) -> None:
        if not self._privacy:
            return
        if spent := self._journal.last(Spent):
            self._privacy.require(spent.mark)
        else:
            for text in self._privacy.plan.notes:
                note(self._place.home, text)
        self._journal.record(DpPlan(**dataclasses.asdict(self._privacy.plan)))
        self._record_spending(None)

    def _record_spending(self, round_: int | None) -> None:
        """Journal the current epsilon and the ledger's hash."""
        if self._privacy:
            mark, delta = self._privacy.mark(), self._privacy.plan.delta
            self._journal.record(
                Spent(round=round_, epsilon=self._privacy.epsilon(), delta=delta, mark=mark)
            )


def finite(value: Any) -> Any:
    """`value` with None for every NaN and infinity in it, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
