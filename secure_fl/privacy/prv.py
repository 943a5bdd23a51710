"""Upper bounds on the epsilon of Poisson-sampled Gaussian sums. Each approximation errs upwards.

The tight bound composes the distribution of the privacy loss on a grid, as in "Connect the Dots"
(Doroshenko and others, 2022). The Renyi bound is that of Mironov, Talwar and Zhang (2019).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

History = Sequence[tuple[float, float, int]]
"""Noise multiplier, sample rate and count."""
_Floats = NDArray[np.float64]

_ORDERS = np.array([*range(2, 17), 20, 24, 32, 48, 64, 96, 128, 256, 512])
_TILTS = 2.0 ** np.arange(-5, 14, 0.5)
# The share of delta that is set aside for each tail that is cut off, and for rounding errors.
_SPARE = 1e-4
# Beyond this, an epsilon promises nothing and the grid's exponentials could overflow.
_LARGEST_REFINED = 200.0
# These bound memory and time. Each kind of release has a grid, and a ledger may list very many.
_MOST_POINTS, _MOST_POINTS_IN_ALL, _MOST_KINDS = 2**18, 2**20, 1024


def upper_bound(history: History, delta: float) -> float:
    """Return epsilon for adding or removing one patient; usually within 0.005 of the true one."""
    kinds = [each for each in history if each[1] < 1]
    # Sampling can only help, and without it the sums compose into one Gaussian.
    unsampled = _gaussian(math.sqrt(sum(n / noise**2 for noise, _, n in history)), delta)
    if not kinds:
        return unsampled
    if full := sum(n / noise**2 for noise, rate, n in history if rate == 1):
        kinds.append((full**-0.5, 1.0, 1))
    loose = min(renyi_bound(kinds, delta), unsampled)
    if not 0 < loose <= _LARGEST_REFINED or len(kinds) > _MOST_KINDS or delta < 1e-30:
        return loose
    with np.errstate(all="ignore"):
        return min(loose, _on_grid(kinds, delta))


def renyi_bound(history: History, delta: float) -> float:
    """Return a looser bound, which needs no grid."""
    paid = np.log1p(-1 / _ORDERS) - (math.log(delta) + np.log(_ORDERS)) / (_ORDERS - 1)
    return max(float(np.min(_divergences(history) + paid)), 0.0)


def _divergences(history: History) -> _Floats:
    """Return the Renyi divergence at each order, from its binomial expansion."""
    order, k = np.repeat(_ORDERS, _ORDERS + 1), np.concatenate([np.arange(n + 1) for n in _ORDERS])
    ways, total = np.log(special.binom(order, k)), np.zeros(len(_ORDERS))
    for noise, rate, count in history:
        terms = ways + k * math.log(rate) + special.xlog1py(order - k, -rate)
        moments = np.logaddexp.reduceat(terms + k * (k - 1) / 2 / noise**2, np.flatnonzero(k == 0))
        total += count * (moments / (_ORDERS - 1) + 1e-14)  # with room for rounding errors
    return total


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the least value that holds, given that `high` does."""
    if holds(low):
        return low
    for _ in range(36):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _gaussian(mu: float, delta: float) -> float:
    """Return the epsilon of one Gaussian release whose sensitivity over its noise is `mu`."""
    mu = max(mu, 1e-6) * (1 + 1e-9)

    def holds(z: float) -> bool:  # z is in deviations above the mean loss, so nothing overflows
        ratio = special.erfcx((z + mu) / math.sqrt(2)) / special.erfcx(z / math.sqrt(2))
        return bool(special.log_ndtr(-z) + math.log1p(-ratio) <= math.log(delta) - _SPARE)

    return mu * (mu / 2 + _least(holds, max(-mu / 2, -10), 40))


def _on_grid(kinds: History, delta: float) -> float:
    counts = [count for _, _, count in kinds]
    steps, points = sum(counts), min(_MOST_POINTS, _MOST_POINTS_IN_ALL // len(kinds))
    # Outputs beyond z deviations, in any step, count as giving the patient away.
    z = -special.ndtri(_SPARE * delta / (2 * steps))
    ends = [
        np.logaddexp(np.log1p(-rate), np.log(rate) + np.array([-1, 1]) * (z + 0.5 / s) / s)
        for s, rate, _ in kinds
    ]
    reach = max(renyi_bound(kinds, _SPARE * delta), *(high - low for low, high in ends))
    fine = min(math.sqrt(_divergences(kinds)[0]) / 100, 0.03) / math.sqrt(steps)
    mesh = max(fine, reach / points)
    grids = [np.arange(int(low / mesh) - 2, int(high / mesh) + 3) for low, high in ends]
    removal = [(g, _masses(g * mesh, *kind[:2])) for g, kind in zip(grids, kinds, strict=True)]
    addition = [(-grid, masses - grid * mesh) for grid, masses in removal]
    found = max(_compose(each, counts, mesh, delta, 4 * points) for each in (removal, addition))
    return float(found + 1e-12 * steps)  # for rounding errors in each step's loss


def _masses(losses: _Floats, noise: float, rate: float) -> _Floats:
    """Return the log chance of each loss on the grid, for a step whose data holds the patient.

    An output between two losses is split between them so that its chance stays the same both with
    and without the patient. The true step is a post-processing of that one, and so as private.
    """
    ratio = np.expm1(losses) + rate if rate < 0.5 else np.exp(losses) - (1 - rate)
    outputs = noise * (np.log(np.maximum(ratio, 0)) - math.log(rate))

    def between(z: _Floats) -> _Floats:  # from the nearer tail, where doubles are precise
        chances = np.where(z[1:] > 0, -np.diff(special.ndtr(-z)), np.diff(special.ndtr(z)))
        return np.asarray(chances.clip(0))

    absent = between(outputs + 0.5 / noise)
    present = (1 - rate) * absent + rate * between(outputs - 0.5 / noise)
    upper = (present - np.exp(losses[:-1]) * absent) / -np.expm1(-np.diff(losses))
    upper = upper.clip(0, present)
    return np.asarray(np.log(np.append(present - upper, 0) + np.append(0, upper)))


def _compose(
    steps: Sequence[tuple[NDArray[np.int64], _Floats]],
    counts: Sequence[int],
    mesh: float,
    delta: float,
    most_points: int,
) -> float:
    """Return the epsilon of a sum of losses, each given as places on the grid and log chances."""

    def cumulant(tilt: float) -> float:
        tilted = (masses + tilt * mesh * grid for grid, masses in steps)
        return float(np.dot(counts, [t.max() + np.log(np.exp(t - t.max()).sum()) for t in tilted]))

    # By Chernoff's bound, the loss is above `top` with a chance of at most the spare delta.
    depth = -math.log(_SPARE * delta)
    top, steepest = min(((cumulant(tilt) + depth) / tilt, tilt) for tilt in _TILTS.tolist())
    if not 0 < top / mesh <= most_points:
        return math.inf
    # Tilting lifts the tail that decides delta above the transform's rounding errors.
    tilt = min(steepest / 2, depth / top)
    losses = np.arange(math.ceil(top / mesh) + 1) * mesh
    size, spectrum = fft.next_fast_len(2 * len(losses), real=True), 1.0
    for (grid, masses), count in zip(steps, counts, strict=True):
        # Whatever wraps around the ends of the grid only adds to the chances within it.
        tilted = np.bincount(grid % size, special.softmax(masses + tilt * mesh * grid), size)
        spectrum = spectrum * fft.rfft(tilted) ** count
    chances = fft.irfft(spectrum, size).clip(0)
    error = 1e-15 * (sum(counts) + 30) * np.linalg.norm(chances)
    untilt = np.exp(cumulant(tilt) - tilt * losses)

    def holds(epsilon: float) -> bool:
        weights = untilt * -np.expm1(np.minimum(epsilon - losses, 0))
        found = chances[: len(losses)] @ weights + error * np.linalg.norm(weights)
        return bool(found <= delta * (1 - 3 * _SPARE))

    return _least(holds, 0.0, top)
