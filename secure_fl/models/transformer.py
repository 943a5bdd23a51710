"""`dinov2` and `sam`: a frozen vision transformer, an adapter beside its last MLPs, a readout."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.model import ModelConfig
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.adapters import make_adapter
from secure_fl.models.decoder import image_for_readout, make_readout
from secure_fl.models.network import Features, Network
from secure_fl.models.trunks import (
    USUAL_WEIGHTS,
    Grid,
    Trunk,
    as_map,
    blank_trunk,
    pretrained_trunk,
)
from secure_fl.models.weights import require_photographic

_BOTTLENECK_WIDTH = 16
_CELL = 4
"""Patches are too coarse for outlines, so the decoder also reads the image, in cells this wide."""


class _DenseBottleneck(nn.Module):
    """The bottleneck adapter on tokens. Adds nothing before training."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(channels, width)
        self.up = nn.Linear(width, channels)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        added: Tensor = self.up(F.gelu(self.down(tokens.contiguous())))
        return added


class _OnPatches(nn.Module):
    """A convolutional adapter on the grid of patches. The class token passes by."""

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.adapter = make_adapter(config, channels)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        added = self.adapter.branch(as_map(tokens, grid)).flatten(2).transpose(1, 2)
        return F.pad(added, (0, 0, tokens.shape[1] - added.shape[1], 0))


class AdaptedTransformer(Network):
    """Everything before the first adapter is the frozen stage, and can be cached."""

    def __init__(self, config: StudyConfig, trunk: Trunk) -> None:
        super().__init__()
        self.trunk, self.settings = trunk, config.model
        self.architecture = trunk.architecture
        rows, columns = (max(1, round(size / trunk.patch)) for size in config.image_size)
        self.grid = (rows, columns)
        self.cells = tuple(math.ceil(size / _CELL) for size in config.image_size)
        self.segments = config.outputs.per_pixel
        self.first = trunk.depth - _adapted_blocks(config.model, trunk.depth)
        self.adapters = nn.ModuleList(
            _adapter(config.model, trunk.width) for _ in range(self.first, trunk.depth)
        )
        detail = [config.input_channels * _CELL**2] if self.segments else []
        self.readout = make_readout(config, [*detail, trunk.width, trunk.output_width])

    @property
    def head(self) -> nn.Module:
        return self.readout.head

    def encode(self, images: Tensor) -> Features:
        trunk = self.trunk
        tokens = trunk.embed(trunk.normalise(_resized(images, self.grid, trunk.patch)))
        for block in range(self.first):
            tokens = trunk.attend(block, tokens, self.grid)
            tokens = tokens + trunk.feed(block, tokens)[1]
        tokens = trunk.attend(self.first, tokens, self.grid)
        if not self.segments:
            return (tokens,)
        cells = F.pixel_unshuffle(4 * _resized(images, self.cells, _CELL) - 2, _CELL)
        return tokens, *image_for_readout(self.settings, images), cells

    def decode(self, features: Features) -> Tensor:
        tokens, *detail = features
        early = as_map(F.layer_norm(tokens, tokens.shape[-1:]), self.grid)
        logits: Tensor = self.readout([*detail, early, self.adapt(tokens)])
        return logits

    def adapt(self, tokens: Tensor) -> Tensor:
        """From the frozen stage's tokens to the encoder's last feature map."""
        for block, adapter in enumerate(self.adapters, self.first):
            if block > self.first:
                tokens = self.trunk.attend(block, tokens, self.grid)
            normed, added = self.trunk.feed(block, tokens)
            tokens = tokens + added + adapter(normed, self.grid)
        return self.trunk.output(tokens, self.grid)


def _resized(images: Tensor, counts: tuple[int, ...], step: int) -> Tensor:
    size = [count * step for count in counts]
    return (
        images if list(images.shape[2:]) == size else F.interpolate(images, size, mode="bilinear")
    )


def _adapter(config: ModelConfig, channels: int) -> nn.Module:
    if config.adapter == "bottleneck":
        return _DenseBottleneck(channels, config.adapter_width or _BOTTLENECK_WIDTH)
    return _OnPatches(config, channels)


def _adapted_blocks(config: ModelConfig, depth: int) -> int:
    usual = depth if config.adapter == "sam_med2d" else math.ceil(depth / 3)
    if (blocks := config.adapter_blocks or usual) > depth:
        raise ConfigError(
            f"model.adapter_blocks: the encoder has {depth} blocks. Give at most that"
        )
    return blocks


def build_transformer(config: StudyConfig, architecture: Mapping[str, Any] | None) -> Network:
    """With `architecture` the encoder is random and private, for saved weights to go into."""
    require_photographic(config)
    backbone = config.model.backbone
    if architecture is not None:
        return AdaptedTransformer(config, blank_trunk(backbone, architecture))
    weights = config.model.weights or USUAL_WEIGHTS[backbone]
    return AdaptedTransformer(config, pretrained_trunk(backbone, weights))
