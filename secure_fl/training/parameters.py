"""A network's weights as flat vectors, and as the state that a checkpoint holds."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from secure_fl.models.build import describe_network
from secure_fl.models.network import Network
from secure_fl.update import Vector

# Simulated sites begin alike, and so those of one process can share that copy.
_initials: WeakValueDictionary[tuple[object, ...], Vector] = WeakValueDictionary()


def flatten(tensors: Iterable[Tensor]) -> Vector:
    return torch.cat([t.detach().reshape(-1).float().cpu() for t in tensors]).numpy()


def digest_of(tensors: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


class Parameters:
    """Reads and writes the shared parameters as their difference from the initial ones."""

    def __init__(self, network: Network) -> None:
        self.shared = network.shared()
        self.sizes = [p.numel() for p in self.shared.values() if p.numel()]
        self.changing: dict[str, Tensor] = {**network.trainable(), **_changing_buffers(network)}
        """All that training can change."""
        frozen = {k: v for k, v in network.state_dict().items() if k not in self.changing}
        self.frozen_digest = digest_of(frozen)
        if architecture := describe_network(network):
            # Read from files beside the weights, such as preprocessor_config.json.
            described = json.dumps(architecture, sort_keys=True).encode()
            self.frozen_digest = hashlib.sha256(self.frozen_digest + described).digest()
        self.initial_digest = hashlib.sha256(self.frozen_digest + digest_of(self.changing)).digest()
        initial = flatten(self.shared.values())
        initial.flags.writeable = False
        self.initial = _initials.setdefault((self.initial_digest, *self.shared), initial)

    def read(self) -> Vector:
        update = flatten(self.shared.values())
        update -= self.initial
        return update

    @torch.no_grad()
    def write(self, update: Vector) -> None:
        for parameter, values in zip(self.shared.values(), self.unflatten(update), strict=True):
            parameter.copy_(values)

    def unflatten(self, update: Vector) -> Iterator[Tensor]:
        """The shared parameters that `update` stands for, one at a time, on their device."""
        ends = np.cumsum([p.numel() for p in self.shared.values()])[:-1]
        pieces = zip(np.split(self.initial, ends), np.split(update, ends), strict=True)
        for parameter, (initial, change) in zip(self.shared.values(), pieces, strict=True):
            yield torch.from_numpy(initial + change).view(parameter.shape).to(parameter.device)

    def positions_of(self, module: torch.nn.Module) -> np.typing.NDArray[np.bool_]:
        inside = {id(p) for p in module.parameters()}
        return np.concatenate([np.full(p.numel(), id(p) in inside) for p in self.shared.values()])

    def copy(self) -> dict[str, Tensor]:
        """A copy of all that training can change, for `load`."""
        return {name: tensor.detach().clone() for name, tensor in self.changing.items()}

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.changing.items():
            tensor.copy_(tensors[name])

    def finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.changing.values())


def _changing_buffers(network: Network) -> dict[str, Tensor]:
    """Buffers such as BatchNorm's statistics, except those of frozen modules."""
    stored = network.state_dict().keys()
    buffers = {}
    for prefix, module in network.named_modules():
        own = [p.requires_grad for p in module.parameters(recurse=False)]
        if not own or any(own):
            buffers.update(module.named_buffers(prefix, recurse=False))
    return {name: buffer for name, buffer in buffers.items() if name in stored}
