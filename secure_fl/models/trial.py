"""A trial of the user's model on made-up images, to learn its layers and refuse it early."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvNd

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError


@dataclass(frozen=True)
class LayerUse:
    """One use of a linear or convolutional layer."""

    name: str
    layer: nn.Linear | _ConvNd
    by_image: bool
    """Whether dimension 0 of its input was the image."""

    @property
    def outputs(self) -> int:
        layer = self.layer
        return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def try_out(module: nn.Module, config: StudyConfig) -> list[LayerUse]:
    """The layers in the order of their use. Raises unless the output is logits of the right shape.

    Two batch sizes tell the image from any other dimension that happens to be as long.
    """
    single, double = (_trace(module, config, images) for images in (1, 2))
    folded = {use.name for use in single if not use.by_image}
    return [LayerUse(c.name, c.layer, c.by_image and c.name not in folded) for c in double]


def _trace(module: nn.Module, config: StudyConfig, images: int) -> list[LayerUse]:
    uses: list[LayerUse] = []
    names = {m: name for name, m in module.named_modules() if isinstance(m, nn.Linear | _ConvNd)}

    def record(layer: nn.Linear | _ConvNd, inputs: object, output: Tensor) -> None:
        uses.append(LayerUse(names[layer], layer, output.ndim > 1 and len(output) == images))

    hooks = [layer.register_forward_hook(record) for layer in names]
    shape = (images, config.input_channels, *config.image_size)
    try:
        with torch.no_grad():
            output = module.eval()(torch.rand(shape))
    except Exception as error:
        raise ConfigError(
            f"model.backbone: {config.model.backbone} fails on a batch of shape {list(shape)} "
            f"({type(error).__name__}: {error}). Make it agree with `channels` and `image_size`"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    _check_logits(output, config, images)
    return uses


def _check_logits(output: object, config: StudyConfig, images: int) -> None:
    wanted = [images, *config.outputs.shape(config.image_size)]
    if not isinstance(output, Tensor):
        found = f"a {type(output).__name__}"
    elif list(output.shape) != wanted:
        found = f"the shape {list(output.shape)}"
    elif not output.isfinite().all():
        found = "values that are not finite"
    elif len(config.outputs) > 1 and output.min() >= 0 and (output.sum(1) - 1).abs().max() < 1e-4:
        found = "probabilities"
    else:
        return
    raise ConfigError(
        f"model.backbone: {config.model.backbone} returns {found}. Return one tensor of logits, "
        f"without a softmax, of shape {wanted}: images, then one entry for each class or region"
    )


def stack_heads(output: Tensor | Sequence[Tensor]) -> Tensor:
    """Turn the list that deep supervision gives into (images, heads, outputs, *axes)."""
    if isinstance(output, Tensor):
        return output
    size = output[0].shape[2:]
    heads = [head if head.shape[2:] == size else F.interpolate(head, size) for head in output]
    return torch.stack(heads, dim=1)


def try_training(module: nn.Module, config: StudyConfig) -> None:
    """Raise unless the output in training mode is logits too, of one head or of several."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    wanted = config.outputs.shape(config.image_size)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            images = torch.rand(2, config.input_channels, *config.image_size)
            shape = stack_heads(module.train()(images)).shape
        found = None if wanted in (shape[1:], shape[2:]) else f"gives the shape {list(shape)}"
    except Exception as error:
        found = f"gives nothing that can be used ({type(error).__name__}: {error})"
    finally:
        module.eval()
        for buffer, value in buffers:
            buffer.copy_(value)
    if found:
        raise ConfigError(
            f"model.backbone: in training mode, {config.model.backbone} {found}. Return logits, "
            "or for deep supervision a list of them with the final one first"
        )


def find_head(uses: list[LayerUse], config: StudyConfig) -> LayerUse:
    """The layer that `model.head` names, or else the last one with an output for each class."""
    named = config.model.head
    if named is not None:
        found = [use for use in uses if use.name == named]
        problem = f"{named!r} is not a linear or convolutional layer that the model uses"
    else:
        found = [use for use in uses[-1:] if use.outputs == len(config.outputs)]
        found = found or (uses[-1:] if config.screening == "none" else [])
        problem = "the last layer does not have one output for each class, so it is not the head"
    if not uses:
        raise ConfigError(
            f"model.backbone: {config.model.backbone} calls no linear or convolutional module, so "
            "it has no head. End it with one; a TorchScript model hides its layers"
        )
    if not found:
        last = ", ".join(use.name for use in uses[-3:])
        raise ConfigError(f"model.head: {problem}. Name the layer; the last ones used are {last}")
    return found[-1]


def check_screening(head: LayerUse, uses: list[LayerUse], config: StudyConfig) -> None:
    if config.screening == "none" or not config.merge_rule.uploads:
        return
    if sum(use.name == head.name for use in uses) > 1:
        problem = "is used more than once in a pass"
    elif not head.by_image:
        problem = "does not have the image as dimension 0 of its input"
    else:
        return
    raise ConfigError(
        f"model.head: screening compares what enters the head, but {head.name} {problem}. "
        "Change the model, name another layer, or set `screening: none`"
    )


def check_fca(uses: list[LayerUse], local: Collection[str], config: StudyConfig) -> None:
    if not config.merge_rule.uploads_moments:
        return
    shared = [c for c in uses if c.layer.weight.requires_grad and f"{c.name}.weight" not in local]
    if not any(use.by_image for use in shared):
        raise ConfigError(
            "merge: FCA weighs the outputs of linear and convolutional layers that have the image "
            "as dimension 0, but the model shares none. Share one, or set `merge: average`"
        )
