"""Input for the backbones that were pretrained on RGB photographs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.devices import send

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def require_photographic(config: StudyConfig) -> None:
    """Refuse input that a backbone pretrained on RGB pictures cannot take."""
    if len(config.image_size) != 2 or config.input_channels not in (1, 3):
        raise ConfigError(
            f"model.backbone: {config.model.backbone} takes 2D images of 1 or 3 channels. "
            "Use `unet` or `segresnet` instead"
        )


def normalised(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Scale grey or RGB images as in pretraining. The result has three channels."""
    centre, spread = (
        # A trace records the device of `send` as fixed, and that of `type_as` as the images'.
        send(torch.tensor(values, dtype=images.dtype), images.device).type_as(images).view(-1, 1, 1)
        for values in (mean, std)
    )
    return (images.expand(-1, 3, -1, -1) - centre) / spread
