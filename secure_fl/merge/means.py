"""The arithmetic of merging. Throughout, the site itself is the first source."""

from collections.abc import Iterable, Sequence

import numpy as np

from secure_fl.merge.ownership import Ownership
from secure_fl.merge.scores import Floats
from secure_fl.update import Vector


def average(models: Sequence[Vector], sites: Sequence[int]) -> Vector:
    """The mean over all the sites behind the sources."""
    return _mix(models, [np.float32(count / sum(sites)) for count in sites[1:]])


def smooth(
    models: Sequence[Vector], sites: Sequence[int], score: Floats, units: Ownership
) -> Vector:
    """Each unit's mean, weighted by score and sites. Other parameters are averaged plainly."""
    shares = unit_shares(score, sites).astype(np.float32)
    plain = [count / sum(sites) for count in sites]
    return _mix(models, (units.spread(shares[:, j], plain[j]) for j in range(1, len(sites))))


def unit_shares(score: Floats, sites: Sequence[int]) -> Floats:
    """(units, sources): each source's part in a unit's target."""
    weighted = score * np.asarray(sites)
    return np.asarray(weighted / weighted.sum(axis=1, keepdims=True))


def locality(score: Floats, sites: Sequence[int]) -> Floats:
    """For each unit, 0 if it is averaged plainly and 1 if it is all the site's own."""
    plain = 1 / sum(sites)
    if plain == 1:
        return np.ones(len(score))
    return np.clip((unit_shares(score, sites)[:, 0] - plain) / (1 - plain), 0, 1)


def step_towards(own: Vector, target: Vector, size: float) -> Vector:
    stepped = target - own
    stepped *= np.float32(size)
    stepped += own
    return stepped


def _mix(models: Sequence[Vector], shares: Iterable[Vector | np.float32]) -> Vector:
    """`shares` are those of all models but the first."""
    # Written as steps away from the site's own model, so that what no source changes stays exact.
    mixed = models[0].copy()
    for model, share in zip(models[1:], shares, strict=True):
        step = model - models[0]
        mixed += np.multiply(step, share, out=step)
    return mixed
