"""Cropping and augmentation of one sample, in 2D or 3D. Randomness is an argument."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from secure_fl.config.learning import AugmentationConfig
from secure_fl.data.samples import IGNORED, Sample

_FOREGROUND_SHARE = 0.5


def crop(sample: Sample, size: Sequence[int], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A patch of `size`; half of them are centred on foreground, which is often rare."""
    image, label = sample.image, sample.label
    axes = np.array(image.shape[1:])
    if tuple(axes) != tuple(size):
        centre = rng.integers(axes)
        shown = (label != 0) & (label != IGNORED)
        if label.ndim > 1 and rng.random() < _FOREGROUND_SHARE and shown.any():
            centre = np.array(np.unravel_index(rng.choice(np.flatnonzero(shown)), label.shape))
        start = np.clip(centre - np.array(size) // 2, 0, axes - size)
        window = tuple(slice(a, a + n) for a, n in zip(start, size, strict=True))
        image, label = image[(slice(None), *window)], label[window] if label.ndim > 1 else label
    return torch.tensor(image), torch.tensor(label)


def augment(
    image: Tensor, label: Tensor, settings: AugmentationConfig, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    theta = torch.tensor(_affine(image.shape[1:], settings, rng), dtype=torch.float32)
    grid = F.affine_grid(theta[None], [1, *image.shape], align_corners=False)

    def warp(x: Tensor, mode: str) -> Tensor:
        return F.grid_sample(x[None], grid, mode, padding_mode="border", align_corners=False)[0]

    contrast, brightness = rng.uniform(-settings.intensity, settings.intensity, 2)
    image = warp(image, "bilinear")
    if settings.gamma:
        image = _with_gamma(image, (1 + settings.gamma) ** rng.uniform(-1, 1))
    image = image + 2 * contrast * (image - image.mean()) + brightness
    if label.ndim > 1:
        label = warp(label[None].float(), "nearest")[0].to(label.dtype)
    return image, label


def _with_gamma(image: Tensor, exponent: float) -> Tensor:
    # Blurring or a simulated shift may leave a value just below 0, which has no real power.
    return image.sign() * image.abs().pow(exponent)


def _affine(
    shape: Sequence[int], settings: AugmentationConfig, rng: np.random.Generator
) -> NDArray[np.float64]:
    dims = len(shape)
    angle = np.radians(rng.uniform(-settings.rotation, settings.rotation))
    plane = rng.choice(dims, 2, replace=False)
    rotation = np.eye(dims)
    rotation[np.ix_(plane, plane)] = [
        [np.cos(angle), -np.sin(angle)],
        [np.sin(angle), np.cos(angle)],
    ]
    scale = 1 + rng.uniform(-settings.zoom, settings.zoom, dims)
    for axis in settings.flip_axes:
        scale[axis] *= rng.choice([-1, 1])
    # The grid runs from -1 to 1 on every axis; rotating there would shear an oblong image.
    lengths = np.array(shape)
    matrix = rotation * scale * lengths[None, :] / lengths[:, None]
    offset = 2 * rng.uniform(-settings.translation, settings.translation, dims)
    # `affine_grid` lists the axes last to first.
    return np.column_stack([matrix[::-1, ::-1], offset[::-1]])
