"""Cropping and augmentation, in 2D or 3D. Each sample's randomness is its own, and an argument."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from secure_fl.config.learning import AugmentationConfig
from secure_fl.data.samples import Sample

_FOREGROUND_SHARE = 0.5
# The factor of contrast, the brightness and the exponent, which follow the matrix in a change.
_LEVELS = 3
_THICK = 2
"""Slices this many times as thick as a pixel is wide are only changed within themselves."""


def crop(sample: Sample, size: Sequence[int], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Read a patch of `size`; half of them are centred on foreground, which is often rare.

    A grey image comes back with one channel.
    """
    label, axes = sample.label, np.array(sample.shape)
    window: tuple[slice, ...] = ()
    if sample.shape != tuple(size):
        centre = rng.integers(axes)
        if label.ndim > 1 and rng.random() < _FOREGROUND_SHARE and sample.foreground:
            centre = np.array(sample.foreground_at(int(rng.integers(sample.foreground))))
        start = np.clip(centre - np.array(size) // 2, 0, axes - size)
        window = tuple(slice(a, a + n) for a, n in zip(start, size, strict=True))
    label = label[window] if label.ndim > 1 else label
    return torch.from_numpy(sample.read(window)), torch.from_numpy(np.array(label, order="C"))


def draw_change(
    shape: Sequence[int],
    settings: AugmentationConfig,
    rng: np.random.Generator,
    spacing: Sequence[float] | None = None,
) -> Tensor:
    """Draw the numbers that decide one image's augmentation. `spacing` is that of its pixels."""
    known = spacing and len(shape) == 3 and settings.follow_spacing
    matrix = _affine(shape, np.array(spacing) if known else np.ones(len(shape)), settings, rng)
    contrast, brightness = rng.uniform(-settings.intensity, settings.intensity, 2)
    exponent = (1 + settings.gamma) ** rng.uniform(-1, 1) if settings.gamma else 1.0
    return torch.tensor([*matrix.flat, 2 * contrast, brightness, exponent], dtype=torch.float32)


def augment(
    images: Tensor, labels: Tensor, changes: Tensor, channels: int, *, gamma: bool
) -> tuple[Tensor, Tensor]:
    """Apply to each image its row of `changes`, on their device. Grey fills all `channels`."""
    count, dims = len(images), images.ndim - 2
    theta = changes[:, :-_LEVELS].reshape(count, dims, dims + 1)
    contrast, brightness, exponent = changes[:, -_LEVELS:].T.reshape(-1, count, *[1] * (dims + 1))
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)

    def warp(x: Tensor, mode: str) -> Tensor:
        return F.grid_sample(x, grid, mode, padding_mode="border", align_corners=False)

    images = warp(images, "bilinear")
    if gamma:
        # Blurring or a simulated shift may leave a value just below 0, which has no real power.
        images = images.sign().mul_(images.abs_().pow_(exponent))
    result = repeat_grey(images, channels)
    mean = result.flatten(1).mean(1).view_as(contrast)
    result.copy_(images.add_((images - mean).mul_(contrast)).add_(brightness))
    if labels.ndim > 2:
        labels = warp(labels[:, None].float(), "nearest")[:, 0].to(labels.dtype)
    return result, labels


def repeat_grey(images: Tensor, channels: int) -> Tensor:
    """Repeat the one channel of grey images."""
    return images.expand(-1, channels, *images.shape[2:]).contiguous()


def _affine(
    shape: Sequence[int],
    spacing: NDArray[np.float64],
    settings: AugmentationConfig,
    rng: np.random.Generator,
) -> NDArray[np.float64]:
    dims = len(shape)
    # A blend of two thick slices looks like no real one, and fits neither's mask.
    moves = spacing < _THICK * np.median(spacing)
    angle = np.radians(rng.uniform(-settings.rotation, settings.rotation))
    plane = rng.choice(np.flatnonzero(moves), 2, replace=False)
    rotation = np.eye(dims)
    rotation[np.ix_(plane, plane)] = [
        [np.cos(angle), -np.sin(angle)],
        [np.sin(angle), np.cos(angle)],
    ]
    scale = 1 + rng.uniform(-settings.zoom, settings.zoom, dims) * moves
    for axis in settings.flip_axes:
        scale[axis] *= rng.choice([-1, 1])
    # The grid runs from -1 to 1 on every axis; rotating there would shear an oblong image.
    lengths = spacing * shape
    matrix = rotation * scale * lengths[None, :] / lengths[:, None]
    offset = 2 * rng.uniform(-settings.translation, settings.translation, dims) * moves
    # `affine_grid` lists the axes last to first.
    return np.column_stack([matrix[::-1, ::-1], offset[::-1]])
