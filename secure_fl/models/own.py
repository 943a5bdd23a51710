"""The user's own torch module, or the network of a MONAI bundle, as a `Network`."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn

from secure_fl.config.code import Factory
from secure_fl.config.model import BUNDLE
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.factory import FactoryKind, build
from secure_fl.models.network import Features, Network
from secure_fl.models.partition import partition
from secure_fl.models.scripting import Traced
from secure_fl.models.trial import (
    check_fca,
    check_screening,
    find_head,
    stack_heads,
    try_out,
    try_training,
)
from secure_fl.models.weights import fill, read_tensors, unwrapped, without_old_head

_KIND = FactoryKind("model.backbone", "a model", nn.Module, "torch.nn.Module")


class OwnNetwork(Network):
    """Wraps a module. If it is a `Sequential`, its first `cached` children are the frozen stage."""

    def __init__(self, module: nn.Module, head: str, cached: int) -> None:
        super().__init__()
        self.module = module
        self._head = head
        self._cached = cached
        self.architecture: Mapping[str, Any] = {}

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
        return stack_heads(x)

    def __prepare_scriptable__(self) -> nn.Module:
        return Traced(self, self.input_shape, built_in=False)


def build_own(config: StudyConfig, description: Mapping[str, Any] | None) -> Network:
    """Build and vet the model. With a saved `description`, `model.weights` is not read."""
    module, architecture = _module(config, description)
    uses = try_out(module, config)
    local = partition(module, config)
    head = find_head(uses, config)
    if description is None and (weights := config.model.weights):
        _load(module, weights, head.name)
    if description is None:
        try_training(module, config)
    check_screening(head, uses, config)
    check_fca(uses, local, config)
    network = OwnNetwork(module, head.name, _frozen_prefix(module, config))
    network.architecture = architecture
    network.kept_local = frozenset(f"module.{name}" for name in local)
    network.folded = frozenset(f"module.{use.name}" for use in uses if not use.by_image)
    return network.train()


def _module(
    config: StudyConfig, description: Mapping[str, Any] | None
) -> tuple[nn.Module, Mapping[str, Any]]:
    model = config.model
    if model.backbone == BUNDLE:
        from secure_fl.models.bundles import build_architecture, read_architecture

        architecture = read_architecture(config) if description is None else description
        return build_architecture(architecture), architecture
    module = build(_KIND, Factory(factory=model.backbone, arguments=model.arguments), config)
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"model.backbone: {model.backbone} returned a {type(module).__name__}. Return a "
            "torch.nn.Module"
        )
    return module, {}


def _load(module: nn.Module, weights: str, head: str) -> None:
    named = module.named_parameters(remove_duplicate=False)
    trainable = [name for name, parameter in named if parameter.requires_grad]
    tensors = without_old_head(unwrapped(read_tensors(weights), module), module, head, trainable)
    remedy = "Save this model's `state_dict()`; only trainable parameters may be left out"
    fill(module, tensors, weights, remedy, optional=trainable)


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
