"""Screening for a site that takes its DP steps separately, and so may consult no patient.

AdamW moves a weight by about the learning rate in a step. A mean that has moved much further than
its cohort's steps allow is broken.
"""

from typing import Any

import numpy as np

from secure_fl.config.study import StudyConfig
from secure_fl.training.records import LearnerState
from secure_fl.update import Source, Vector

_ALLOWANCE = 2.0
# Without DP, the number of steps in a round may depend on a site's data.
_USUAL_STEPS = 64
_MEAN = "mean:"


class PaceScreen:
    def __init__(self, config: StudyConfig) -> None:
        self._config = config
        self._means: dict[str, Vector] = {}
        """By cohort, its last mean that passed."""
        self._rounds: dict[str, int] = {}
        """By cohort, the last round in which it had a mean."""

    def passes(self, round_: int, start: Vector, source: Source) -> bool:
        """`start` is the model with which this site began the round."""
        config, key, weights = self._config, str(source.cohort), source.mean.weights
        if config.screening == "none" or config.training.optimiser != "adamw":
            return True
        pace = max(map(self._pace, config.cohort_members[source.cohort]))
        allowed = _ALLOWANCE * pace * (round_ - self._rounds.get(key, 0))
        self._rounds[key] = round_
        origins = (start, self._means.get(key, start))
        if passed := any(np.abs(weights - each).max(initial=0) <= allowed for each in origins):
            self._means[key] = weights
        return passed

    def added_to(self, state: LearnerState) -> LearnerState:
        means = {_MEAN + key: mean for key, mean in self._means.items()}
        return LearnerState(state.arrays | means, state.values | {"offered": dict(self._rounds)})

    def restore(self, state: LearnerState) -> None:
        stored: dict[str, Any] = {k: v for k, v in state.arrays.items() if k.startswith(_MEAN)}
        self._means = {key.removeprefix(_MEAN): mean.copy() for key, mean in stored.items()}
        self._rounds = dict(state.values.get("offered", {}))

    def _pace(self, site: str) -> float:
        training = self._config.training
        if dp := self._config.dp_at(site):
            return dp.learning_rate * dp.steps
        return training.learning_rate * (training.steps or _USUAL_STEPS * (training.epochs or 1))
