"""FCA's moments, as noised sums of clipped per-patient values."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secure_fl.privacy.spending import MOMENTS_SENSITIVITY
from secure_fl.privacy.step import AddNoise

# The root mean square, over units, to which a patient's activations are clipped.
_TYPICAL_ACTIVATION = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class NoisedMoments:
    """Each unit's mean and standard deviation over a site's training patients. A DP output."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    mean_noise_variance: float


def contributions(activations: NDArray[np.floating]) -> NDArray[np.float64]:
    """For each patient a row of norm at most root 2: scaled activations, then their squares."""
    bound = _bound(activations.shape[1])
    first = _into_unit_ball(activations.astype(np.float64) / bound)
    second = _into_unit_ball((first * bound) ** 2 / (bound * _TYPICAL_ACTIVATION))
    return np.concatenate([first, second], axis=1)


def noised_moments(
    activations: NDArray[np.floating], add_noise: AddNoise, noise_multiplier: float
) -> NoisedMoments:
    """`activations` has one row a patient, and their number is treated as public."""
    deviation = noise_multiplier * MOMENTS_SENSITIVITY
    scale = _bound(activations.shape[1]) / len(activations)
    mean, square = np.split(add_noise(contributions(activations).sum(axis=0)) * scale, 2)
    error = deviation * scale
    # A variance that noise drove to zero would make chance differences look decisive.
    variance = np.maximum(square * _TYPICAL_ACTIVATION - mean**2, error * _TYPICAL_ACTIVATION)
    return NoisedMoments(mean.astype(np.float32), np.sqrt(variance).astype(np.float32), error**2)


def _bound(units: int) -> float:
    return _TYPICAL_ACTIVATION * math.sqrt(units)


def _into_unit_ball(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        return np.where(np.isfinite(norms), rows / np.maximum(norms, 1.0), 0.0)
