"""Choosing the network's input: the size of a resized image, or a spacing and a patch."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from secure_fl.config.data import MAX_INPUT_VALUES
from secure_fl.planning.costs import Network, Size
from secure_fl.planning.recipe import COARSENING, FIRST_PATCH, LEAST_COVERED, LONGEST_SIDES
from secure_fl.planning.scales import rounded

Spacing = tuple[float, ...]
"""Empty where it is not known."""

_SMALLEST = {2: 16, 3: 8}
_COARSEST = 500


@dataclass(frozen=True)
class Limits:
    """What one step of a network may take."""

    network: Network
    batch: int
    memory: float
    operations: float

    def allow(self, size: Size, spacing: Spacing = ()) -> bool:
        return (
            self.network.channels * math.prod(size) <= MAX_INPUT_VALUES
            and self.network.memory(size, spacing, self.batch) <= self.memory
            and self.network.cost(size, spacing).operations * self.batch <= self.operations
        )


def at_spacing(extent: Sequence[float], spacing: Spacing) -> Size:
    return tuple(max(1, round(mm / step)) for mm, step in zip(extent, spacing, strict=True))


def resized(shape: Size, side: int, limits: Limits) -> Size:
    """Return the largest size within the limits that has no side over `side`, and no finer pixels.

    A slice keeps its proportions, and a volume keeps its slices for as long as they are the fewer.
    """
    step = _SMALLEST[len(shape)]
    plane = max(shape[:2])
    first = -(-min(max(shape), side) // step) * step
    for longest in range(first, 0, -step):
        scaled = [n * min(longest, plane) / plane for n in shape[:2]]
        scaled += [min(n, longest) for n in shape[2:]]
        size = tuple(step * max(1, round(n / step)) for n in scaled)
        if limits.allow(size):
            break
    return size


def patch(shape: Size, spacing: Spacing, limits: Limits) -> Size:
    """nnU-Net's rule: start from a large cube, and shrink the side that covers most of its axis."""
    steps = spacing or (1.0,) * len(shape)
    smallest = _SMALLEST[len(shape)]

    def cube(finest: int) -> Size:
        return tuple(max(1, round(finest * min(steps) / step)) for step in steps)

    def padded(size: Sequence[int]) -> Size:
        multiple = limits.network.multiple(tuple(size), spacing)
        return tuple(-(-n // each) * each for n, each in zip(size, multiple, strict=True))

    pixels = FIRST_PATCH[len(shape)]
    first = cube(bisect_left(range(LONGEST_SIDES[None]), pixels, key=lambda n: math.prod(cube(n))))
    # In the plane, an image that is smaller than any network can take is padded.
    size = padded(
        [
            max(min(pair), smallest * (a < 2))
            for a, pair in enumerate(zip(first, shape, strict=True))
        ]
    )
    while not limits.allow(size, spacing):
        if not (axes := [axis for axis, n in enumerate(size) if n > smallest]):
            break
        axis = max(axes, key=lambda each: (size[each] / shape[each], each))
        trial = list(size)
        trial[axis] = max(smallest, size[axis] - limits.network.multiple(size, spacing)[axis])
        # A shorter side may be halved once less, and then takes smaller steps.
        step = limits.network.multiple(tuple(trial), spacing)[axis]
        trial[axis] = max(smallest, size[axis] - step)
        size = tuple(trial) if math.prod(padded(trial)) >= math.prod(size) else padded(trial)
    return size


def unpadded(shape: Size, spacing: Spacing, limits: Limits) -> Size:
    """Cut each side to the multiple below it, unless the one above is nearer."""
    sides = zip(shape, limits.network.multiple(shape, spacing), strict=True)
    return tuple(n - n % each if 2 * (n % each) <= each < n else n for n, each in sides)


def coarsened(
    extent: Sequence[float], spacing: Spacing, coarsest: float, limits: Limits
) -> Spacing:
    """Raise the finest spacings, up to `coarsest`, until a patch shows enough of the image."""
    while True:
        shape = at_spacing(extent, spacing)
        covered = math.prod(map(min, patch(shape, spacing, limits), shape)) / math.prod(shape)
        finest = rounded(COARSENING * min(spacing), 2)
        if covered >= LEAST_COVERED or finest > min(coarsest, _COARSEST):
            return spacing
        spacing = tuple(max(step, finest) for step in spacing)
