"""Noise and sampling, straight from the operating system. Nothing here can be seeded."""

import os
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri


def uniform(size: int) -> NDArray[np.float64]:
    """Draw uniform numbers that are strictly between 0 and 1, and symmetric about a half."""
    bits = np.frombuffer(os.urandom(8 * size), dtype=np.uint64) >> np.uint64(12)
    return (bits.astype(np.float64) + 0.5) * 2.0**-52


def add_noise(values: NDArray[np.floating], deviation: float) -> NDArray[np.float32]:
    """Add Gaussian noise in double precision, and round to single.

    The rounding drops the low bits, in which floating-point noise betrays what it was added to.
    """
    noise = ndtri(uniform(values.size)).reshape(values.shape)
    noised: NDArray[np.float32] = (values + deviation * noise).astype(np.float32)
    return noised


def draw(patients: Sequence[Sequence[int]], rate: float, most_images: int) -> list[list[int]]:
    """Take each patient with probability `rate`, with up to `most_images` of their images."""
    chosen = np.flatnonzero(uniform(len(patients)) < rate).tolist()
    pick = secrets.SystemRandom().sample
    return [pick(list(patients[i]), min(most_images, len(patients[i]))) for i in chosen]
