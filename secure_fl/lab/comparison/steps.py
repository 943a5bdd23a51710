"""What the baselines that bring a training step of their own have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from secure_fl.lab.comparison.trial import with_training
from secure_fl.tasks.table import task_of
from secure_fl.training.learner import Learner
from secure_fl.training.step import Step
from secure_fl.training.trainer import Trainer


class OwnStep(Step):
    """A step for one learner's network, by its own optimiser or that of `trainer`."""

    def __init__(self, learner: Learner, trainer: Trainer | None = None) -> None:
        optimiser = (trainer or learner.trainer).optimiser.torch
        super().__init__(learner.network, learner.task, optimiser)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that has a gradient, with it."""
        return [(p, p.grad) for p in self.network.trainable().values() if p.grad is not None]

    @contextmanager
    def weights_put_back(self) -> Iterator[None]:
        """Undo what the block does to the weights, and keep the gradient that it leaves."""
        before = [(p, p.detach().clone()) for p in self.network.trainable().values()]
        yield
        with torch.no_grad():
            for parameter, value in before:
                parameter.copy_(value)


def second_trainer(learner: Learner, **training: object) -> Trainer:
    """A trainer of the same network, with other settings, other batches and a new optimiser."""
    first = learner.trainer
    task = task_of(with_training(learner.config, **training), learner.site)
    return Trainer(task, learner.site, learner.network, first.parameters, first.views, None, salt=1)


def class_axis(labels: Tensor) -> int:
    """Where logits list the classes. Counted from the end, since several heads come before it."""
    return -labels.ndim
