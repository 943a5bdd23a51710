"""Noise and sampling, from keys that the operating system draws, and never from a study's seed."""

import math
import secrets
from collections.abc import Callable, Sequence
from itertools import count
from os import urandom

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from secure_fl.crypto.derive import derive
from secure_fl.crypto.keystream import keystream

# Noised values are rounded to this many steps for each standard deviation of their noise.
_GRID = 2.0**20
# The share of the normal distribution, beyond 3.3 deviations, that is drawn from more bits.
_TAILS = 2.0**-10
# Noise is added to this many values at a time, which stay in the processor's cache.
_BLOCK = 2**15


_Keys = Callable[[], bytes]


def _fresh_key() -> bytes:
    return urandom(32)


def _bits(size: int, keys: _Keys) -> NDArray[np.uint64]:
    """Draw random words from a keystream, ten times as fast as `urandom`, under the next key."""
    return np.frombuffer(keystream(keys(), 8 * size), dtype=np.uint64)


def uniform(size: int, keys: _Keys = _fresh_key) -> NDArray[np.float64]:
    """Draw uniform numbers that are strictly between 0 and 1, and symmetric about a half."""
    bits = _bits(size, keys) >> np.uint64(12)
    return (bits.astype(np.float64) + 0.5) * 2.0**-52


def gaussian(size: int, keys: _Keys = _fresh_key) -> NDArray[np.float64]:
    """Draw standard normal numbers, far more finely spaced than the grid even 10 deviations out."""
    centred = _bits(size, keys).view(np.int64).astype(np.float64)
    centred *= 2.0**-63
    far = np.flatnonzero(np.abs(centred) > 1 - _TAILS)
    signs = np.sign(centred[far])
    normal: NDArray[np.float64] = ndtri(0.5 + centred / 2)
    # Doubles near 1 are too far apart to tell where in a tail a number lies, so that is drawn anew.
    depth = (_bits(len(far), keys) + uniform(len(far), keys)) * 2.0**-64
    normal[far] = signs * -ndtri(depth * _TAILS / 2)
    return normal


def integer_noise(secret: bytes, size: int, deviation: float) -> NDArray[np.int64]:
    """Draw Gaussian noise, rounded to whole numbers. One secret always gives the same noise.

    Added to whole numbers it is the Gaussian mechanism followed by rounding, which costs nothing.
    """
    keys = (derive(secret, "noise/v1", index) for index in count())
    return np.rint(gaussian(size, keys.__next__) * deviation).astype(np.int64)


def add_noise(values: NDArray[np.floating], deviation: float) -> NDArray[np.float64]:
    """Add Gaussian noise, and round the result to a grid that depends on `deviation` alone.

    The low bits of floating-point noise betray what it was added to, and the rounding drops them.
    All is done in units of `deviation`, so it works the same at every magnitude.
    """
    if not 0 < deviation < math.inf:
        raise ValueError("Noise needs a positive, finite deviation")
    noised = values.astype(np.float64, order="C")
    for start in range(0, noised.size, _BLOCK):
        block = noised.reshape(-1)[start : start + _BLOCK]
        block /= deviation
        block += gaussian(len(block))
        block *= _GRID
        np.rint(block, out=block)
        block *= deviation / _GRID
    return noised


def draw(patients: Sequence[Sequence[int]], rate: float, most_images: int) -> list[list[int]]:
    """Take each patient with probability `rate`, with up to `most_images` of their images."""
    chosen = np.flatnonzero(uniform(len(patients)) < rate).tolist()
    pick = secrets.SystemRandom().sample
    return [pick(list(patients[i]), min(most_images, len(patients[i]))) for i in chosen]
