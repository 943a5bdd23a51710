"""Segmentation: each pixel has one class, and the first class is the background."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.prepare.pipeline import restore
from secure_fl.data.samples import IGNORED, Grid
from secure_fl.tasks.base import CERTAIN, Floats, Label, Task

_SMOOTHING = 1e-5


class MaskTask(Task):
    """A task whose labels and predictions are masks of classes, scored by Dice."""

    def __init__(self, config: StudyConfig, site: SiteConfig | None = None) -> None:
        super().__init__(config, site)
        self.holds = np.zeros((len(self.outputs), IGNORED + 1), np.bool_)
        """For each output, whether it holds a pixel of each value that a mask can have."""
        for row, members in zip(self.holds, self.outputs.members, strict=True):
            row[[self.classes.index(name) for name in members]] = True
        self.structures = {self.outputs.names[i]: self.holds[i] for i in self.annotated}
        """What this site is scored on, each with its row of `holds`."""
        self._scored = np.stack(list(self.structures.values()))

    @abstractmethod
    def class_scores(self, probabilities: Floats) -> Floats:
        """A map for each class. At each pixel the highest wins."""

    @abstractmethod
    def _predicted(self, logits: Tensor) -> Tensor:
        """What `decide` gives, for a batch and on its device."""

    def _combined(self, dice: Tensor, entropy: Tensor) -> Tensor:
        """Each image's loss, from its outputs' soft Dice and its cross-entropy."""
        of_dice, of_entropy = (0.9, 0.1) if self.config.model.decoder == "h_sam" else (1.0, 1.0)
        return of_dice * (1 - dice.mean(1)) + of_entropy * entropy

    def decide(self, probabilities: Floats, grid: Grid | None = None) -> Label:
        scores = self.class_scores(probabilities)
        return restore(scores, grid) if grid else scores.argmax(axis=0).astype(np.uint8)

    def tally(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(images, structures, 3): the pixels in both masks, in the prediction and in the label."""
        labels = labels.flatten(1)
        predicted = torch.where(labels == IGNORED, labels, self._predicted(logits).flatten(1))
        pairs = ((row[predicted], row[labels]) for row in self._on_device_of(self._scored, labels))
        return torch.stack([torch.stack([p & t, p, t], 1).sum(2) for p, t in pairs], 1)

    def score(self, tallies: Tensor, patients: Sequence[int] | None = None) -> float:
        """Dice over all of a patient's pixels. A structure that is rightly left out scores 1."""
        counts = tallies.cpu()
        if patients is not None:
            found, rows = torch.tensor(patients).unique(return_inverse=True)
            counts = counts.new_zeros(len(found), *counts.shape[1:]).index_add_(0, rows, counts)
        both, total = counts[..., 0], counts[..., 1] + counts[..., 2]
        return float(torch.where(total > 0, 2 * both / total, 1.0).mean(1).mean())

    def random_labels(self, generator: torch.Generator) -> Tensor:
        labels = torch.randint(len(self.classes), (3, *self.image_size), generator=generator)
        keep = torch.rand(labels.shape, generator=generator)
        shares = torch.tensor([1.0, 0.6, 0.2]).view(3, *[1] * len(self.image_size))
        return labels * (keep < shares)

    def flipped(self, labels: Tensor) -> Tensor:
        return torch.where(labels == IGNORED, labels, (labels + 1) % len(self.classes))


def _known(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return which pixels count, and the factor from a mean over all pixels to one over those."""
    known = labels.flatten(1) != IGNORED
    return known.unsqueeze(1), 1 / (known.sum(1).clamp(min=1) / known.shape[1])


def _soft_dice(p: Tensor, truth: Tensor) -> Tensor:
    return (2 * (p * truth).sum(2) + _SMOOTHING) / (p.sum(2) + truth.sum(2) + _SMOOTHING)


class Segmentation(MaskTask):
    """One output for each class, learnt by cross-entropy plus soft Dice.

    A site's background may hide the classes that it does not outline. So its loss takes them and
    the background as one class, and leaves the model free to tell them apart.
    """

    def __init__(self, config: StudyConfig, site: SiteConfig | None = None) -> None:
        super().__init__(config, site)
        self._own = np.array(self.annotated)
        self._rest = np.setdiff1d(np.arange(len(self.classes)), self._own)
        self._as_outlined = np.arange(IGNORED + 1)
        self._as_outlined[self._rest] = 0

    def usual_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """With full labels, equal to MONAI's `DiceCELoss` on each image alone."""
        logits = logits.float().flatten(2)
        classes = torch.arange(logits.shape[1], device=labels.device)
        if self.partial:
            classes = F.pad(self._on_device_of(self._own, labels), (1, 0))
            logits, labels = self._merged(logits, labels)
            logits = logits[:, classes]
        log_p = logits.log_softmax(1)
        truth = (labels.flatten(1).unsqueeze(1) == classes.view(1, -1, 1)).float()
        known, scale = _known(labels)
        dice = _soft_dice(log_p.exp() * known, truth)
        return self._combined(dice, -(log_p * truth).sum(1).mean(1) * scale)

    def _merged(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Move the probability, and any pixels, of what is not outlined into the background."""
        rest = self._on_device_of(self._rest, logits)
        background = logits[:, rest].logsumexp(1, keepdim=True)
        never = (logits.detach().amin(1, keepdim=True) - CERTAIN).expand_as(logits[:, rest])
        merged = torch.cat([background, logits.index_copy(1, rest, never)[:, 1:]], 1)
        return merged, self._on_device_of(self._as_outlined, labels)[labels]

    def without_unknowns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        if self.partial:
            logits, labels = self._merged(logits, labels)
        known = labels != IGNORED
        truth = F.one_hot(labels * known, len(self.classes)).movedim(-1, 1).float()
        return torch.where(known.unsqueeze(1), logits, CERTAIN * (2 * truth - 1)), truth

    def class_scores(self, probabilities: Floats) -> Floats:
        return probabilities

    def _predicted(self, logits: Tensor) -> Tensor:
        return logits.max(1).indices


class RegionSegmentation(MaskTask):
    """One output for each region, a union of classes. Learnt by binary cross-entropy plus Dice.

    A pixel is given the class whose regions agree best with the outputs. So a prediction is an
    ordinary mask, in which an inner region never sticks out of an outer one.
    """

    def __init__(self, config: StudyConfig, site: SiteConfig | None = None) -> None:
        super().__init__(config, site)
        self._own = np.array(self.annotated)
        self._is_annotated = np.isin(np.arange(len(self.outputs)), self.annotated)
        self._regions_of = np.ascontiguousarray(self.holds.T[: len(self.classes)], np.float32)

    def usual_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float().flatten(2)[:, self._on_device_of(self._own, logits)]
        truth = self._on_device_of(self._scored, labels)[:, labels.flatten(1)].movedim(0, 1).float()
        known, scale = _known(labels)
        entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * known
        dice = _soft_dice(logits.sigmoid() * known, truth)
        return self._combined(dice, entropy.mean((1, 2)) * scale)

    def without_unknowns(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        own = self._on_device_of(self._is_annotated, labels).view(-1, *[1] * (labels.ndim - 1))
        known = (labels != IGNORED).unsqueeze(1) & own
        truth = self._on_device_of(self.holds, labels)[:, labels].movedim(0, 1) & known
        return torch.where(known, logits.float(), -CERTAIN), truth.float()

    def class_scores(self, probabilities: Floats) -> Floats:
        return np.tensordot(self._regions_of, probabilities - np.float32(0.5), axes=1)

    def _predicted(self, logits: Tensor) -> Tensor:
        regions_of = self._on_device_of(self._regions_of, logits)
        return (regions_of @ (self.activate(logits).flatten(2) - 0.5)).max(1).indices
