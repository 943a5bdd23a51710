"""Refusing, before any training, a model or loss that would break the guarantee.

Beyond the known offenders, the model is tried on random images: no image's gradient may depend
on another image, and each must equal what autograd gives for that image alone. This catches
mistakes. It cannot catch model code that sets out to leak.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from secure_fl.errors import ConfigError
from secure_fl.privacy.gradients import ImageGradients, LayerError

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and labels to one value an image."""

# Between runs on batches of one shape, and between a batch and single images, whose kernels differ.
_SAME = 1e-4
_CLOSE = 2e-2


class _LossError(Exception):
    pass


def validated_gradients(
    network: nn.Module, loss: Loss, images: Tensor, labels: Tensor
) -> ImageGradients:
    """Try the model on three random images. Raises `ConfigError` if it is unfit for DP."""
    with on_trial(network):
        problems = _statistics_layers(network)
        if not any(p.requires_grad for p in network.parameters()):
            problems.append("the model has no trainable parameter")
        if not problems:
            try:
                gradients = ImageGradients(network)
                problems = _trial(network, gradients, loss, images, labels)
            except (LayerError, _LossError) as error:
                problems = [str(error)]
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise ConfigError(f"model: it cannot be trained with `dp`:{listed}")
    return gradients


def _statistics_layers(network: nn.Module) -> list[str]:
    problems = []
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
            cause = "mixes patients. Freeze it with its stored statistics, or use GroupNorm"
            problems.append(str(LayerError(name, layer, cause)))
        elif isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
            cause = "keeps statistics of the data. Set `track_running_stats=False`"
            problems.append(str(LayerError(name, layer, cause)))
    return problems


def _trial(
    network: nn.Module, gradients: ImageGradients, loss: Loss, images: Tensor, labels: Tensor
) -> list[str]:
    def losses(picks: list[int]) -> Tensor:
        values = loss(network(images[picks]), labels[picks])
        if values.shape != (len(picks),):
            raise _LossError("the loss must give one value an image. Turn its reduction off")
        return values

    before = _checksums(network)
    together = gradients(partial(losses, [0, 1]))
    if changed := [name for name, now in _checksums(network).items() if now != before.get(name)]:
        return [f"{name} absorbs training data in `forward`. Keep it fixed" for name in changed]
    if not together.isfinite().all():
        return ["its gradients on random images are not finite. Check its initial weights"]
    swapped = (gradients(partial(losses, [0, 2]))[0], gradients(partial(losses, [2, 1]))[1])
    if _differ(torch.stack(swapped), together, _SAME):
        return [_what_mixes(network, images)]
    alone = torch.stack([_autograd(gradients, losses([i])) for i in range(2)])
    floor = float(alone.cpu().double().norm()) * _SAME
    parts = zip(*(rows.split(gradients.sizes, dim=1) for rows in (together, alone)), strict=True)
    return [
        f"parameter {name} gets a different gradient in a batch than alone. Use it only inside "
        "its own layer's `forward`, and scale nothing by the size of the batch"
        for name, (ours, true) in zip(gradients.parameters, parts, strict=True)
        if _differ(ours, true, _CLOSE, floor)
    ]


def _autograd(gradients: ImageGradients, value: Tensor) -> Tensor:
    parameters = list(gradients.parameters.values())
    found = torch.autograd.grad(value.sum(), parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def _checksums(network: nn.Module) -> dict[str, int]:
    """Checksum buffers and parameters: a moving average in either would bypass the noise."""
    kinds = {"parameter": network.named_parameters(), "buffer": network.named_buffers()}
    return {
        f"{kind} {name}": zlib.crc32(
            tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
        )
        for kind, tensors in kinds.items()
        for name, tensor in tensors
    }


def _differ(found: Tensor, expected: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    # In single precision, the norms of tiny values are 0, and those of huge ones infinite.
    found, expected = found.cpu().double(), expected.cpu().double()
    return not bool((found - expected).norm() <= tolerance * expected.norm() + floor)


def _what_mixes(network: nn.Module, images: Tensor) -> str:
    """Name the first layer whose output for an image changes with the image beside it."""
    layers = dict(network.named_modules())
    for row, picks in enumerate(([0, 2], [2, 1])):
        before, after = _outputs(network, images[:2], row), _outputs(network, images[picks], row)
        for name, output in before.items():
            if name in after and _differ(after[name], output, _SAME / 10):
                cause = "mixes the images of a batch, or is random. Make it treat each alone"
                return str(LayerError(name, layers[name], cause))
    return "the loss couples the images of a batch. Turn off `batch=True` and class weights"


def _outputs(network: nn.Module, images: Tensor, row: int) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.shape[:1] == images.shape[:1]:
            outputs.setdefault(name, output[row].float().clone())

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in network.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        network(images)
    return outputs


@contextmanager
def on_trial(network: nn.Module) -> Iterator[None]:
    """Turn dropout off, and nudge the weights, since zeros would hide a fault. Undone on exit."""
    modes = {layer: layer.training for layer in network.modules()}
    trainable = [p for p in network.parameters() if p.requires_grad]
    saved = [(tensor, tensor.detach().clone()) for tensor in (*trainable, *network.buffers())]
    generator = torch.Generator().manual_seed(0)
    try:
        network.train()
        for layer in network.modules():
            if "drop" in type(layer).__name__.lower() and not any(layer.children()):
                layer.eval()
        with torch.no_grad():
            for parameter in trainable:
                nudge = 0.02 * torch.randn(parameter.shape, generator=generator)
                parameter.add_(nudge.to(parameter))
        with torch.enable_grad():
            yield
    finally:
        with torch.no_grad():
            for tensor, value in saved:
                if not torch.equal(tensor, value):
                    tensor.copy_(value)
        for layer, mode in modes.items():
            layer.training = mode
