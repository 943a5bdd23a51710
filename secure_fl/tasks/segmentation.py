"""Segmentation: each pixel has one class, and the first class is the background."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from secure_fl.data.prepare import restore
from secure_fl.data.samples import Grid
from secure_fl.tasks.base import Floats, Label, Task

_SMOOTHING = 1e-5


class Segmentation(Task):
    """Learnt by cross-entropy plus soft Dice, and scored by the Dice of each structure."""

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Equal to MONAI's `DiceCELoss` on each image alone."""
        log_p = logits.float().flatten(2).log_softmax(1)
        classes = torch.arange(logits.shape[1], device=labels.device).view(1, -1, 1)
        truth = (labels.flatten(1).unsqueeze(1) == classes).float()
        p = log_p.exp()
        dice = (2 * (p * truth).sum(2) + _SMOOTHING) / (p.sum(2) + truth.sum(2) + _SMOOTHING)
        return 1 - dice.mean(1) - (log_p * truth).sum(1).mean(1)

    def decide(self, probabilities: Floats, grid: Grid | None = None) -> Label:
        if grid is None:
            return np.asarray(probabilities.argmax(axis=0), dtype=np.uint8)
        return restore(probabilities, grid)

    def tally(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(images, structures, 3): the pixels in both masks, in the prediction and in the label."""
        predicted, labels = logits.max(1).indices.flatten(1), labels.flatten(1)
        pairs = ((predicted == index, labels == index) for index in range(1, len(self.classes)))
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
