"""Turning a network into an ONNX file, and refusing one that does not give the same logits."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from secure_fl.export.onnx_predict import INPUT, OUTPUT, open_session
from secure_fl.models.network import Network

OPSET = 17
TOLERANCE = 1e-3
"""The most that a logit may differ, as a share of the largest logit, or of 1 if that is more."""

_READ_VALUES = {"__bool__", "__int__", "__float__", "__index__", "__array__"}
_READ_VALUES |= {"item", "tolist", "numpy", "is_nonzero", "equal", "allclose"}


class Unfaithful(Exception):
    """ONNX cannot carry this network. Gives the cause; the catcher adds place and remedy."""


class _Watched(Tensor):
    """An image, or anything computed from one. A trace would freeze what Python reads of it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READ_VALUES:
            raise Unfaithful(
                f"its Python code reads an image's values (with `{name}`), and an ONNX graph "
                "would treat every image like the one that it was recorded with"
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class _InOnnxTerms(TorchFunctionMode):
    """Replaces operations that the exporter lacks, or gets wrong, by equal ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-1, -2)
        if func in (torch.movedim, Tensor.movedim) and [*map(type, args[1:])] == [int, int]:
            return func(args[0], *(axis % args[0].ndim for axis in args[1:]))
        if func is F.layer_norm:
            args = (args[0], [int(size) for size in args[1]], *args[2:])
        result = func(*args, **(kwargs or {}))
        if func is F.interpolate and kwargs.get("antialias"):
            rows, columns = (
                _filter(int(args[0].shape[axis]), int(result.shape[axis]), kwargs["mode"])
                for axis in (2, 3)
            )
            return rows @ args[0] @ columns.T
        if func in (torch.unflatten, Tensor.unflatten):
            # The exporter loses count of the axes after `unflatten`, and later steps need it.
            return args[0].reshape(-1, *map(int, result.shape[1:]))
        return result


def _filter(old: int, new: int, mode: str) -> Tensor:
    """The (new, old) matrix of an interpolation. Passing through NumPy makes it a constant."""
    matrix = F.interpolate(torch.eye(old)[None, None], (new, old), mode=mode, antialias=True)
    return torch.from_numpy(matrix[0, 0].numpy())


def _trial_images(shape: tuple[int, ...]) -> Tensor:
    """Five images of noise, on ramps of growing strength. No patient's image is needed."""
    noise = torch.rand(5, *shape, generator=torch.Generator().manual_seed(0))
    share = torch.linspace(0, 0.9, 5).view(5, *[1] * len(shape))
    return torch.lerp(noise, torch.linspace(0, 1, shape[-1]).expand_as(noise), share)


def _record(network: Network, images: Tensor, path: Path) -> None:
    # On a failure torch would print the whole graph, and it has no setting against that.
    quiet = patch.object(torch._C, "_jit_onnx_log")
    # This is torch's tracing exporter, which needs no further library.
    # Its warnings are of that choice, and of sizes, which are fixed.
    with quiet, warnings.catch_warnings(action="ignore"), _InOnnxTerms():
        torch.onnx.export(
            network,
            (images,),
            str(path),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
            opset_version=OPSET,
            dynamo=False,
        )


def _describe(path: Path, shape: tuple[int, ...], metadata: Mapping[str, str]) -> None:
    """Add the metadata, and the output's shape, which the exporter often leaves open."""
    model = onnx.load(path, load_external_data=False)
    for axis, size in zip(
        model.graph.output[0].type.tensor_type.shape.dim[1:], shape, strict=False
    ):
        axis.dim_value = size
    onnx.helper.set_model_props(model, dict(metadata))
    onnx.save(model, path)


def write_network(network: Network, path: Path, metadata: Mapping[str, str]) -> float:
    """Write a network on the CPU as ONNX. Returns how far its logits are from torch's, at most."""
    images = _trial_images(network.input_shape)
    # Other images, and another number of them, show what was wrongly recorded as a constant.
    recorded, others = images[:2], images[2:]
    with torch.no_grad():
        expected = network.eval()(others.as_subclass(_Watched)).as_subclass(Tensor).numpy()
        if not np.isfinite(expected).all():
            raise Unfaithful("its logits are NaN or infinite, so its training has diverged")
        try:
            _record(network, recorded, path)
            _describe(path, expected.shape[1:], metadata)
            (found,) = open_session(path).run([OUTPUT], {INPUT: others.numpy()})
        except (OSError, MemoryError):
            raise
        except Exception as error:  # torch and ONNX Runtime raise all kinds.
            cause = " ".join(str(error).split())[:300]
            raise Unfaithful(f"torch or ONNX Runtime cannot convert it ({cause})") from error
    if found.shape != expected.shape:
        raise Unfaithful("its ONNX graph works for only one number of images")
    difference = float(np.abs(found - expected).max())
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise Unfaithful(f"ONNX Runtime's logits differ from torch's by up to {difference:.2g}")
    return difference
