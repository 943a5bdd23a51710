"""Running a network on whole preprocessed images."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.liveness import note_progress
from secure_fl.models.windows import Box, Windows

Image = NDArray[np.float32]
Inferer = Callable[[Tensor, nn.Module], Tensor]
"""Runs a network on a batch, as MONAI's inferers do."""

_VALUES_A_BATCH = 2**18
# A GPU is idle on one window. A network is taken to be at least this many channels wide.
_WINDOWS_ON_A_GPU, _VALUES_ON_A_GPU, _LEAST_WIDTH = 4, 2**26, 16


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


def _run(network: nn.Module, images: Sequence[Image], inferer: Inferer | None = None) -> Tensor:
    batch = torch.from_numpy(np.stack(images)).to(_device(network))
    with _evaluating(network):
        logits: Tensor = inferer(batch, network) if inferer else network(batch)
    # A MONAI `MetaTensor` would slow down every later operation.
    return logits.as_subclass(Tensor)


def windows_of(
    network: nn.Module,
    read: Callable[[Box], Image],
    shape: Sequence[int],
    window: Sequence[int],
    outputs: int = 1,
) -> Windows:
    """`shape` is the image's (channels, *axes), and `read` gives a part of it."""
    pixels = math.prod(window)
    at_once = max(1, _VALUES_A_BATCH // (shape[0] * pixels))
    if _device(network).type != "cpu":
        fitting = _VALUES_ON_A_GPU // (pixels * max(outputs, _LEAST_WIDTH))
        at_once = max(at_once, min(_WINDOWS_ON_A_GPU, fitting))
    return Windows(partial(_run, network), read, shape[1:], window, at_once)


def _batches(images: Iterable[Image]) -> Iterator[Sequence[Image]]:
    for shape, alike in groupby(images, key=lambda image: image.shape):
        while batch := list(islice(alike, max(1, _VALUES_A_BATCH // math.prod(shape)))):
            yield batch


def logits_of(
    network: nn.Module, images: Iterable[Image], inferer: Inferer | None = None
) -> Iterator[Tensor]:
    """Yield the images' logits in batches."""
    for batch in _batches(images):
        yield _run(network, batch, inferer).cpu()
        note_progress()
