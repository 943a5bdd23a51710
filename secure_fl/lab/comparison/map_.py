"""MAP: FedAvg with a restricted softmax, and at each site a private model that it inherits.

Checked against lxcnju/MAP. Scaling by counts (of pixels, for masks) follows its fedrs.py. MAP
itself scales only missing classes, as `scaling=presence` does. There is no warm-up here.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.lab.comparison.methods import Map
from secure_fl.lab.comparison.server import Server, mean
from secure_fl.lab.comparison.steps import OwnStep, class_axis, second_trainer
from secure_fl.lab.comparison.trial import Trial, play
from secure_fl.training.learner import Learner
from secure_fl.training.optimiser import steps_a_round
from secure_fl.training.trainer import Trainer
from secure_fl.training.views import Batch
from secure_fl.update import Update

# All as in the authors' code.
_TEACHER_TEMPERATURE = 4.0
_PERSONAL_RATE = 0.2
_PERSONAL_STEPS = 0.1
_FEWEST_PERSONAL_STEPS = 5
_MOMENTUM = 0.9


def logit_scales(counts: NDArray[np.int64], options: Map) -> NDArray[np.float64]:
    """A factor for each class's logit: 1 for the site's most common class, `alpha` if absent."""
    share = counts / max(counts.max(), 1) if options.scaling == "counts" else counts > 0
    return np.asarray(options.alpha + (1 - options.alpha) * share)


class RestrictedStep(OwnStep):
    """Damps the logits of the classes that the site knows little of."""

    def __init__(self, learner: Learner, options: Map) -> None:
        super().__init__(learner)
        classes, samples = len(self.task.classes), learner.data.train.samples
        counts = [np.bincount(s.label.ravel(), minlength=classes)[:classes] for s in samples]
        self._scales = torch.tensor(logit_scales(np.sum(counts, 0), options), dtype=torch.float32)

    def loss(self, batch: Batch) -> Tensor:
        features, labels = batch
        scales = self._scales.to(labels.device).view(-1, *[1] * (labels.ndim - 1))
        return self.task.loss(self.logits(features) * scales, labels)


class DistillingStep(OwnStep):
    """Learns from the labels and, with the share `weight`, from a teacher's softened output."""

    def __init__(self, learner: Learner, trainer: Trainer, teacher: Learner, weight: float) -> None:
        super().__init__(learner, trainer)
        self._teacher, self._weight = teacher.trainer.step, weight
        teacher.network.eval()

    def loss(self, batch: Batch) -> Tensor:
        features, labels = batch
        logits, axis = self.logits(features).float(), class_axis(labels)
        with torch.no_grad():
            taught = (self._teacher.logits(features).float() / _TEACHER_TEMPERATURE).softmax(axis)
        if taught.ndim < logits.ndim:
            taught = taught.unsqueeze(1)
        distilled = -(taught * logits.log_softmax(axis)).sum(axis).mean()
        return (1 - self._weight) * self.task.loss(logits, labels) + self._weight * distilled


def _personalise(learner: Learner, private: Learner, round_: int, weight: float) -> None:
    """Train a copy of the site's new model a little further, and mix it into the private one."""
    config, before = learner.config, learner.trainer.snapshot()
    steps = steps_a_round(config.training, len(learner.data.train.samples), learner.network)
    trainer = second_trainer(
        learner,
        steps=max(_FEWEST_PERSONAL_STEPS, int(_PERSONAL_STEPS * steps)),
        learning_rate=_PERSONAL_RATE * config.training.learning_rate,
    )
    trainer.step = DistillingStep(learner, trainer, private, weight)
    trainer.fit(round_)
    if trainer.parameters.finite():
        _inherit(private, learner, kept=_MOMENTUM * (round_ - 1) / config.rounds)
    learner.trainer.load(before)


@torch.no_grad()
def _inherit(private: Learner, new: Learner, kept: float) -> None:
    for name, old in private.trainer.parameters.changing.items():
        old.copy_(kept * old + (1 - kept) * new.trainer.parameters.changing[name])


def run(trial: Trial, options: Map) -> None:
    learners = trial.plain_learners()
    private = {site.name: trial.plain_learner(site) for site in trial.honest}
    server = Server(trial, learners, mean(options))
    for learner in learners.values():
        learner.trainer.step = RestrictedStep(learner, options)

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        for name, own in private.items():
            _personalise(learners[name], own, round_, options.distillation)
        server.exchange(round_, updates)

    play(learners, trial.rounds, exchange)
    trial.score_all(private)
