"""One gradient an image, from Opacus's per-layer rules.

Opacus's own wrapper is not used. Its backward hooks forbid in-place operations, and it computes
the unclipped gradient as well and leaves it in `.grad`. Here autograd yields only the gradient
at each layer's output, and the rules do the rest.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TypeGuard

import torch
from opacus.grad_sample import GradSampleModule
from opacus.grad_sample.functorch import prepare_layer
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight
from torch.nn.modules.conv import _ConvNd

from secure_fl.device_errors import is_gpu_fault, is_out_of_memory

_Rule = Callable[[Tensor, Tensor], Mapping[Tensor, Tensor]]
_CONVOLUTIONS: dict[type, Callable[..., Tensor]] = {
    nn.Conv1d: conv1d_weight,
    nn.Conv2d: conv2d_weight,
    nn.Conv3d: conv3d_weight,
    nn.ConvTranspose1d: conv1d_weight,
    nn.ConvTranspose2d: conv2d_weight,
    nn.ConvTranspose3d: conv3d_weight,
}


class LayerError(Exception):
    """A layer's per-image gradients cannot be had. The message names it, and holds no data."""

    def __init__(self, name: str, layer: nn.Module, cause: str) -> None:
        super().__init__(f"layer {name or '(the whole model)'} ({type(layer).__name__}) {cause}")


@dataclass(frozen=True, eq=False, repr=False)
class _LayerCall:
    name: str
    input: Tensor
    output: GradientEdge


class ImageGradients:
    """Per-image gradients of a network's trainable parameters, flattened in their order."""

    def __init__(self, network: nn.Module) -> None:
        self.parameters = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self.sizes = [p.numel() for p in self.parameters.values()]
        starts = accumulate(self.sizes, initial=0)
        self._starts: dict[Tensor, int] = dict(zip(self.parameters.values(), starts, strict=False))
        self._layers = dict(_trainable_layers(network))
        self._rules = {name: _rule(name, layer) for name, layer in self._layers.items()}

    def zeros(self, *rows: int) -> Tensor:
        device = next(iter(self.parameters.values())).device
        return torch.zeros(*rows, sum(self.sizes), dtype=torch.float32, device=device)

    def __call__(self, losses: Callable[[], Tensor]) -> Tensor:
        """Return a row for each image. `losses` runs the network and gives each image's loss."""
        with self._recording() as calls, torch.enable_grad():
            values = losses()
            total = values.sum()
        rows = self.zeros(len(values))
        if not calls or not total.requires_grad:
            return rows
        outputs = torch.autograd.grad(total, [call.output for call in calls], allow_unused=True)
        for call, output in zip(calls, outputs, strict=True):
            if output is not None:
                self._add(rows, call, output)
        return rows

    def _add(self, rows: Tensor, call: _LayerCall, output: Tensor) -> None:
        layer = self._layers[call.name]
        if call.input.shape[:1] != rows.shape[:1] or output.shape[:1] != rows.shape[:1]:
            cause = "does not get one row an image. Keep windows and tokens out of dimension 0"
            raise LayerError(call.name, layer, cause)
        try:
            with torch.no_grad():
                found = self._rules[call.name](call.input, output)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error) or is_gpu_fault(error):
                raise
            cause = "has no per-image gradient in Opacus. Freeze it, or build it of standard layers"
            raise LayerError(call.name, layer, cause) from error
        for parameter, gradient in found.items():
            if not parameter.requires_grad:
                continue
            if (start := self._starts.get(parameter)) is None:
                cause = "computes its weight in a hook. Remove `weight_norm` or pruning from it"
                raise LayerError(call.name, layer, cause)
            rows[:, start : start + parameter.numel()] += gradient.reshape(len(rows), -1)

    @contextmanager
    def _recording(self) -> Iterator[list[_LayerCall]]:
        calls: list[_LayerCall] = []
        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(_record, calls, name)))
            yield calls


def _record(
    calls: list[_LayerCall], name: str, layer: nn.Module, inputs: tuple[object, ...], output: object
) -> Tensor:
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or not isinstance(output, Tensor):
        cause = "holds parameters but is not one tensor in, one out. Freeze or move them"
        raise LayerError(name, layer, cause)
    if output.requires_grad:
        # An in-place operation on a view would route the gradient around its recorded edge.
        output = output if output._base is None else output.clone()
        calls.append(_LayerCall(name, inputs[0].detach(), get_gradient_edge(output)))
    return output


def _trainable_layers(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules with trainable parameters of their own, each once."""
    inside: list[str] = []
    for path, layer in network.named_modules():
        covered = any(not outer or path.startswith(outer + ".") for outer in inside)
        if not covered and any(p.requires_grad for p in layer.parameters(recurse=False)):
            inside.append(path)
            yield path, layer


def _rule(name: str, layer: nn.Module) -> _Rule:
    if _is_plain_convolution(layer):
        return partial(_pointwise if _is_pointwise(layer) else _convolution, layer)
    if _has_opacus_rule(layer):
        sampler = GradSampleModule.GRAD_SAMPLERS[type(layer)]
        return lambda input_, output: sampler(layer, [input_], output)
    try:
        prepare_layer(layer)
    except (NotImplementedError, RuntimeError) as error:
        cause = "is trainable and holds buffers or state, which Opacus cannot follow. Freeze it"
        raise LayerError(name, layer, cause) from error
    general = vars(layer).pop("ft_compute_sample_grad")

    def rule(input_: Tensor, output: Tensor) -> dict[Tensor, Tensor]:
        parameters = list(layer.parameters())
        found = general([p.detach() for p in parameters], input_, output)
        return dict(zip(parameters, found, strict=True))

    return rule


def _has_opacus_rule(layer: nn.Module) -> bool:
    if isinstance(layer, nn.LayerNorm) and layer.bias is None:
        return False
    return type(layer) in GradSampleModule.GRAD_SAMPLERS and not isinstance(layer, _ConvNd)


def _is_plain_convolution(layer: nn.Module) -> TypeGuard[_ConvNd]:
    return (
        isinstance(layer, _ConvNd)
        and type(layer) in _CONVOLUTIONS
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and all(
            extra < step for extra, step in zip(layer.output_padding, layer.stride, strict=True)
        )
    )


def _is_pointwise(layer: _ConvNd) -> bool:
    sizes = {*layer.kernel_size, *layer.stride, layer.groups}
    return sizes == {1} and not any(layer.padding) and not layer.transposed


def _pointwise(layer: _ConvNd, input_: Tensor, output: Tensor) -> dict[Tensor, Tensor]:
    """A 1x1 convolution's gradient is a matrix product, which is quicker than `_convolution`."""
    output = output.flatten(2)
    found = {} if layer.bias is None else {layer.bias: output.sum(2)}
    if layer.weight.requires_grad:
        found[layer.weight] = torch.bmm(output, input_.flatten(2).mT)
    return found


def _convolution(layer: _ConvNd, input_: Tensor, output: Tensor) -> dict[Tensor, Tensor]:
    """Torch's own weight gradient, with each image as a group of channels.

    Opacus's rule unfolds the input, which on a large map takes ten times as long, and which is
    silently wrong for a strided input.
    """
    found = {} if layer.bias is None else {layer.bias: output.flatten(2).sum(2)}
    if layer.weight.requires_grad:
        images, shape = len(input_), layer.weight.shape
        wide, narrow = (output, input_) if layer.transposed else (input_, output)
        found[layer.weight] = _CONVOLUTIONS[type(layer)](
            wide.flatten(0, 1)[None],
            (images * shape[0], *shape[1:]),
            narrow.flatten(0, 1)[None],
            layer.stride,
            layer.padding,
            layer.dilation,
            images * layer.groups,
        )
    return found
