"""`unet` and `segresnet`, trained from random weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from secure_fl.config.outputs import Outputs
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.adapters import CONVOLUTIONS
from secure_fl.models.decoder import bias_to_background
from secure_fl.models.ladder import Ladder, crop, monai_network, unroll
from secure_fl.models.network import Features, Network

_WIDTH = 8
_FIXED = ("spatial_dims", "in_channels", "out_channels", "use_conv_final")


class _FromScratch(Network):
    output: nn.Module

    def __init__(self, ladder: Ladder) -> None:
        super().__init__()
        self.ladder = ladder

    @property
    def head(self) -> nn.Module:
        return self.output

    def encode(self, images: Tensor) -> Features:
        return (4 * images - 2,)

    def _descend(self, images: Tensor) -> list[Tensor]:
        x = self.ladder.pad(images).contiguous()
        return [x := down(x) for down in self.ladder.downs]


class _Segmenter(_FromScratch):
    def __init__(self, ladder: Ladder, channels: int, outputs: Outputs) -> None:
        super().__init__(ladder)
        # Each channel is normalised by itself, or a small structure would never stand out.
        self.norm = nn.GroupNorm(channels, channels)
        self.output = CONVOLUTIONS[len(ladder.multiple)](channels, len(outputs), 1)
        bias_to_background(self.output, outputs)

    def decode(self, features: Features) -> Tensor:
        *skips, x = self._descend(features[0])
        for up in self.ladder.ups:
            x = up(x, skips.pop())
        x = nn.functional.leaky_relu(self.norm(self.ladder.last(x)))
        logits: Tensor = self.output(crop(x, features[0].shape[2:]).contiguous())
        return logits


class _Classifier(_FromScratch):
    def __init__(self, ladder: Ladder, channels: int, classes: int) -> None:
        super().__init__(Ladder(list(ladder.downs), [], nn.Identity(), ladder.multiple))
        self.norm = nn.GroupNorm(1, channels)
        self.output = nn.Linear(channels, classes)

    def decode(self, features: Features) -> Tensor:
        x = nn.functional.leaky_relu(self.norm(self._descend(features[0])[-1]))
        logits: Tensor = self.output(x.flatten(2).mean(2))
        return logits


@contextmanager
def built_by_monai(config: StudyConfig) -> Iterator[None]:
    """Refuse arguments that the study decides, and explain those that MONAI refuses."""
    model = config.model
    if fixed := [key for key in _FIXED if key in model.arguments]:
        raise ConfigError(
            f"model.arguments.{fixed[0]}: follows from `image_size`, `channels` and `classes`. "
            "Remove it"
        )
    try:
        yield
    except (TypeError, ValueError, RuntimeError, IndexError, AssertionError) as error:
        raise ConfigError(
            f"model.arguments: MONAI cannot build this {model.backbone}: {error}. "
            "Give the arguments of its constructor"
        ) from None


def has_dp(config: StudyConfig) -> bool:
    """Per-sample gradients can follow neither work in place nor channels that come last."""
    return any(map(config.dp_at, config.site_names))


def lay_out(stages: nn.Module, config: StudyConfig) -> None:
    """Put the channels of volumes last, which takes about 40% off a step on a CPU."""
    if len(config.image_size) == 3 and not has_dp(config):
        stages.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]


def build_from_scratch(config: StudyConfig) -> Network:
    model = config.model
    with built_by_monai(config):
        ladder = unroll(monai_network(model.backbone, _defaults(config) | model.arguments))
        falling, _, out = ladder.widths(config.input_channels)
    lay_out(ladder, config)
    if not config.outputs.per_pixel:
        return _Classifier(ladder, falling[-1], len(config.outputs))
    return _Segmenter(ladder, out, config.outputs)


def _defaults(config: StudyConfig) -> dict[str, Any]:
    """MONAI's arguments for a small network. Its group norm suits DP: it never mixes patients."""
    width = config.model.width or _WIDTH
    both = {
        "spatial_dims": len(config.image_size),
        "in_channels": config.input_channels,
        "out_channels": width,
        "act": "leakyrelu",
        "norm": ("group", {"num_groups": math.gcd(width, 2)}),
    }
    if config.model.backbone == "segresnet":
        return both | {"init_filters": width, "blocks_down": (1, 1, 1, 1), "use_conv_final": False}
    channels = tuple(width * 2**level for level in range(4))
    return both | {"channels": channels, "strides": (2, 2, 2), "num_res_units": 2}
