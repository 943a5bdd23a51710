"""MONAI's U-shaped networks, unrolled into stages so that adapters can go between them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import monai
import torch
from torch import Tensor, nn


class Ladder(nn.Module):
    """A U-shaped network's stages: `downs`, then each of `ups` with its skip, then `last`."""

    def __init__(
        self,
        downs: Sequence[nn.Module],
        ups: Sequence[nn.Module],
        last: nn.Module,
        multiple: Sequence[int],
    ) -> None:
        super().__init__()
        self.downs = nn.ModuleList(downs)
        self.ups = nn.ModuleList(ups)
        self.last = last
        self.multiple = tuple(multiple)

    def pad(self, images: Tensor) -> Tensor:
        """Extend the far end of each axis to a size that every stride divides."""
        axes = zip(images.shape[2:], self.multiple, strict=True)
        extra = [-size % multiple for size, multiple in axes]
        return nn.functional.pad(images, [n for far in reversed(extra) for n in (0, far)])

    def widths(self, channels: int) -> tuple[list[int], list[int], int]:
        """The channels that leave each of `downs`, each of `ups`, and `last`."""
        training = self.training
        self.eval()
        with torch.no_grad():
            x = torch.zeros(1, channels, *(2 * m for m in self.multiple))
            skips = [x := down(x) for down in self.downs]
            rising = [x := up(x, skip) for up, skip in zip(self.ups, skips[-2::-1], strict=True)]
            out = self.last(x)
        self.train(training)
        return [s.shape[1] for s in skips], [r.shape[1] for r in rising], out.shape[1]


class _Concatenate(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        out: Tensor = self.block(torch.cat([skip, x], dim=1))
        return out


class _Add(nn.Module):
    def __init__(self, upsample: nn.Module, block: nn.Module) -> None:
        super().__init__()
        self.upsample = upsample
        self.block = block

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        out: Tensor = self.block(self.upsample(x) + skip)
        return out


class _Residual(nn.Module):
    """SegResNet's block without its in-place sum, which per-sample gradients cannot follow."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.body = nn.Sequential(
            block.norm1, block.act, block.conv1, block.norm2, block.act, block.conv2
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.body(x) + x
        return out


def monai_network(backbone: str, arguments: Mapping[str, Any]) -> nn.Module:
    nets = monai.networks.nets
    network: nn.Module = {"unet": nets.UNet, "segresnet": nets.SegResNet}[backbone](**arguments)
    for module in network.modules():
        if getattr(module, "inplace", False):
            module.inplace = False  # type: ignore[assignment]
    return network


def unroll(network: nn.Module) -> Ladder:
    """The stages of a MONAI `UNet` or `SegResNet`, computing what it computes."""
    is_unet = isinstance(network, monai.networks.nets.UNet)
    return _unroll_unet(network) if is_unet else _unroll_segresnet(network)


def _unroll_unet(unet: Any) -> Ladder:
    downs, ups, level = [], [], unet.model
    strides = unet.strides[: len(unet.channels) - 1]
    for _ in strides:
        down, skip, up = level
        downs.append(down)
        ups.append(up)
        level = skip.submodule
    rising = [_Concatenate(up) for up in (*ups[:0:-1], nn.Identity())]
    by_axis = zip(*(monai.utils.ensure_tuple_rep(s, unet.dimensions) for s in strides), strict=True)
    return Ladder([*downs, level], rising, ups[0], [math.prod(axis) for axis in by_axis])


def _unroll_segresnet(net: Any) -> Ladder:
    downs = [nn.Sequential(pre, *map(_Residual, blocks)) for pre, *blocks in net.down_layers]
    dropout = [] if net.dropout_prob is None else [net.dropout]
    downs[0] = nn.Sequential(net.convInit, *dropout, downs[0])
    ups = [
        _Add(upsample, nn.Sequential(*map(_Residual, blocks)))
        for upsample, blocks in zip(net.up_samples, net.up_layers, strict=True)
    ]
    last = net.conv_final if net.use_conv_final else nn.Identity()
    return Ladder(downs, ups, last, [2 ** (len(downs) - 1)] * net.spatial_dims)


def crop(logits: Tensor, like: Sequence[int]) -> Tensor:
    """Undo `Ladder.pad`."""
    return logits[tuple(slice(size) for size in (*logits.shape[:2], *like))]
