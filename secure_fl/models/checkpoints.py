"""Finding a network's weights in a torch checkpoint, without running any code that it holds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secure_fl.errors import ConfigError

# Where training scripts keep the network, if a checkpoint holds several sets of tensors.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "network_weights", "net", "network")
_DEEPEST = 4


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    found = dict(_tensor_sets(_load(path), ()))
    if not found:
        raise ConfigError(
            f"model.weights: {path} holds no weights. Save the model's `state_dict()`"
        )
    usual = [keys for key in _USUAL_KEYS for keys in found if keys[-1:] == (key,)]
    chosen = [keys for keys in usual if keys[-1] == usual[0][-1]] or list(found)
    if len(chosen) > 1:
        places = ", ".join(".".join(keys) or "the top" for keys in chosen[:5])
        raise ConfigError(
            f"model.weights: {path} holds several sets of weights (under {places}). Save the one "
            "that you mean in a file of its own"
        )
    return {name: Tensor.as_subclass(t.detach(), Tensor) for name, t in found[chosen[0]].items()}


def _load(path: Path) -> object:
    # A best score is often saved beside the weights as a NumPy number, which is only data.
    scalar = np.float64(0).__reduce__()[0]
    numbers: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    numbers += [type(np.dtype(name)) for name in ("f2", "f4", "f8", "i4", "i8", "?")]
    try:
        with torch.serialization.safe_globals(numbers):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ConfigError(f"model.weights: {path}: {error.strerror}. Copy it again") from None
    except Exception:
        # Torch's own message advises turning the protection off.
        raise ConfigError(
            f"model.weights: {path} is damaged, or holds objects besides tensors and numbers. "
            "Those are never loaded, because they can run code. Save it again with "
            "`torch.save(model.state_dict(), FILE)`"
        ) from None


def _tensor_sets(
    value: object, keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """Yield each mapping from names to tensors. An optimiser's state has numbers for keys."""
    if not isinstance(value, Mapping) or len(keys) > _DEEPEST:
        return
    named = {key: item for key, item in value.items() if isinstance(key, str)}
    tensors = {key: item for key, item in named.items() if isinstance(item, Tensor)}
    if any(tensor.ndim for tensor in tensors.values()):
        yield keys, tensors
    for key, item in named.items():
        yield from _tensor_sets(item, (*keys, key))
