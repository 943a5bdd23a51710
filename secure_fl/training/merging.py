"""The end of a round: screen the cohort means, and merge those that pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_fl.config.study import StudyConfig
from secure_fl.merge.means import step_towards
from secure_fl.merge.rules import Offer
from secure_fl.merge.scores import Floats
from secure_fl.merge.units import Units
from secure_fl.screening.screen import Behaviour, Verdict, guarded, loss_change, ntk
from secure_fl.training.records import Decision
from secure_fl.update import Source, Update, Vector

# Sharing costs a little loss at once and repays it in later rounds, so the most global merge within
# this share of the best loss wins. The share falls to nothing at `_PATIENT_UNTIL` of the study.
_PATIENCE, _PATIENT_UNTIL = 0.25, 0.8
_TRIAL_STEP = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    weights: Vector
    behaviour: Behaviour | None
    locality: Floats
    """For each unit, 0 if it was averaged plainly and 1 if it stayed the site's own."""
    temperature: float | None = None
    specificity: Floats | None = None
    decisions: tuple[Decision, ...] = ()


class Merger:
    """`observe` runs a model over the validation data; it is None at a site that has none."""

    def __init__(
        self, config: StudyConfig, units: Units, observe: Callable[[Vector], Behaviour] | None
    ) -> None:
        self._config, self._units, self._observe = config, units, observe
        self.screening_seconds = 0.0

    def merge(
        self, round_: int, own: Update, behaviour: Behaviour | None, sources: Sequence[Source]
    ) -> Outcome:
        started = time.process_time()
        verdicts = [self._screen(round_, own, behaviour, source) for source in sources]
        self.screening_seconds += time.process_time() - started
        accepted = [s for s, verdict in zip(sources, verdicts, strict=True) if verdict.accepted]
        outcome = unmerged = Outcome(own.weights, behaviour, np.ones(len(self._units)))
        if accepted and self._config.merge_rule.uploads:
            outcome = self._combine(round_, own, accepted)
        if self._clearly_worse(outcome.behaviour, behaviour):
            outcome = replace(unmerged, specificity=outcome.specificity)
            verdicts = [replace(v, reason="merge_worse") if v.accepted else v for v in verdicts]
        decisions = tuple(
            Decision(source.cohort, v.accepted, v.reason, v.agreement, v.loss_change)
            for source, v in zip(sources, verdicts, strict=True)
        )
        return replace(outcome, decisions=decisions)

    def _screen(
        self, round_: int, own: Update, behaviour: Behaviour | None, source: Source
    ) -> Verdict:
        observe, guard = self._observe, self._config.guard
        if self._config.screening == "none" or observe is None or behaviour is None:
            return Verdict("unscreened")
        candidate = observe(source.mean.weights)
        if self._config.screening == "ntk":
            return ntk(behaviour, candidate, guard)
        stepped = step_towards(own.weights, source.mean.weights, _TRIAL_STEP)
        return guarded(
            behaviour,
            candidate,
            lambda: observe(stepped).loss,
            guard,
            first_round=round_ == 1,
            noised=any(map(self._config.dp_at, self._config.site_names)),
        )

    def _combine(self, round_: int, own: Update, accepted: Sequence[Source]) -> Outcome:
        setting = self._config.fca.temperature
        offer = Offer(
            updates=[own, *(source.mean for source in accepted)],
            sites=[1, *(source.sites for source in accepted)],
            units=self._units,
            temperature=None if setting == "auto" else setting,
            validated=self._observe is not None,
        )
        tried = []
        for target in self._config.merge_rule.combine(offer):
            weights = step_towards(own.weights, target.weights, self._config.gamma ** (round_ - 1))
            behaviour = self._observe(weights) if self._observe else None
            tried.append(
                Outcome(weights, behaviour, target.locality, target.temperature, target.specificity)
            )
        return self._most_global(round_, tried)

    def _most_global(self, round_: int, tried: Sequence[Outcome]) -> Outcome:
        losses = np.nan_to_num([o.behaviour.loss if o.behaviour else 0 for o in tried], nan=1e30)
        patience = _PATIENCE * max(0.0, 1 - round_ / (_PATIENT_UNTIL * self._config.rounds))
        return tried[int(np.argmax(losses <= losses.min() * (1 + patience)))]

    def _clearly_worse(self, merged: Behaviour | None, own: Behaviour | None) -> bool:
        if self._config.screening != "guarded" or merged is None or own is None:
            return False
        return not loss_change(own.loss, merged.loss) <= self._config.guard.margin
