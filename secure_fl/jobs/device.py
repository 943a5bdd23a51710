"""Which device a site trains on."""

import warnings
from collections.abc import Callable
from typing import Literal

import torch

from secure_fl.federation.codes import Refusal
from secure_fl.models.devices import gpu_fault


def choose_device(
    wanted: str, warn: Callable[[str], object] = warnings.warn
) -> Literal["cpu", "cuda", "mps"]:
    """`warn` is told if `auto` takes the CPU on a machine that has a GPU."""
    if wanted == "cpu":
        return "cpu"
    if wanted == "mps" and torch.backends.mps.is_available():
        return "mps"
    fault = None if wanted == "mps" else gpu_fault()
    if wanted != "mps" and not fault and torch.cuda.is_available():
        return "cuda"
    if wanted != "auto":
        raise Refusal(
            "device", f"resources: {fault or f'PyTorch finds no `{wanted}` device here'}."
        )
    if fault:
        warn(f"resources: training on the CPU, since {fault}")
    return "cpu"


def free_device() -> None:
    """Give back the GPU memory that is only cached, since another study may have the next turn."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
