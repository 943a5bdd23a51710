"""Maps that the probe derives from its own first guess. They have no weights, and so no noise.

Each is scaled to about a fifth of a token's length. What it is worth for an organ is learnt.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from secure_fl.models.devices import send

CONTEXTS = 4
EDGES = 2

_PIXELS_A_PATCH = 4
"""Edges are drawn on a grid that is at most this much finer than that of the patches."""
_WINDOW = 5
# Keeps an image, or a window of it, that is nearly constant from being blown up.
_FLAT_IMAGE, _FLAT_WINDOW = 1e-4, 0.05


def stretched(x: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation as products with matrices, which on few channels is far quicker."""
    for axis, new in enumerate(size, 2):
        if (old := int(x.shape[axis])) != new:
            x = _along(x, axis, F.interpolate(torch.eye(old)[None], int(new), mode="linear")[0])
    return x


def _along(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    matrix = send(matrix, x.device).type_as(x)
    if axis == x.ndim - 2:
        return matrix.T @ x
    return (x.movedim(axis, -1) @ matrix).movedim(-1, axis)


def context(odds: Tensor, tokens: Tensor, length: float) -> Tensor:
    """For each output, `CONTEXTS` maps of how a patch relates to the best guess in its image.

    They are the distance from that guess, the likeness to it, its strength and its area.
    `length` is the usual one of a token.
    """
    grid, odds, tokens = odds.shape[2:], odds.flatten(2), tokens.detach().flatten(2)
    focus, area = odds.softmax(2), odds.sigmoid().mean(2, keepdim=True)
    axes = (torch.arange(int(n), device=odds.device) / int(n) for n in grid)
    places = torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1).type_as(odds)
    distance = (places - (focus @ places.T).unsqueeze(-1)).square().sum(2).sqrt()
    typical = (focus - focus.mean(2, keepdim=True)).type_as(tokens) @ tokens.mT
    likeness = F.normalize(typical, dim=2, eps=1e-3 * length) @ tokens
    maps = (
        0.6 * (distance - 0.2),
        0.3 / length * (likeness - likeness.mean(2, keepdim=True)),
        0.03 * odds.amax(2, keepdim=True).expand_as(odds),
        (area * (1 - area)).expand_as(odds),
    )
    stacked: Tensor = torch.stack(maps, 2).flatten(1, 2).unflatten(2, grid)
    return stacked


def guide(images: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The standardised grey image on a fine grid, and its mean and mean square in each patch."""
    grey = images.mean(1, keepdim=True)
    sides = [int(side) for side in grey.shape[2:]]
    fine = _pooled(grey, _strides(sides, grid))
    fine = F.layer_norm(fine, [int(side) for side in fine.shape[2:]], eps=_FLAT_IMAGE)
    whole = stretched(torch.cat([fine, fine.square()], 1), [_PIXELS_A_PATCH * n for n in grid])
    return fine, _pooled(whole, [_PIXELS_A_PATCH] * len(grid))


def fine_size(size: Sequence[int], grid: Sequence[int]) -> list[int]:
    """The size of the grey image that `guide` makes from an image of `size`."""
    return [math.ceil(side / n) for side, n in zip(size, _strides(size, grid), strict=True)]


def _strides(size: Sequence[int], grid: Sequence[int]) -> list[int]:
    return [math.ceil(side / (_PIXELS_A_PATCH * n)) for side, n in zip(size, grid, strict=True)]


def edges(probabilities: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
    """For each output, `EDGES` maps of what a pixel's brightness adds to its patch's probability.

    Each is a regression of the one on the other, as in a guided filter: near by, and in the whole
    image. So it finds a structure that is darker in one image and brighter in the next.
    """
    grey, square = coarse[:, :1], coarse[:, 1:]
    size, axes = fine.shape[2:], list(range(2, fine.ndim))
    parts = (grey, square, probabilities, grey * probabilities)
    mean, square, share, product = _nearby(torch.cat(parts, 1)).split(
        [p.shape[1] for p in parts], 1
    )
    slope = (product - mean * share) / (square - mean.square() + _FLAT_WINDOW)
    local = stretched(slope, size) * (fine - stretched(mean, size))
    overall = parts[-1].mean(axes, keepdim=True)
    overall = 0.2 * overall / (overall.abs() + 0.02) * fine
    return torch.stack([local, overall], 2).flatten(1, 2)


def _pooled(x: Tensor, strides: Sequence[int]) -> Tensor:
    pool = F.avg_pool2d if len(strides) == 2 else F.avg_pool3d
    return pool(x, list(strides), ceil_mode=True)


def _nearby(x: Tensor) -> Tensor:
    """The mean over a window of patches, within each slice."""
    for axis in (2, 3):
        places = torch.arange(int(x.shape[axis]))
        near = ((places[:, None] - places).abs() <= _WINDOW // 2).float()
        x = _along(x, axis, near / near.sum(0))
    return x
