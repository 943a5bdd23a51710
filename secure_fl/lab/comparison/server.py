"""The server of a baseline, which sees every site's model in the clear."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from secure_fl.lab.comparison.methods import FedAvg
from secure_fl.lab.comparison.rules import Floats, Models
from secure_fl.lab.comparison.trial import Trial
from secure_fl.training.learner import Learner
from secure_fl.update import Update, Vector

Rule = Callable[[int, Models], Floats]
"""From a round's number and models to the next global model."""


class Server:
    """Holds the global model, and makes the next one by its rule."""

    def __init__(self, trial: Trial, learners: Mapping[str, Learner], rule: Rule) -> None:
        self._trial, self._learners, self._rule = trial, learners, rule
        self._initial = self._current = initial_weights(learners)

    def merge(self, round_: int, updates: Mapping[str, Update]) -> Vector:
        """Return the next global model, less the initial one."""
        if sent := finite_models(updates, self._initial):
            images = np.array([self._trial.images(name) for name in sent], np.float64)
            models = Models(np.stack(list(sent.values())), (*sent,), images, self._current)
            self._current = self._rule(round_, models)
        return (self._current - self._initial).astype(np.float32)

    def exchange(self, round_: int, updates: Mapping[str, Update]) -> Vector:
        """Merge, and give the result to every site."""
        weights = self.merge(round_, updates)
        for learner in self._learners.values():
            learner.assign(weights)
        return weights


def initial_weights(learners: Mapping[str, Learner]) -> Floats:
    return next(iter(learners.values())).trainer.parameters.initial.astype(np.float64)


def finite_models(updates: Mapping[str, Update], initial: Floats) -> dict[str, Floats]:
    """Each site's model. Those that are not finite are dropped, which any rule could do."""
    return {n: initial + u.weights for n, u in updates.items() if np.isfinite(u.weights).all()}


def weighted(models: Models, weights: Floats) -> Floats:
    return weights @ models.rows / weights.sum() if weights.any() else models.previous


def mean(options: FedAvg) -> Rule:
    return lambda _, models: weighted(models, _shares(options, models.images))


def mean_over_sites(trial: Trial, sent: Mapping[str, Tensor], options: FedAvg) -> Tensor:
    """Average something else that sites send, as `mean` does their models."""
    sound = {name: each for name, each in sent.items() if each.isfinite().all()} or sent
    rows = torch.stack(list(sound.values()), dim=-1)
    weights = _shares(options, np.array([trial.images(name) for name in sound], np.float64))
    return rows @ rows.new_tensor(weights / weights.sum())


def _shares(options: FedAvg, images: Floats) -> Floats:
    return images if options.weighting == "images" else np.ones_like(images)
