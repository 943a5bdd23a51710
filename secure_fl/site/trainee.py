"""A site's model from round to round: training, the privacy budget, checkpoints and rewinding."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig
from secure_fl.data.split import FILE_NAME as SPLIT
from secure_fl.federation import events
from secure_fl.federation.codes import Refusal
from secure_fl.federation.dp_events import DpPlan, Spent
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.privacy.ledger import read_ledger
from secure_fl.screening.history import KEEPS_REJECTING, REJECTING_ROUNDS
from secure_fl.site.workshop import Workshop
from secure_fl.storage.checkpoints import Checkpoint, Checkpoints
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS
from secure_fl.storage.metrics import MetricsLog, RoundMetrics, Verdict
from secure_fl.storage.policy import Policy
from secure_fl.training.private import open_privacy
from secure_fl.training.records import LearnerState, Trained
from secure_fl.update import Source

_PROPOSED_MASK = "(proposed mask)"


@dataclass(frozen=True)
class RunPlace:
    """Where a site keeps what outlives runs, and what belongs to this one."""

    home: Path
    folder: Path
    run: str


@dataclass(frozen=True, eq=False)
class Proposal:
    """Local units that this site has signed, but has not yet seen everyone else sign."""

    mask: NDArray[np.bool_]
    signature: bytes
    """The whole message, which still says what was agreed once the roster has been amended."""


@dataclass(frozen=True)
class _Unmerged:
    round: int
    trained: Trained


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
    ) -> None:
        self._config, self._place, self._journal = config, place, journal
        site = config.site(policy.site)
        self.device = choose_device((site.resources or config.resources).wanted_device)
        self._metrics = MetricsLog(place.folder, config.tensorboard)
        stack.callback(self._metrics.close)
        self._workshop = workshop
        _require_split(place.home)
        data = workshop.load(config, site, place.home)
        self._privacy = open_privacy(
            config,
            site,
            data,
            place.home / LEDGER_FOLDER,
            cap=policy.epsilon_cap,
            cap_delta=policy.delta_cap,
            run=place.run,
            witness=place.home / LEDGER_WITNESS,
        )
        if self._privacy:
            stack.callback(self._privacy.close)
        self.learner = workshop.learner(
            config, site, data, device=self.device, privacy=self._privacy
        )
        self._checkpoints = Checkpoints(place.folder)
        self._unmerged: _Unmerged | None = None
        self._cpu_seconds: dict[str, float] = {}
        self.round = 0
        self.proposal: Proposal | None = None
        self.capped = False

    def take_up(self, completed: int, held: int) -> None:
        """Go on from the last stored round. The driver saw this site finish round `held`."""
        if self._privacy:
            self._take_up_ledger()
        stored = self._checkpoints.rounds()
        if not stored and not held:
            self._save()
        elif max((round_ for round_ in stored if round_ <= completed), default=-1) < held:
            raise Refusal("damaged", f"{self._place.folder} lacks the checkpoint of round {held}.")
        else:
            self._rewind(completed)
        self._check_budget()

    def epsilon(self) -> float | None:
        return self._privacy.epsilon() if self._privacy else None

    def train(self, round_: int) -> Trained | None:
        """Train one round. Returns None if the privacy budget is spent."""
        if self._unmerged and self._unmerged.round == round_:
            return self._unmerged.trained
        if self._unmerged or self.round >= round_:
            self._rewind(round_ - 1)
            self._check_budget()
        if self.capped:
            return None
        self._cpu_seconds = {}
        with self.timed("train"):
            trained = self.learner.train(round_)
        self._record_spending(round_)
        if trained.rollback:
            self._journal.record(events.Rollback(round=round_, reason=trained.rollback))
            note(self._place.home, f"Round {round_}: training was undone ({trained.rollback}).")
        self._unmerged = _Unmerged(round_, trained)
        return trained

    def merge(
        self, round_: int, sources: Sequence[Source], unopened: Sequence[Verdict]
    ) -> RoundMetrics:
        """Screen and merge, and make the round durable."""
        if not self._unmerged or self._unmerged.round != round_:
            raise Refusal("protocol", f"Asked to merge round {round_} without training it.")
        trained, self._unmerged = self._unmerged.trained, None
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
        self._check_budget()
        return metrics

    def propose(self, proposal: Proposal) -> None:
        self.proposal = proposal
        self._save()

    def adopt(self, proposal: Proposal) -> None:
        if self._unmerged:
            self._rewind(self.round)
        self.learner.adopt(proposal.mask)
        self.proposal = None
        self._save()

    def finish(self, completed: int) -> dict[str, Any]:
        """Test and export the model of the last stored round."""
        if self._unmerged or self.round > completed:
            self._rewind(completed)
        return dict(finite(self._workshop.finish(self.learner, self._place.folder).summary()))

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = time.process_time()
        yield
        self._cpu_seconds[phase] = self._cpu_seconds.get(phase, 0.0) + time.process_time() - began

    def _save(self) -> None:
        state = self.learner.state()
        arrays, values = dict(state.arrays), {"learner": state.values, "proposal": ""}
        if self.proposal:
            arrays[_PROPOSED_MASK] = self.proposal.mask
            values["proposal"] = self.proposal.signature.hex()
        self._checkpoints.write(Checkpoint(self.round, arrays, values))

    def _rewind(self, completed: int) -> None:
        kept = [round_ for round_ in self._checkpoints.rounds() if round_ <= completed]
        if not kept:
            raise Refusal("damaged", f"{self._place.folder} cannot go back to round {completed}.")
        checkpoint = self._checkpoints.read(kept[-1])
        arrays = dict(checkpoint.arrays)
        mask = arrays.pop(_PROPOSED_MASK, None)
        self.learner.restore(LearnerState(arrays, checkpoint.values["learner"]))
        signature = checkpoint.values["proposal"]
        self.proposal = None if mask is None else Proposal(mask, bytes.fromhex(signature))
        self.round, self._unmerged = checkpoint.round, None
        self._checkpoints.drop_after(self.round)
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

    def _check_budget(self) -> None:
        if self.capped or not self._privacy or self.round >= self._config.rounds:
            return
        if not self._privacy.can_afford_round():
            self.capped = True
            self._journal.record(events.Capped(round=self.round))
            note(self._place.home, "The privacy budget is spent: this site trains no further.")


def finite(value: Any) -> Any:
    """`value` with None for every NaN and infinity in it, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def choose_device(wanted: str) -> Literal["cpu", "cuda", "mps"]:
    if wanted in ("auto", "cuda") and torch.cuda.is_available():
        return "cuda"
    if wanted == "mps" and torch.backends.mps.is_available():
        return "mps"
    if wanted in ("auto", "cpu"):
        return "cpu"
    raise Refusal("device", f"resources: PyTorch finds no `{wanted}` device here.")
