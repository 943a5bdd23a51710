"""`dynunet`: MONAI's version of nnU-Net's network, trained from random weights."""

import math
from collections.abc import Mapping
from typing import Any

import monai
from torch import Tensor, nn

from secure_fl.config.study import StudyConfig
from secure_fl.config.topology import topology
from secure_fl.errors import ConfigError
from secure_fl.models.decoder import bias_to_background
from secure_fl.models.from_scratch import built_by_monai, has_dp, lay_out
from secure_fl.models.ladder import Ladder, crop
from secure_fl.models.network import Features, Network
from secure_fl.models.trial import stack_heads

_WIDTH = 8
_WIDEST = {2: 512, 3: 320}


class _DynUNet(Network):
    """MONAI's stages, each held once. Its own class lists them twice, and keeps its last output."""

    def __init__(self, net: Any, config: StudyConfig, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        self.architecture = architecture
        strides = [monai.utils.ensure_tuple_rep(each, net.spatial_dims) for each in net.strides]
        multiple = [math.prod(axis) for axis in zip(*strides, strict=True)]
        if set(strides[0]) != {1}:
            raise ValueError("the first level's stride must be 1, since no later level undoes it")
        downs = [net.input_block, *net.downsamples, net.bottleneck]
        self.ladder = Ladder(downs, net.upsamples, nn.Identity(), multiple)
        blocks = [net.output_block, *(net.deep_supervision_heads if net.deep_supervision else ())]
        self.heads = nn.ModuleList(block.conv.conv for block in blocks)
        for head in self.heads:
            bias_to_background(head, config.outputs)
        self.ladder.widths(config.input_channels)  # Raises if the arguments do not fit together.

    @property
    def head(self) -> nn.Module:
        return self.heads[0]

    def by_class(self) -> list[nn.Module]:
        return list(self.heads)

    def encode(self, images: Tensor) -> Features:
        return (4 * images - 2,)

    def decode(self, features: Features) -> Tensor:
        x = self.ladder.pad(features[0]).contiguous()
        skips = [x := down(x) for down in self.ladder.downs][:-1]
        maps = [x := up(x, skips.pop()) for up in self.ladder.ups]
        size = features[0].shape[2:]
        if not self.training or len(self.heads) == 1:
            return crop(self.head(x), size).contiguous()
        logits = stack_heads([head(maps.pop()) for head in self.heads])
        return crop(logits, (logits.shape[2], *size))


def _by_channel(net: nn.Module) -> None:
    """Turn group norm into nnU-Net's instance norm. torch's own class for that is slower."""
    for layer in net.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.num_groups = layer.num_channels


def build_dynunet(config: StudyConfig, description: Mapping[str, Any] | None) -> Network:
    """A saved network keeps the levels in its `description`, at any other size or spacing."""
    if not config.outputs.per_pixel:
        raise ConfigError("model.backbone: dynunet only draws masks. Use `unet` for this task")
    if config.model.weights is not None:
        raise ConfigError(
            "model.weights: dynunet starts only from a model that secure-fl exported. For other "
            "weights, use `backbone: monai.networks.nets:DynUNet` or `backbone: bundle`"
        )
    dims, stated = len(config.image_size), config.model.arguments
    if ("kernel_size" in stated) != ("strides" in stated):
        raise ConfigError(
            "model.arguments: `kernel_size` and `strides` list the same levels. Give both, or "
            "neither to have them follow `image_size` and `preprocessing.spacing`"
        )
    usual = topology(config.image_size, config.preprocessing.spacing)
    levels: dict[str, Any] = {"kernel_size": usual.kernels, "strides": usual.strides}
    with built_by_monai(config):
        found = levels | dict(description or {}) | stated
        levels = {key: found[key] for key in levels}
        width, strides = config.model.width or _WIDTH, levels["strides"]
        arguments = {
            "spatial_dims": dims,
            "in_channels": config.input_channels,
            "out_channels": len(config.outputs),
            "upsample_kernel_size": strides[1:],
            "filters": [min(width * 2**level, _WIDEST[dims]) for level in range(len(strides))],
            "norm_name": ("group", {"num_groups": 1}),
            "act_name": ("leakyrelu", {"inplace": not has_dp(config)}),
            "deep_supr_num": max(1, len(strides) - 2),
        }
        net = monai.networks.nets.DynUNet(**arguments | levels | stated)
        if "norm_name" not in stated:
            _by_channel(net)
        lay_out(net, config)
        return _DynUNet(net, config, levels)
