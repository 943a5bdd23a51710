"""Simulated malfunctions. They are seeded, so that every method in a comparison meets the same."""

import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.learning import FaultKind
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.update import Vector

_DYNAMIC: tuple[FaultKind, ...] = ("noise", "sign_flip", "random")


def seeded(config: StudyConfig, site: SiteConfig, round_: int, purpose: str) -> np.random.Generator:
    """Randomness for what must repeat after a resume. Never for anything secret."""
    names = [zlib.crc32(text.encode()) for text in (site.name, purpose)]
    return np.random.default_rng([config.seed, round_, *names])


def fires(config: StudyConfig, site: SiteConfig, round_: int) -> FaultKind | None:
    """What goes wrong at `site` in this round; `dynamic` is resolved to one of its kinds."""
    fault = site.fault
    if fault is None or round_ < fault.start_round:
        return None
    rng = seeded(config, site, round_, "fault")
    if rng.random() >= fault.probability:
        return None
    return _DYNAMIC[rng.integers(len(_DYNAMIC))] if fault.kind == "dynamic" else fault.kind


def corrupted(
    weights: Vector,
    config: StudyConfig,
    site: SiteConfig,
    round_: int,
    *,
    head: NDArray[np.bool_],
    initialise: Callable[[int], Vector],
) -> Vector | None:
    """The weights (not the update) as a fault alters them on the way out; None if none does."""
    rng = seeded(config, site, round_, "corruption")
    match fires(config, site, round_):
        case "noise" if site.fault:
            z = rng.standard_normal(len(weights), dtype=np.float32)
            return weights * (1 + np.float32(site.fault.scale) * z)
        case "sign_flip":
            return -weights
        case "head_flip":
            return np.where(head, -weights, weights)
        case "random":
            return initialise(int(rng.integers(2**32)))
    return None
