"""What differs between a CPU and a GPU."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from secure_fl.device_errors import is_gpu_fault, is_out_of_memory
from secure_fl.errors import RunError

_Module = TypeVar("_Module", bound=nn.Module)

# For each frozen parameter, its one copy on each device.
_COPIES: Any = WeakIdKeyDictionary()

_MISFIT = re.compile("too old|insufficient|kernel image|PTX")
_FITTING = "a build of PyTorch for this GPU and driver, as `scripts/setup` does"


def gpu_fault() -> str | None:
    """Why this build of PyTorch cannot use the machine's NVIDIA GPU. None if it can, or has none.

    Raises `RunError` if the GPU itself has failed, since a new process may well be able to use it.
    """
    # The count comes from the driver's own library, so it includes a GPU that CUDA cannot start.
    if not torch.cuda.device_count():
        if torch.backends.cuda.is_built() or not _driver_lists_a_gpu():
            return None
        return f"PyTorch {torch.__version__} is built without CUDA. Install {_FITTING}"
    try:
        torch.ones(1, device="cuda").cpu()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        if is_out_of_memory(error):
            return None
        if is_gpu_fault(error) and torch.cuda.is_available() and not _MISFIT.search(cause):
            raise RunError(
                f"the GPU has failed ({cause}). Start again. If that recurs, have the GPU "
                "checked, or choose the device `cpu`."
            ) from error
        return (
            f"PyTorch {torch.__version__} cannot use this machine's GPU ({cause}). Update the "
            f"NVIDIA driver, or install {_FITTING}"
        )
    return None


def _driver_lists_a_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        return (
            b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout
        )
    except (OSError, subprocess.TimeoutExpired):
        return False


def copied_to(network: _Module, device: torch.device) -> _Module:
    """Return the network on `device`, and leave in place what it shares with other networks.

    `Module.to` would move those frozen layers for all of them. On the device they are shared again.
    """
    if device.type == "cpu":
        return network
    frozen: dict[int, Any] = {}
    for parameter in network.parameters():
        if not parameter.requires_grad:
            copies = _COPIES.setdefault(parameter, {})
            if device not in copies:
                copies[device] = nn.Parameter(parameter.to(device), requires_grad=False)
            frozen[id(parameter)] = copies[device]
    return deepcopy(network, frozen).to(device)


def uses_bfloat16(device: torch.device, wanted: bool) -> bool:
    """Whether to compute in mixed precision. A T4 or V100 only emulates bfloat16, slowly."""
    on_cuda = wanted and device.type == "cuda"
    return on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device, wanted: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device, wanted))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 mean all its digits. By default, recent GPUs convolve with ten bits of them."""
    backends: Any = torch.backends
    cudnn, cpu = backends.cudnn, backends.mkldnn
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn)
    with ExitStack() as undo:
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # The older flags must agree with the newer ones. Once a user has set a newer one, reading
        # an older one raises, and it no longer matters.
        for backend in (cudnn, backends.cuda.matmul):
            with suppress(RuntimeError):
                if backend.allow_tf32:
                    backend.allow_tf32 = False
                    undo.callback(setattr, backend, "allow_tf32", True)
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the CPU without waiting for the work that the device has queued."""
    return tensor.to(device, non_blocking=device.type == "cuda")
