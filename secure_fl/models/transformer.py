"""`dinov2` and `sam`: a frozen vision transformer, adapters in its last blocks, and a readout."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.model import ModelConfig
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.block_adapters import BlockAdapter, make_block_adapter
from secure_fl.models.decoder import image_for_readout, make_readout, resize
from secure_fl.models.h_sam import TwoStageDecoder, read_shape
from secure_fl.models.network import Features, Network
from secure_fl.models.photographic import require_photographic
from secure_fl.models.trunks import Trunk, as_map, blank_trunk, pretrained_trunk
from secure_fl.models.two_way import Shape

_CELL = 4
"""Patches are too coarse for outlines, so the decoder also reads the image, in cells this wide."""


class _AdaptedTransformer(Network):
    """Everything before the first adapter is the frozen stage, and can be cached."""

    def __init__(self, config: StudyConfig, trunk: Trunk) -> None:
        super().__init__()
        self.trunk, self.settings = trunk, config.model
        self.architecture = trunk.architecture
        rows, columns = (max(1, round(size / trunk.patch)) for size in config.image_size)
        self.grid = (rows, columns)
        self.first = trunk.depth - _adapted_blocks(config.model, trunk.depth)
        self.adapters: Any = nn.ModuleList(
            make_block_adapter(config.model, trunk.width) for _ in range(self.first, trunk.depth)
        )

    def encode(self, images: Tensor) -> Features:
        trunk, grid, plain = self.trunk, self.grid, BlockAdapter()
        tokens = trunk.embed(trunk.normalise(resize(images, [n * trunk.patch for n in grid])))
        for block in range(self.first):
            tokens = plain.feed(trunk, block, plain.attend(trunk, block, tokens, grid), grid)
        if not self.adapters[0].changes_attention:
            tokens = plain.attend(trunk, self.first, tokens, grid)
        return (tokens,)

    def adapt(self, tokens: Tensor) -> Tensor:
        """From the frozen stage's tokens to the encoder's last feature map."""
        for block, adapter in enumerate(self.adapters, self.first):
            if block > self.first or adapter.changes_attention:
                tokens = adapter.attend(self.trunk, block, tokens, self.grid)
            tokens = adapter.feed(self.trunk, block, tokens, self.grid)
        return self.trunk.output(tokens, self.grid)


class _WithReadout(_AdaptedTransformer):
    """A small readout, on the frozen stage's tokens, the encoder's output and the image."""

    def __init__(self, config: StudyConfig, trunk: Trunk) -> None:
        super().__init__(config, trunk)
        self.whole_cells = [math.ceil(size / _CELL) * _CELL for size in config.image_size]
        self.segments = config.outputs.per_pixel
        detail = [config.input_channels * _CELL**2] if self.segments else []
        self.readout = make_readout(config, [*detail, trunk.width, trunk.output_width])

    @property
    def head(self) -> nn.Module:
        return self.readout.head

    def encode(self, images: Tensor) -> Features:
        if not self.segments:
            return super().encode(images)
        cells = F.pixel_unshuffle(4 * resize(images, self.whole_cells) - 2, _CELL)
        return *super().encode(images), *image_for_readout(self.settings, images), cells

    def decode(self, features: Features) -> Tensor:
        tokens, *detail = features
        early = as_map(F.layer_norm(tokens, tokens.shape[-1:]), self.grid)
        logits: Tensor = self.readout([*detail, early, self.adapt(tokens)])
        return logits


class _WithTwoStages(_AdaptedTransformer):
    """H-SAM's two mask decoders, on the encoder's output."""

    def __init__(self, config: StudyConfig, trunk: Trunk, shape: Mapping[str, Any]) -> None:
        super().__init__(config, trunk)
        self.architecture = {**trunk.architecture, "decoder": dict(shape)}
        self.readout = TwoStageDecoder(Shape(**shape), config.outputs, config.image_size)

    @property
    def head(self) -> nn.Module:
        return self.readout.head

    def by_class(self) -> list[nn.Module]:
        return self.readout.by_class()

    def pretrained(self) -> list[nn.Parameter]:
        return list(self.readout.from_sam().values())

    def decode(self, features: Features) -> Tensor:
        logits: Tensor = self.readout(self.adapt(features[0]))
        return logits


def _adapted_blocks(config: ModelConfig, depth: int) -> int:
    usual = math.ceil(depth / 3) if config.adapter == "bottleneck" else depth
    if (blocks := config.adapter_blocks or usual) > depth:
        raise ConfigError(
            f"model.adapter_blocks: the encoder has {depth} blocks. Give at most that"
        )
    return blocks


def build_transformer(config: StudyConfig, architecture: Mapping[str, Any] | None) -> Network:
    """Build the network. With a saved `architecture` its encoder is blank, for saved weights."""
    require_photographic(config)
    backbone = config.model.backbone
    weights = config.model.weights or USUAL_WEIGHTS[backbone]
    if architecture is None:
        trunk = pretrained_trunk(backbone, weights)
    else:
        trunk = blank_trunk(backbone, architecture)
    if config.model.decoder != "h_sam" or not config.outputs.per_pixel:
        return _WithReadout(config, trunk)
    if architecture is not None:
        return _WithTwoStages(config, trunk, architecture["decoder"])
    network = _WithTwoStages(config, trunk, read_shape(weights))
    network.readout.load_sam(weights)
    return network
