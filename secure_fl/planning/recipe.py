"""The planner's numbers, for each kind of device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tier:
    hours: float
    """The default limit on a site's training."""
    operations: float
    """What the reference device computes in a second."""
    width: int
    """Of `dynunet`."""
    fewest_steps: int
    """A patch is shrunk until this many steps a round fit in the time."""
    steps: tuple[int, int]
    """The least and the most steps a round that are planned, time permitting."""
    side: int
    """The longer side to which an image is shrunk, unless a thin structure needs more."""
    classified_side: int
    """The same for an image that has no mask."""
    thickness: int
    """The pixels that the thinnest class should keep across it."""
    largest_batch: int
    """Spare memory goes into a batch of up to this many."""


TIERS = {
    "cpu": Tier(
        hours=1,
        operations=30e9,
        width=8,
        fewest_steps=24,
        steps=(16, 120),
        side=96,
        classified_side=96,
        thickness=2,
        largest_batch=0,
    ),
    "gpu": Tier(
        hours=24,
        operations=5e12,
        width=32,
        fewest_steps=50,
        steps=(250, 250),
        side=2048,
        classified_side=384,
        thickness=16,
        largest_batch=16,
    ),
}

PRIVATE_SIDE = 96
"""Under DP, on any device. The probe enlarges this by itself, and `in-house/` pays for more."""
LEAST_BATCH = 2
SLICES_A_STEP = 4
PASSES = 2
"""Over the images of an average site, in a round whose steps are planned."""
LONGEST_SIDES = {"dinov2": 448, "sam": 512, None: 2048}
"""By backbone. Attention costs the square of the pixels, which `costs` does not follow further."""
LEAST_COVERED = 1 / 8
"""On a CPU the spacing is coarsened until a patch covers this share of the typical image."""
COARSENING = 1.25
FIRST_PATCH = {2: 2048**2, 3: 256**3}
"""The pixels from which nnU-Net starts to shrink a patch."""
MOST_OF_THE_DATA = 0.05
"""The most of a site's data that a batch should cover."""
