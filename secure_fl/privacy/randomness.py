"""Noise and sampling, straight from the operating system. Nothing here can be seeded."""

import math
import secrets
from collections.abc import Sequence
from os import urandom

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

# Noised values are rounded to this many steps for each standard deviation of their noise.
_GRID = 2.0**20


def _bits(size: int) -> NDArray[np.uint64]:
    return np.frombuffer(urandom(8 * size), dtype=np.uint64)


def uniform(size: int) -> NDArray[np.float64]:
    """Draw uniform numbers that are strictly between 0 and 1, and symmetric about a half."""
    bits = _bits(size) >> np.uint64(12)
    return (bits.astype(np.float64) + 0.5) * 2.0**-52


def gaussian(size: int) -> NDArray[np.float64]:
    """Draw standard normal numbers, as finely spaced 10 deviations out as they are near 0."""
    bits = _bits(size)
    tail = (bits >> np.uint64(1)).astype(np.float64)
    # Small whole numbers leave some of a double's 53 bits unused, so more are drawn for them.
    coarse = np.flatnonzero(tail < 2.0**53)
    tail[coarse] += uniform(len(coarse))
    below = ndtri(tail * 2.0**-64)
    return np.asarray(np.where(bits & np.uint64(1), below, -below))


def add_noise(values: NDArray[np.floating], deviation: float) -> NDArray[np.float64]:
    """Add Gaussian noise, and round the result to a grid that depends on `deviation` alone.

    The low bits of floating-point noise betray what it was added to, and the rounding drops them.
    All is done in units of `deviation`, so it works the same at every magnitude.
    """
    if not 0 < deviation < math.inf:
        raise ValueError("Noise needs a positive, finite deviation")
    noised = values.astype(np.float64) / deviation + gaussian(values.size).reshape(values.shape)
    return np.asarray(np.rint(noised * _GRID) * (deviation / _GRID))


def draw(patients: Sequence[Sequence[int]], rate: float, most_images: int) -> list[list[int]]:
    """Take each patient with probability `rate`, with up to `most_images` of their images."""
    chosen = np.flatnonzero(uniform(len(patients)) < rate).tolist()
    pick = secrets.SystemRandom().sample
    return [pick(list(patients[i]), min(most_images, len(patients[i]))) for i in chosen]
