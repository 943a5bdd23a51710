"""What a training step costs in memory and time, by counting and not by trying.

Only sums, products and quotients are used, which every processor rounds alike.

Reading images, validation, the final test and the further memory that DP needs are not counted.
Single precision is assumed, and a user's own network is taken to be as large as nnU-Net's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from secure_fl.config.topology import topology

Size = tuple[int, ...]


@dataclass(frozen=True)
class Cost:
    """Of one image in a step, forwards and backwards."""

    operations: int
    kept: int
    """The bytes that are kept for the backward pass, in single precision."""
    weights: int
    """The bytes of the weights, with their gradients and the optimiser's state."""


# For one pixel, as torch counts them at the default width, and rounded up. A narrow network is
# slower than its count suggests, and a transformer's grows with the image, so these get more.
_BY_PIXEL = {
    "resnet18": Cost(100_000, 450, 50_000_000),
    "unet": Cost(30_000, 400, 10_000_000),
    "segresnet": Cost(100_000, 900, 10_000_000),
    "dinov2": Cost(400_000, 800, 150_000_000),
    "probe": Cost(100_000, 200, 100_000_000),
    "sam": Cost(1_500_000, 3_000, 500_000_000),
}
_UNKNOWN = Cost(1_000_000, 2_500, 500_000_000)
"""A study's own network is taken to be as large as nnU-Net's."""
_USUAL_WIDTH = {"unet": 8, "segresnet": 8}
_WIDEST = {2: 512, 3: 320}
_KEPT_MAPS = 10
"""In one level of `dynunet`: two for each of its four convolutions, and two that are joined."""
_BYTES_AN_OUTPUT = 24
"""The logits, the probabilities, the target and their gradients."""
_LIBRARIES = 750_000_000
_SCRATCH = 1.25
"""Gradients of the maps and the convolutions' workspace come on top of what is kept."""


@dataclass(frozen=True)
class Network:
    backbone: str
    width: int | None
    channels: int
    outputs: int
    """For each pixel."""
    cache: int
    """The bytes allowed for the cached output of frozen layers."""

    def multiple(self, size: Size, spacing: Sequence[float]) -> Size:
        """Return what each side must be a multiple of, for no work to go into padding."""
        if self.backbone == "dynunet":
            return topology(size, spacing).multiple
        return (16, 16) if len(size) == 2 else (8, 8, 8)

    def cost(self, size: Size, spacing: Sequence[float]) -> Cost:
        if self.backbone == "dynunet":
            return self._dynunet(size, spacing)
        each, pixels = _BY_PIXEL.get(self.backbone, _UNKNOWN), math.prod(size)
        usual = _USUAL_WIDTH.get(self.backbone, 32)
        wider = -(-(self.width or usual) // usual)
        return Cost(
            each.operations * pixels * wider**2, each.kept * pixels * wider, each.weights * wider**2
        )

    def memory(self, size: Size, spacing: Sequence[float], batch: int) -> int:
        """Return the bytes that training takes at its peak."""
        cost = self.cost(size, spacing)
        ends = math.prod(size) * (_BYTES_AN_OUTPUT * self.outputs + 12 * self.channels)
        cache = self.cache * (self.backbone not in ("dynunet", *_USUAL_WIDTH))
        return _LIBRARIES + cache + cost.weights + math.ceil(batch * (_SCRATCH * cost.kept + ends))

    def _dynunet(self, size: Size, spacing: Sequence[float]) -> Cost:
        levels = topology(size, spacing)
        operations = maps = weights = 0
        before = self.channels
        for level, (kernel, stride) in enumerate(zip(levels.kernels, levels.strides, strict=True)):
            size = tuple(-(-side // step) for side, step in zip(size, stride, strict=True))
            width = min((self.width or 8) * 2**level, _WIDEST[len(size)])
            # Two convolutions on the way down, and on the way up one that enlarges and two more.
            is_last = level == len(levels.kernels) - 1
            rising = 0 if is_last else (3 * math.prod(kernel) + 2) * width * width
            own = math.prod(kernel) * (before + width) * width + rising
            operations += 6 * own * math.prod(size)
            maps += width * math.prod(size)
            weights, before = weights + own, width
        return Cost(operations, 4 * _KEPT_MAPS * maps, 16 * weights)
