"""Stopping a model that is too large for this machine, before its weights are filled in."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from secure_fl.errors import ConfigError


@contextmanager
def within_memory() -> Iterator[None]:
    """Raise `ConfigError` once the layers being built would take half of this machine's memory.

    A layer registers a weight before it writes to it, so until then the weight takes no memory.
    """
    most, total = psutil.virtual_memory().total // 2, 0
    sizes: dict[tuple[int, str], int] = {}

    def count(layer: nn.Module, name: str, weight: nn.Parameter) -> None:
        nonlocal total
        size = 0 if isinstance(weight, nn.UninitializedParameter) else weight.nbytes
        # Loading pretrained weights registers the same ones again.
        total += size - sizes.get((id(layer), name), 0)
        sizes[id(layer), name] = size
        if total > most:
            raise ConfigError(
                "model: its weights alone would take over half of the site's memory. Choose a "
                "smaller `model.width` or `model.arguments`"
            )

    with register_module_parameter_registration_hook(count):
        yield
