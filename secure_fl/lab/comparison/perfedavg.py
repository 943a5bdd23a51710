"""Per-FedAvg: sites learn a model that one more step of their own makes good (first-order MAML).

Checked against CharlieDinh/pFedMe and lxcnju/MAP, neither of which is by its authors. Here the
real step uses the study's optimiser, not SGD.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from secure_fl.lab.comparison.methods import PerFedAvg
from secure_fl.lab.comparison.server import Server, mean
from secure_fl.lab.comparison.steps import OwnStep, second_trainer
from secure_fl.lab.comparison.trial import Trial, play
from secure_fl.training.learner import Learner
from secure_fl.training.views import Batch


class PlainStep(OwnStep):
    """Gradient descent at `rate`. The optimiser's state neither steers it nor learns of it."""

    def __init__(self, learner: Learner, rate: float) -> None:
        super().__init__(learner)
        self._rate = rate

    def __call__(self, batches: Iterator[Batch]) -> Tensor:
        loss = self.gradient(next(batches))
        with torch.no_grad():
            for group in self.optimiser.param_groups:
                for parameter in (p for p in group["params"] if p.grad is not None):
                    parameter.sub_(parameter.grad, alpha=self._rate * group["share"])
        return loss


class MetaStep(PlainStep):
    """Steps on one batch, takes the gradient on a second, and applies it to the first weights."""

    batches = 2

    def __call__(self, batches: Iterator[Batch]) -> Tensor:
        with self.weights_put_back():
            loss = super().__call__(batches)
            self.gradient(next(batches))
        self.optimiser.step()
        return loss


def run(trial: Trial, options: PerFedAvg) -> None:
    learners = trial.plain_learners()
    for learner in learners.values():
        learner.trainer.step = MetaStep(learner, options.alpha)
    play(learners, trial.rounds, Server(trial, learners, mean(options)).exchange)
    for learner in learners.values():
        last = second_trainer(learner, steps=1)
        last.step = PlainStep(learner, options.alpha)
        last.fit(trial.config.rounds)
    trial.score_all(learners)
