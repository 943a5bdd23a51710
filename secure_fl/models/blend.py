"""Two networks whose logits are averaged: a site's own, and the one that it trained under DP."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.model import ModelConfig
from secure_fl.errors import InputError
from secure_fl.models.network import Features, Network

BLENDED = "blended_with"
"""In a network's description: the second network's `model` section and description."""
_OF_THE_SHAPE = {"backbone", "encoder", "decoder", "width"}
_OF_THE_SHAPE |= {"adapter", "adapter_width", "adapter_blocks"}


class Blend(Network):
    """`share` is that of `own`. `model` is the section that built `private`."""

    share: Tensor

    def __init__(self, own: Network, private: Network, model: ModelConfig, share: float) -> None:
        super().__init__()
        self.own, self.private = own, private
        self.register_buffer("share", torch.tensor(share, device=next(own.parameters()).device))
        second = {
            "model": model.model_dump(mode="json", include=_OF_THE_SHAPE),
            "network": getattr(private, "architecture", {}),
        }
        self.architecture = {**getattr(own, "architecture", {}), BLENDED: second}
        self.history, self.input_shape = private.history, own.input_shape

    @property
    def head(self) -> nn.Module:
        return self.own.head

    def by_class(self) -> list[nn.Module]:
        return [*self.own.by_class(), *self.private.by_class()]

    def pretrained(self) -> list[nn.Parameter]:
        return [*self.own.pretrained(), *self.private.pretrained()]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.own.train(mode)
        self.private.train(mode)
        return self

    def decode(self, features: Features) -> Tensor:
        logits: Tensor = self.share * self.own(*features)
        return logits.add((1 - self.share) * self.private(*features))


def second_of(description: Mapping[str, Any]) -> tuple[ModelConfig, Mapping[str, Any]]:
    """Read what `Blend` describes. It can name no code, for which nobody would ask trust."""
    try:
        second = description[BLENDED]
        model, network = ModelConfig.model_validate(second["model"]), dict(second["network"])
    except (ValidationError, KeyError, TypeError, ValueError):
        model = None
    if model is None or model.backbone not in USUAL_WEIGHTS or BLENDED in network:
        raise InputError(f"The model's `{BLENDED}` is damaged. Copy the model again")
    return model, network
