"""Running a network on whole preprocessed images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Inferer = Callable[[Tensor, nn.Module], Tensor]
"""Runs a network on a batch, as MONAI's inferers do."""

OVERLAP = 0.5
_VALUES_A_BATCH = 2**18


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


def _logits(
    network: nn.Module, images: Tensor, window: tuple[int, ...], inferer: Inferer | None
) -> Tensor:
    device = next(network.parameters()).device
    if inferer:
        return inferer(images.to(device), network).cpu()
    if images.shape[2:] == window:
        logits: Tensor = network(images.to(device)).cpu()
        return logits
    from secure_fl.models.light_monai import monai

    # The whole volume stays in main memory; only the windows visit the device.
    logits = monai.inferers.sliding_window_inference(
        images, window, 1, network, overlap=OVERLAP, mode="gaussian", sw_device=device, device="cpu"
    )
    return logits


def _batches(images: Iterable[NDArray[np.float32]]) -> Iterator[Sequence[NDArray[np.float32]]]:
    for shape, alike in groupby(images, key=lambda image: image.shape):
        while batch := list(islice(alike, max(1, _VALUES_A_BATCH // int(np.prod(shape))))):
            yield batch


def logits_of(
    network: nn.Module,
    images: Iterable[NDArray[np.float32]],
    window: tuple[int, ...],
    inferer: Inferer | None = None,
) -> Iterator[Tensor]:
    """Yield the images' logits in batches. An image larger than `window` gets a sliding window."""
    for batch in _batches(images):
        stacked = torch.from_numpy(np.stack(batch))
        with _evaluating(network):
            logits = _logits(network, stacked, window, inferer)
        yield logits
