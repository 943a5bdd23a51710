"""The training loss. It has one value an image and never couples images, as DP needs."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SMOOTHING = 1e-5


def image_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy; for segmentation plus soft Dice, as MONAI's `DiceCELoss` on each image."""
    if logits.ndim == 2:
        return F.cross_entropy(logits.float(), labels, reduction="none")
    log_p = logits.float().flatten(2).log_softmax(1)
    classes = torch.arange(logits.shape[1], device=labels.device).view(1, -1, 1)
    truth = (labels.flatten(1).unsqueeze(1) == classes).float()
    p = log_p.exp()
    dice = (2 * (p * truth).sum(2) + _SMOOTHING) / (p.sum(2) + truth.sum(2) + _SMOOTHING)
    return 1 - dice.mean(1) - (log_p * truth).sum(1).mean(1)
