"""Randomness that repeats after a resume."""

import zlib

import numpy as np

from secure_fl.config.study import SiteConfig, StudyConfig


def seeded(
    config: StudyConfig, site: SiteConfig, round_: int, purpose: str, salt: int = 0
) -> np.random.Generator:
    """Return a generator for one site, round and purpose. Never use it for keys or DP noise."""
    names = [zlib.crc32(text.encode()) for text in (site.name, purpose)]
    return np.random.default_rng([config.seed, round_, *names, *([salt] if salt else [])])
