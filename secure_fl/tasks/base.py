"""The `Task`: everything that depends on what a model predicts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import Grid, Sample
from secure_fl.models.inference import logits_of

Floats = NDArray[np.float32]
Label = NDArray[np.uint8]


class Task(ABC):
    """A study's task, as one site's labels define it.

    `labels` is always a batch of `Sample.label`. No method but `loss` mixes the images of a
    batch, as differential privacy requires.
    """

    def __init__(self, config: StudyConfig, site: SiteConfig | None = None) -> None:
        self.outputs = config.outputs
        self.classes = config.classes
        self.image_size = config.image_size

    @abstractmethod
    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One loss for each image."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of a batch, for training without differential privacy."""
        return self.losses(logits, labels).mean()

    def activate(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities."""
        # A model that has diverged is scored as knowing nothing, so that its site still reports.
        return logits.float().softmax(dim=1).nan_to_num_(1 / logits.shape[1])

    def probabilities(self, network: nn.Module, images: Iterable[Floats]) -> Iterator[Floats]:
        """Run the network on whole images, and yield each one's probabilities."""
        for logits in logits_of(network, images, self.image_size):
            yield from self.activate(logits).numpy()

    @abstractmethod
    def decide(self, probabilities: Floats, grid: Grid | None = None) -> Label:
        """One image's prediction, in the form of a label. With `grid`, on the file's own pixels."""

    @abstractmethod
    def tally(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What `score` needs to know of each image: one row an image, however large it is."""

    @abstractmethod
    def score(self, tallies: Tensor, patients: Sequence[int] | None = None) -> float:
        """The test's measure, from 0 to 1. `patients` has the patient of each row.

        Without it, each image counts as a patient.
        """

    @abstractmethod
    def random_labels(self, generator: torch.Generator) -> Tensor:
        """Labels for three made-up images, each with another balance of classes."""

    def flipped(self, labels: Tensor) -> Tensor:
        """Wrong labels, for a simulated fault."""
        return (labels + 1) % len(self.classes)

    def strata(self, samples: Iterable[Sample]) -> NDArray[np.int64] | None:
        """Each sample's group, if training can draw the groups equally often."""
        return None
