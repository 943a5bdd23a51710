"""Classification: each image has one class."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from secure_fl.data.samples import Grid, Sample
from secure_fl.tasks.base import Floats, Label, Task


class Classification(Task):
    """Learnt by cross-entropy, and scored by accuracy."""

    def usual_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels, reduction="none")

    def without_unknowns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return logits.float(), F.one_hot(labels, len(self.classes)).float()

    def decide(self, probabilities: Floats, grid: Grid | None = None) -> Label:
        return np.array(probabilities.argmax(), dtype=np.uint8)

    def tally(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.max(1).indices == labels).float()

    def score(self, tallies: Tensor, patients: Sequence[int] | None = None) -> float:
        return float(tallies.mean())

    def random_labels(self, generator: torch.Generator) -> Tensor:
        last = len(self.classes) - 1
        return torch.tensor([0, last, 1 % last])

    def flipped(self, labels: Tensor) -> Tensor:
        return (labels + 1) % len(self.classes)

    def strata(self, samples: Iterable[Sample]) -> NDArray[np.int64]:
        return np.array([int(sample.label) for sample in samples])
