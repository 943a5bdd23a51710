"""The `Task`: everything that depends on what a model predicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import Grid, Sample
from secure_fl.models.inference import Inferer, logits_of

if TYPE_CHECKING:
    from secure_fl.tasks.own_loss import OwnLoss

Floats = NDArray[np.float32]
Label = NDArray[np.uint8]
Loss = Callable[[Tensor, Tensor], Tensor]

CERTAIN = 30.0
"""A logit so large that its probability is 1 to single precision."""


class Task(ABC):
    """A study's task, as one site's labels define it.

    `labels` is always a batch of `Sample.label`. No method but `loss` mixes the images of a
    batch, as differential privacy requires.
    """

    def __init__(self, config: StudyConfig, site: SiteConfig | None = None) -> None:
        self.config = config
        self.outputs = config.outputs
        self.classes = config.classes
        self.image_size = config.image_size
        self.annotated = self.outputs.annotated(site.annotates if site else None)
        """The outputs that this site learns from its labels, and is scored on."""
        self.partial = self.annotated != self.outputs.annotated(None)
        """Whether there are outputs that this site can learn only from its peers."""
        self._private = bool(site and config.dp_at(site.name))
        self._on_device: dict[tuple[int, torch.device], Tensor] = {}

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One loss for each image."""
        own = self.own_loss
        return self._over_heads(own.each if own else self.usual_losses, logits, labels)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of a batch, for training without differential privacy."""
        if self.own_loss:
            return self._over_heads(self.own_loss.together, logits, labels)
        return self.losses(logits, labels).mean()

    def _over_heads(self, loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
        """Under deep supervision dimension 1 lists heads. Each counts half the one before it."""
        if logits.shape[1:] == self.outputs.shape(tuple(labels.shape[1:])):
            return loss(logits, labels)
        weights = 0.5 ** np.arange(logits.shape[1])
        shares = zip((weights / weights.sum()).tolist(), logits.unbind(1), strict=True)
        return torch.stack([share * loss(head, labels) for share, head in shares]).sum(0)

    @cached_property
    def own_loss(self) -> "OwnLoss | None":
        """What `training.loss` names, built and vetted on first use."""
        if self.config.training.loss is None:
            return None
        from secure_fl.tasks.own_loss import OwnLoss

        return OwnLoss(self.config.training.loss, self, self._private)

    @abstractmethod
    def usual_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The built-in loss of each image."""

    @abstractmethod
    def without_unknowns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and targets of one shape, for a loss that takes every entry at face value.

        Targets are 0 or 1. Where the label says nothing, both are replaced by constants that agree.
        """

    def activate(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities."""
        # A model that has diverged is scored as knowing nothing, so that its site still reports.
        if self.outputs.exclusive:
            return logits.float().softmax(dim=1).nan_to_num_(1 / logits.shape[1])
        return logits.float().sigmoid().nan_to_num_(0.5)

    def probabilities(
        self, network: nn.Module, images: Iterable[Floats], inferer: Inferer | None = None
    ) -> Iterator[Floats]:
        """Run the network on whole images, and yield each one's probabilities."""
        # Under DP no patient may move another's score, and a given model could mix a batch.
        alone = any(map(self.config.dp_for, self.config.site_names))
        for group in ([image] for image in images) if alone else (images,):
            for logits in logits_of(network, group, inferer):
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

    @abstractmethod
    def flipped(self, labels: Tensor) -> Tensor:
        """Wrong labels, for a simulated fault."""

    def strata(self, samples: Iterable[Sample]) -> NDArray[np.int64] | None:
        """Each sample's group, if training can draw the groups equally often."""
        return None

    def _on_device_of(self, table: NDArray[np.generic], other: Tensor) -> Tensor:
        """One of this task's own arrays on the device of `other`, copied there only once."""
        key = id(table), other.device
        if key not in self._on_device:
            self._on_device[key] = torch.from_numpy(table).to(other.device)
        return self._on_device[key]
