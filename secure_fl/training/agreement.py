"""Screening under joint steps, which needs no patient: all sites should hold the same model.

Every sum shows where its members' models are. Honest ones differ only if they have missed sums.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from secure_fl.crypto.keystream import keystream
from secure_fl.update import Vector

GRID = 2**15
"""An upload rounds a weight to this many parts of `quantisation.weights`, or to finer ones."""

# The members' errors together may be this share of the way that the model has come.
_TOLERANCE = 0.5
# Noise alone passes this many standard errors less than once in a billion steps.
_MARGIN = 6.5


def sketch(weights: Vector, grid: float, length: int, bound: float) -> NDArray[np.int64]:
    """Add up the weights in a few bins with fixed signs, which roughly preserves distances."""
    signed = np.zeros(-(-len(weights) // length) * length)
    signed[: len(weights)] = weights * _signs(len(weights))
    bins = np.nan_to_num(signed.reshape(-1, length).sum(axis=0) / grid, nan=bound)
    return np.asarray(np.rint(bins.clip(-bound, bound)), np.int64)


def agrees(error: float, members: int, own: Vector, grid: float) -> bool:
    """`error` is the length of the sum, over the members, of each one's model minus `own`."""
    rounding = members * grid * (math.sqrt(len(own)) + 8)
    return error <= _TOLERANCE * norm(own) + rounding


def within_clipping(
    gradient: NDArray[np.float64],
    patients: float,
    clip_norm: float,
    deviation: float,
    count_error: float,
) -> bool:
    """Whether so many patients, clipped, and noise of this deviation could make up the sum."""
    most = patients + _MARGIN * count_error
    noise = deviation * (math.sqrt(len(gradient)) + _MARGIN)
    return most >= 0 and norm(gradient) <= most * clip_norm + noise


def norm(vector: Sequence[float] | NDArray[np.floating] | NDArray[np.integer]) -> float:
    return float(np.linalg.norm(np.asarray(vector, np.float64)))


@lru_cache(maxsize=1)
def _signs(length: int) -> NDArray[np.int8]:
    return np.frombuffer(keystream(bytes(32), length), np.int8) % 2 * 2 - 1
