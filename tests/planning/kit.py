"""Made-up images and cohorts, as the survey measures them."""

import numpy as np

from secure_fl.planning.bins import POINTS
from secure_fl.planning.tally import Channel, Measured, Structure, tally

MRI = Channel("unstated", 800.0)
PICTURE = Channel("8-bit", 240.0)


def ct(low=-50, high=200):
    return Channel("HU", 900.0, tuple(np.linspace(low, high, POINTS)))


def image(sides, spacing=(), channels=(MRI,), share=0.02, thickness=None, colour=False):
    """One image whose only class fills `share` of it."""
    structure = Structure(max(1, round(share * np.prod(sides))), thickness or max(sides[:2]) / 16)
    shown = {1: structure} if share else {}
    return Measured(tuple(sides), tuple(spacing), channels, colour, frozenset(shown), shown)


def total_of(images, config):
    return tally(([each] for each in images), config)


def _abdomen(rng):
    pixel, between = rng.uniform(0.6, 0.98), rng.choice([0.7, 0.8, 1, 1, 1.5, 2.5, 5])
    slices = round(rng.uniform(300, 550) / between)
    return image((512, 512, slices), (pixel, pixel, between), (ct(),))


def _brain(rng):
    sides = rng.integers((130, 160, 130), (150, 185, 148))
    return image(sides.tolist(), (1.0, 1.0, 1.0), (MRI,) * 4)


def _heart(rng):
    pixel, between = rng.uniform(1.35, 1.9), rng.choice([5, 10, 10, 10, 10])
    sides = round(rng.uniform(310, 370) / pixel), round(rng.uniform(370, 430) / pixel)
    return image((*sides, round(rng.uniform(80, 110) / between)), (pixel, pixel, between))


def _prostate(rng):
    pixel, between = rng.choice([0.6, 0.625, 0.625, 0.75]), rng.choice([3, 3.6, 3.6, 4])
    return image((320, 320, int(rng.integers(15, 25))), (pixel, pixel, between), (MRI,) * 2)


def _mammogram(rng):
    sides = rng.integers((2400, 3200), (3400, 4100))
    return image(sides.tolist(), (rng.choice([0.07, 0.085, 0.1]),) * 2, thickness=12)


def _tissue(rng):
    return image((1500, 1500), (), (PICTURE,) * 3, thickness=rng.uniform(8, 14), colour=True)


COHORTS = {
    "abdominal CT": _abdomen,
    "brain MRI": _brain,
    "cardiac MRI": _heart,
    "prostate MRI": _prostate,
    "mammograms": _mammogram,
    "stained tissue": _tissue,
}


def cohort(name, patients=150, seed=0):
    rng = np.random.default_rng(seed)
    return [COHORTS[name](rng) for _ in range(patients)]
