"""Random initial weights that are the same bytes on every processor.

Sites must start from identical weights. torch's random integers are the same everywhere, but its
kernels turn them into floats with whatever instructions the processor has, which changes the last
bit. Here the same integers are converted in double precision and rounded once. Uniform draws,
which every built-in model uses, come out exactly as torch gives them with AVX2; normal draws
differ from torch's only in the last bits.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_BLOCK = 16
"""torch draws normal values in blocks of this many. It draws fewer in double precision itself."""


class PortableDraws(TorchDispatchMode):
    """While this context is open, random float32 tensors on the CPU are drawn portably."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in here, and keeping the compiler out would load it, for a second."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, options = func.overloadpacket.__name__, dict(kwargs or {})
        if name in _IN_PLACE and _is_plain(args[0]):
            return _IN_PLACE[name](*args, **options)
        if name not in ("randn", "randn_like") and func is not torch.ops.aten.normal.float_float:
            return func(*args, **options)
        generator = options.pop("generator", None)
        empty = torch.empty_like if name == "randn_like" else torch.empty
        tensor = empty(args[-1], **options)
        draw = _normal if _is_plain(tensor) else Tensor.normal_
        return draw(tensor, *args[:-1], generator=generator)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype == torch.float32


def _uniform(tensor: Tensor, low: float = 0.0, high: float = 1.0, **source: Any) -> Tensor:
    start, width = float(np.float32(low)), float(np.float32(high) - np.float32(low))
    # Exact in double precision, so that it rounds as one fused multiply-add does.
    return tensor.copy_(tensor.uniform_(**source).double().mul_(width).add_(start))


def _normal(tensor: Tensor, mean: float = 0.0, std: float = 1.0, **source: Any) -> Tensor:
    if tensor.numel() < _BLOCK or not tensor.is_contiguous():
        return tensor.normal_(mean, std, **source)
    flat = tensor.uniform_(**source).view(-1)
    rest = len(flat) % _BLOCK
    _box_muller(flat[: len(flat) - rest], mean, std)
    if rest:
        _box_muller(flat[-_BLOCK:].uniform_(**source), mean, std)
    return tensor


def _box_muller(uniform: Tensor, mean: float, std: float) -> None:
    """SciPy's functions are scalar code. NumPy's and torch's depend on the processor."""
    halves = uniform.detach().double().numpy().reshape(-1, 2, _BLOCK // 2)
    radius, degrees = np.sqrt(-2 * special.log1p(-halves[:, 0])), 360 * halves[:, 1]
    normal = np.stack([radius * special.cosdg(degrees), radius * special.sindg(degrees)], axis=1)
    uniform.copy_(torch.from_numpy(normal.ravel() * std + mean))


def _erfinv(tensor: Tensor) -> Tensor:
    """Truncated normal draws go through this."""
    return tensor.copy_(torch.as_tensor(special.erfinv(tensor.detach().double().numpy())))


_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "uniform_": _uniform,
    "normal_": _normal,
    "erfinv_": _erfinv,
}
