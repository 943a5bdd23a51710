"""The kernels and strides of a U-Net, from an image's size and spacing, by nnU-Net's rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Levels = tuple[tuple[int, ...], ...]

_SMALLEST_MAP = 4
_COARSER = 2
"""An axis with this many times the spacing of the finest is neither convolved nor halved yet."""
_FEWEST_LEVELS = 3
"""MONAI's `DynUNet` has no fewer."""


@dataclass(frozen=True)
class Topology:
    """For each level, from the finest to the coarsest, one number for each axis."""

    kernels: Levels
    strides: Levels

    @property
    def multiple(self) -> tuple[int, ...]:
        """The sizes that the network takes without padding are multiples of this."""
        return tuple(math.prod(axis) for axis in zip(*self.strides, strict=True))


def topology(size: Sequence[int], spacing: Sequence[float] | None = None) -> Topology:
    """Halve the finest axes until the voxels are near to cubes, and then all that are long enough.

    Only doubling and comparing are used, so every processor finds the same.
    """
    sizes, steps = list(size), list(spacing or [1.0] * len(size))
    axes = range(len(sizes))
    kernel = (1,) * len(sizes)
    kernels, strides = [], [kernel]
    while (halved := _next_halved(sizes, steps)) or len(strides) < _FEWEST_LEVELS:
        kernel = tuple(3 if steps[a] < _COARSER * min(steps) else kernel[a] for a in axes)
        kernels.append(kernel)
        strides.append(tuple(2 if axis in halved else 1 for axis in axes))
        for axis in halved:
            sizes[axis], steps[axis] = math.ceil(sizes[axis] / 2), 2 * steps[axis]
    return Topology((*kernels, (3,) * len(sizes)), tuple(strides))


def _next_halved(sizes: Sequence[int], steps: Sequence[float]) -> list[int]:
    long = [axis for axis, size in enumerate(sizes) if size >= 2 * _SMALLEST_MAP]
    fine = [axis for axis in long if steps[axis] < _COARSER * min(steps[a] for a in long)]
    # A whole level for one short axis would cost more than it sees.
    return [] if len(fine) == 1 and sizes[fine[0]] < 3 * _SMALLEST_MAP else fine
