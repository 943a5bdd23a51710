"""`resnet18`: a pretrained ResNet-18 to its third stage, with adapters and a readout."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import monai
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.study import StudyConfig
from secure_fl.models.adapters import make_adapter
from secure_fl.models.decoder import image_for_readout, make_readout
from secure_fl.models.network import Features, Network
from secure_fl.models.photographic import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    normalised,
    require_photographic,
)
from secure_fl.models.weights import fill, read_tensors

_WEIGHTS = USUAL_WEIGHTS["resnet18"]
_CHANNELS = (64, 128, 256)
_BLOCKS = 2


class _ResNet(Network):
    def __init__(self, config: StudyConfig, stages: nn.ModuleList) -> None:
        super().__init__()
        self.settings, self.stages = config.model, stages
        self.adapters = nn.ModuleList(make_adapter(config.model, c) for c in self._adapted())
        self.readout = make_readout(config, _CHANNELS)

    @abstractmethod
    def _adapted(self) -> Sequence[int]:
        """The channels at each adapter."""

    @property
    def head(self) -> nn.Module:
        return self.readout.head


class FrozenResNet(_ResNet):
    """Adapters read the second and third stages, so that all frozen computation can be cached."""

    def _adapted(self) -> Sequence[int]:
        return _CHANNELS[1:]

    def encode(self, images: Tensor) -> Features:
        x = _normalised(images)
        maps = [_on_one_scale(x := stage(x)) for stage in self.stages]
        return *image_for_readout(self.settings, images), *maps

    def decode(self, features: Features) -> Tensor:
        adapted = [adapter(x) for adapter, x in zip(self.adapters, features[-2:], strict=True)]
        logits: Tensor = self.readout((*features[:-2], *adapted))
        return logits


class AdaptedResNet(_ResNet):
    """An adapter follows each block after the first stage, so that later blocks build on it."""

    def _adapted(self) -> Sequence[int]:
        return [channels for channels in _CHANNELS[1:] for _ in range(_BLOCKS)]

    def encode(self, images: Tensor) -> Features:
        return *image_for_readout(self.settings, images), self.stages[0](_normalised(images))

    def decode(self, features: Features) -> Tensor:
        *maps, x = features
        maps.append(_on_one_scale(x))
        adapters = iter(self.adapters)
        for stage in self.stages[1:].children():
            for block in stage.children():
                x = block(x.contiguous(memory_format=torch.channels_last))
                x = next(adapters)(x) if self.adapters else x
            maps.append(_on_one_scale(x))
        logits: Tensor = self.readout(maps)
        return logits


class TrainedResNet(AdaptedResNet):
    """No adapters: the second and third stages' convolutions learn. BatchNorm stays frozen."""

    def __init__(self, config: StudyConfig, stages: nn.ModuleList) -> None:
        super().__init__(config, deepcopy(stages))
        for module in self.stages[1:].modules():
            if isinstance(module, nn.Conv2d):
                module.requires_grad_(True)

    def _adapted(self) -> Sequence[int]:
        return ()

    def pretrained(self) -> list[nn.Parameter]:
        return list(self.stages.parameters())


_ENCODERS: dict[str, type[FrozenResNet | AdaptedResNet]] = {
    "frozen": FrozenResNet,
    "adapted": AdaptedResNet,
    "trained": TrainedResNet,
}


def _normalised(images: Tensor) -> Tensor:
    pixels = normalised(images, IMAGENET_MEAN, IMAGENET_STD)
    return pixels.contiguous(memory_format=torch.channels_last)


def _on_one_scale(x: Tensor) -> Tensor:
    """Standardise each image's map, so that its contrast does not matter."""
    return F.group_norm(x.contiguous(), 1)


def _resnet() -> Any:
    return monai.networks.nets.ResNet(
        "basic",
        [2, 2, 2, 2],
        [*_CHANNELS, 512],
        spatial_dims=2,
        conv1_t_stride=2,
        num_classes=1000,
        bias_downsample=False,
    )


def _stages(net: Any) -> nn.ModuleList:
    first = nn.Sequential(net.conv1, net.bn1, net.act, net.maxpool, net.layer1)
    net.to(memory_format=torch.channels_last)  # a third faster on a CPU
    return nn.ModuleList([first, net.layer2, net.layer3]).requires_grad_(False).eval()


@cache
def _frozen_stages(weights: str) -> nn.ModuleList:
    # Built without storage: initialising weights would be wasted, and would advance the generator.
    with torch.device("meta"):
        net = _resnet()
    net.layer4 = net.fc = nn.Identity()
    tensors = read_tensors(weights)
    used = {name: t for name, t in tensors.items() if not name.startswith(("layer4.", "fc."))}
    fill(net, used, weights, "Give the weights of a ResNet-18, named as timm names them")
    return _stages(net)


def build_resnet18(config: StudyConfig, pretrained: bool = True) -> Network:
    """Build the network. Without `pretrained` its backbone is blank, for saved weights."""
    require_photographic(config)
    stages = _frozen_stages(config.model.weights or _WEIGHTS) if pretrained else _stages(_resnet())
    return _ENCODERS[config.model.encoder](config, stages)
