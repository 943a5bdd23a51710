"""`resnet18`: a frozen, pretrained ResNet-18 to its third stage, with adapters and a readout."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.study import StudyConfig
from secure_fl.models.adapters import make_adapter
from secure_fl.models.decoder import make_readout
from secure_fl.models.light_monai import monai
from secure_fl.models.network import Features, Network
from secure_fl.models.weights import fill, read_tensors, require_photographic

_WEIGHTS = "timm/resnet18.a1_in1k"
_CHANNELS = (64, 128, 256)
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class AdaptedResNet(Network):
    """Adapters read the second and third stages, so that all frozen computation can be cached."""

    def __init__(self, config: StudyConfig, stages: nn.ModuleList) -> None:
        super().__init__()
        self.stages = stages
        self.adapters = nn.ModuleList(make_adapter(config.model, c) for c in _CHANNELS[1:])
        self.readout = make_readout(config, _CHANNELS)

    @property
    def head(self) -> nn.Module:
        return self.readout.head

    def encode(self, images: Tensor) -> Features:
        mean, deviation = (images.new_tensor(v).view(3, 1, 1) for v in (_MEAN, _DEVIATION))
        x = ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)
        maps = []
        for stage in self.stages:
            x = stage(x)
            # Each image's map on one scale, whatever its contrast.
            maps.append(F.group_norm(x.contiguous(), 1))
        return tuple(maps)

    def decode(self, features: Features) -> Tensor:
        adapted = [adapter(x) for adapter, x in zip(self.adapters, features[1:], strict=True)]
        logits: Tensor = self.readout((features[0], *adapted))
        return logits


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
    """With `pretrained` off the backbone is random and private, for saved weights to go into."""
    require_photographic(config)
    if not pretrained:
        return AdaptedResNet(config, _stages(_resnet()))
    return AdaptedResNet(config, _frozen_stages(config.model.weights or _WEIGHTS))
