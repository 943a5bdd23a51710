"""The user's own torch module, as a `Network`."""

from itertools import takewhile
from typing import Self

import torch
from torch import Tensor, nn

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.factory import call_factory
from secure_fl.models.network import Features, Network
from secure_fl.models.partition import partition
from secure_fl.models.trial import check_fca, check_screening, find_head, try_out
from secure_fl.models.weights import fill, read_tensors


class OwnNetwork(Network):
    """The first `cached` children of a `Sequential` are frozen, and are the stage to cache."""

    def __init__(self, module: nn.Module, head: str, cached: int) -> None:
        super().__init__()
        self.module = module
        self._head = head
        self._cached = cached

    @property
    def head(self) -> nn.Module:
        return self.module.get_submodule(self._head)

    def _children(self) -> list[nn.Module]:
        return list(self.module) if isinstance(self.module, nn.Sequential) else []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for child in self._children()[: self._cached]:
            child.eval()
        return self

    def encode(self, images: Tensor) -> Features:
        # Copied here and in `decode`, since a first layer that works in place would alter a cache.
        x = images.clone()
        for child in self._children()[: self._cached]:
            x = child(x)
        return (x,)

    def decode(self, features: Features) -> Tensor:
        x = features[0].clone()
        for child in self._children()[self._cached :] if self._cached else [self.module]:
            x = child(x)
        if not isinstance(x, Tensor):
            raise ConfigError(
                f"model.backbone: the model returns a {type(x).__name__} in training. "
                "Turn off auxiliary outputs and deep supervision"
            )
        return x


def build_own(config: StudyConfig, pretrained: bool = True) -> Network:
    """With `pretrained` off `model.weights` is not read, for saved weights to go in."""
    module = call_factory(config)
    calls = try_out(module, config)
    local = partition(module, config)
    if pretrained and (weights := config.model.weights):
        trainable = [name for name, p in module.named_parameters() if p.requires_grad]
        remedy = "Save this model's `state_dict()`; only trainable parameters may be left out"
        fill(module, read_tensors(weights), weights, remedy, optional=trainable)
    head = find_head(calls, config)
    check_screening(head, calls, config)
    check_fca(calls, local, config)
    network = OwnNetwork(module, head.name, _frozen_prefix(module, config))
    network.kept_local = frozenset(f"module.{name}" for name in local)
    return network.train()


def _frozen_prefix(module: nn.Module, config: StudyConfig) -> int:
    if not isinstance(module, nn.Sequential) or type(module).forward is not nn.Sequential.forward:
        return 0
    leading = takewhile(lambda m: not any(p.requires_grad for p in m.parameters()), module)
    x, count = torch.zeros(1, config.input_channels, *config.image_size), 0
    for index, child in enumerate(leading, 1):
        x = child(x)
        # Ends at a frozen layer: a dropout after the last one is meant to act in training.
        if isinstance(x, Tensor) and list(child.parameters()):
            count = index
    return count
