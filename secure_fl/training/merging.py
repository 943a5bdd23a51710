"""The end of a round: screen the cohort means, and merge those that pass."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secure_fl.config.study import StudyConfig
from secure_fl.merge.means import step_towards
from secure_fl.merge.rules import COMBINE, Offer
from secure_fl.merge.scores import Floats
from secure_fl.merge.units import Units
from secure_fl.screening.kernel import Rows
from secure_fl.screening.reach import Reach
from secure_fl.screening.screen import (
    Behaviour,
    Judgement,
    guarded,
    loss_change,
    ntk,
    tolerated_loss,
)
from secure_fl.training.records import Screened
from secure_fl.update import Source, Update, Vector

# Sharing costs a little loss at once and repays it in later rounds, so the most global merge within
# this share of the best loss wins. The share falls to nothing at `_PATIENT_UNTIL` of the study.
_PATIENCE, _PATIENT_UNTIL = 0.25, 0.8
_TRIAL_STEP = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Merge:
    weights: Vector
    behaviour: Behaviour | None
    locality: Floats
    """For each unit, 0 if it was averaged plainly and 1 if it stayed the site's own."""
    temperature: float | None = None
    specificity: Floats | None = None
    decisions: tuple[Screened, ...] = ()
    seen: Mapping[int, Rows] = field(default_factory=dict)
    """By cohort, the `Behaviour.glimpses` of each candidate that was tried."""


@dataclass(frozen=True, eq=False, repr=False)
class Own:
    """A site's model after a round's training."""

    update: Update
    behaviour: Behaviour | None
    reach: Reach | None
    """None if the site does not know where it began the round."""
    shared_loss: float
    """The lowest validation loss of its initial model and of any merge so far; 0 if unknown."""
    lowest_loss: float = math.inf
    """The lowest that its own training has reached. A bad merge raises the present one."""


class Merger:
    """`observe` runs a model over the validation data; it is None at a site that has none.

    A `partial` site labels only some classes. Its validation cannot see the others being lost, so
    it takes the most global merge.
    """

    def __init__(
        self,
        config: StudyConfig,
        units: Units,
        observe: Callable[[Vector], Behaviour] | None,
        *,
        partial: bool,
    ) -> None:
        self._partial = partial
        self._config, self._units, self._observe = config, units, observe
        self.screening_seconds = 0.0

    def merge(self, round_: int, own: Own, sources: Sequence[Source]) -> Merge:
        started, seen = time.process_time(), dict[int, Rows]()
        judged = {source: self._screen(round_, own, source, seen) for source in sources}
        self.screening_seconds += time.process_time() - started
        accepted = {source: each for source, each in judged.items() if each.accepted}
        outcome = unmerged = Merge(own.update.weights, own.behaviour, np.ones(len(self._units)))
        if accepted and self._config.merge_rule.uploads:
            outcome = self._combine(round_, own.update, list(accepted))
        if self._harmful(round_, own, outcome, list(accepted)):
            kept = replace(unmerged, specificity=outcome.specificity)
            best = min(accepted, key=lambda source: accepted[source].loss)
            # Two good models can have a bad one between them. A site with a poor model of its own
            # would stay behind for good, unless it takes the better one as it is.
            adopted = self._clearly_better(accepted[best].loss, own.behaviour)
            outcome = self._adopt(best, kept) if adopted else kept
            dropped = [source for source in accepted if not (adopted and source is best)]
            judged |= {s: replace(accepted[s], reason="merge_worse") for s in dropped}
        screened = tuple(
            Screened(source.cohort, each.accepted, each.reason, each.agreement, each.loss_change)
            for source, each in judged.items()
        )
        return replace(outcome, decisions=screened, seen=seen)

    def _screen(self, round_: int, own: Own, source: Source, seen: dict[int, Rows]) -> Judgement:
        observe, guard = self._observe, self._config.guard
        if self._config.screening == "none" or observe is None or own.behaviour is None:
            return Judgement("unscreened")
        candidate = observe(source.mean.weights)
        seen[source.cohort] = candidate.glimpses
        if self._config.screening == "ntk":
            return ntk(own.behaviour, candidate, guard)
        stepped = step_towards(own.update.weights, source.mean.weights, _TRIAL_STEP)
        judgement = guarded(
            own.behaviour,
            candidate,
            lambda: observe(stepped).loss,
            guard,
            first_round=round_ == 1,
            tolerated=self._tolerated(round_, own, [source]),
        )
        return replace(judgement, loss=candidate.loss)

    def _tolerated(self, round_: int, own: Own, sources: Sequence[Source]) -> float | None:
        """None unless the sources look like ordinary training, and time is left to recover."""
        time_left = self._config.tailoring_rounds or self._patience(round_) or self._partial
        if not (time_left and own.behaviour and own.reach):
            return None
        if not all(own.reach.covers(source.mean.weights) for source in sources):
            return None
        best = replace(own.behaviour, loss=min(own.behaviour.loss, own.lowest_loss))
        return tolerated_loss(best, own.shared_loss, self._config.guard, round_)

    def _combine(self, round_: int, own: Update, accepted: Sequence[Source]) -> Merge:
        setting = self._config.fca.temperature
        offer = Offer(
            updates=[own, *(source.mean for source in accepted)],
            sites=[1, *(source.sites for source in accepted)],
            units=self._units,
            temperature=None if setting == "auto" or self._partial else setting,
            validated=self._observe is not None or self._partial,
            tailors_at_end=self._config.tailoring_rounds > 0,
        )
        tried = []
        for target in COMBINE[self._config.merge](offer):
            weights = step_towards(own.weights, target.weights, self._config.gamma ** (round_ - 1))
            behaviour = self._observe(weights) if self._observe else None
            tried.append(
                Merge(weights, behaviour, target.locality, target.temperature, target.specificity)
            )
        return tried[0] if self._partial else self._most_global(round_, tried)

    def _most_global(self, round_: int, tried: Sequence[Merge]) -> Merge:
        losses = np.nan_to_num([o.behaviour.loss if o.behaviour else 0 for o in tried], nan=1e30)
        return tried[int(np.argmax(losses <= losses.min() * (1 + self._patience(round_))))]

    def _patience(self, round_: int) -> float:
        return _PATIENCE * max(0.0, 1 - round_ / (_PATIENT_UNTIL * self._config.rounds))

    def _harmful(self, round_: int, own: Own, merged: Merge, sources: Sequence[Source]) -> bool:
        if self._config.screening != "guarded" or not (own.behaviour and merged.behaviour):
            return False
        change = loss_change(own.behaviour.loss, merged.behaviour.loss)
        if not sources or change <= self._config.guard.margin:
            return False
        tolerated = self._tolerated(round_, own, sources)
        return tolerated is None or not merged.behaviour.loss <= tolerated

    def _clearly_better(self, loss: float, own: Behaviour | None) -> bool:
        return own is not None and loss_change(own.loss, loss) < -self._config.guard.margin

    def _adopt(self, source: Source, kept: Merge) -> Merge:
        weights = source.mean.weights
        behaviour = self._observe(weights) if self._observe else None
        return replace(kept, weights=weights, behaviour=behaviour, locality=0 * kept.locality)
