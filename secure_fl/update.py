"""The values that pass between a site's learner and the rules that merge."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]

WHOLE_BOUND = 2**30 - 1
"""The largest whole number that every site of the largest study can add to a sum."""


@dataclass(frozen=True, eq=False, repr=False)
class Update:
    """A site's shared parameters minus the public initial ones, and its units' moments."""

    weights: Vector
    moments: Vector


@dataclass(frozen=True, eq=False)
class Source:
    """The mean update of one cohort's members, the receiving site left out."""

    cohort: int
    sites: int
    mean: Update
    size: int | None = None
    figures: NDArray[np.int64] | None = None
    """With `size`, those members' totals for the second opinion. See `screening.pooled`."""
