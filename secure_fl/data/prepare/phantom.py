"""Synthetic abdomens, for the demo and for tests. No patient was involved.

`phantom:N` is site N with 40 patients, and `phantom:N:P` the same site with P.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.agreed import PHANTOM
from secure_fl.data.formats.scan import Scan
from secure_fl.data.prepare.pipeline import Recipe
from secure_fl.data.prepare.resample import blur, resize
from secure_fl.errors import ConfigError

DEFAULT_PATIENTS = 40
MAX_PATIENTS = 100_000
FIELD_OF_VIEW_MM = 360.0

Field = NDArray[np.float32]


@dataclass(frozen=True)
class Scanner:
    """How one site's images differ from the others'."""

    gamma: float
    gain: float
    shading: float
    softness: float
    noise: float


SCANNERS = (
    Scanner(gamma=1.0, gain=1.0, shading=0.05, softness=0.4, noise=0.02),
    Scanner(gamma=0.7, gain=0.95, shading=0.10, softness=0.5, noise=0.06),
    Scanner(gamma=1.4, gain=1.05, shading=0.08, softness=1.0, noise=0.015),
    Scanner(gamma=1.0, gain=0.65, shading=0.05, softness=0.6, noise=0.03),
    Scanner(gamma=0.85, gain=1.0, shading=0.25, softness=0.4, noise=0.03),
    Scanner(gamma=1.2, gain=0.85, shading=0.15, softness=0.8, noise=0.05),
)


def _smooth(rng: np.random.Generator, shape: tuple[int, ...], knots: int) -> Field:
    return resize(rng.standard_normal((knots,) * len(shape)), shape)


class _Body:
    """One patient's warped coordinates, from -1 to 1, in which organs are ellipsoids."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        straight = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij", sparse=True)
        size = rng.uniform(0.88, 1.05)
        self._rng = rng
        self.axes = [axis / size + 0.04 * _smooth(rng, shape, 5) for axis in straight]

    def ellipsoid(
        self, centre: tuple[float, float], radii: tuple[float, float, float], play: float = 0.0
    ) -> NDArray[np.bool_]:
        middle = np.array([*centre, 0]) + self._rng.uniform(-play, play, 3)
        widths = np.array(radii) * (1 + 2 * self._rng.uniform(-play, play, 3))
        terms = [((axis - middle[i]) / widths[i]) ** 2 for i, axis in enumerate(self.axes)]
        return np.asarray(np.sum(terms, axis=0) < 1)


def _anatomy(body: _Body) -> tuple[Field, NDArray[np.bool_]]:
    """Tissue brightness, and where the liver-like organ is."""
    inside = body.ellipsoid((0, 0), (0.7, 0.85, 4))
    organ = body.ellipsoid((-0.1, -0.36), (0.42, 0.36, 0.75), play=0.07)
    organ = (organ | body.ellipsoid((-0.34, -0.02), (0.17, 0.34, 0.45), play=0.07)) & inside
    spine = body.ellipsoid((0.48, 0), (0.14, 0.13, 4))
    layers = (
        (body.ellipsoid((0, 0), (0.8, 0.95, 4)), 0.22),
        (inside, 0.38),
        (body.ellipsoid((-0.12, 0.46), (0.2, 0.17, 0.5), play=0.08) & inside, 0.1),
        (body.ellipsoid((0.34, 0.42), (0.16, 0.12, 0.4), play=0.05), 0.78),
        (body.ellipsoid((0.22, 0.1), (0.07, 0.07, 4), play=0.02), 0.85),
        (organ, 0.64),
        (spine, 0.95),
    )
    tissue = np.full(organ.shape, 0.02, dtype=np.float32)
    for region, brightness in layers:
        tissue[region] = brightness
    return tissue, organ & ~spine


def _acquire(tissue: Field, scanner: Scanner, rng: np.random.Generator) -> Field:
    shape = tissue.shape
    uneven = 1 + 0.05 * _smooth(rng, shape, 14) + 0.5 * scanner.shading * _smooth(rng, shape, 2)
    signal = scanner.gain * np.maximum(tissue * uneven, 0) ** scanner.gamma
    image = blur(signal[None].astype(np.float32), scanner.softness * max(shape) / 64)
    return np.clip(image + scanner.noise * rng.standard_normal(image.shape, np.float32), 0, 1)


@dataclass(frozen=True)
class Phantoms:
    """One synthetic site."""

    site: int
    patients: int

    @classmethod
    def parse(cls, data: str) -> Self:
        match = re.fullmatch(PHANTOM + r"([0-9]{1,9})(?::([0-9]{1,9}))?", data)
        if not match or not 3 <= int(match[2] or DEFAULT_PATIENTS) <= MAX_PATIENTS:
            raise ConfigError(
                f"{data!r} is not a phantom site. Write `phantom:2`, or `phantom:2:12` for 12 "
                f"patients (3 to {MAX_PATIENTS:,})"
            )
        return cls(int(match[1]), int(match[2] or DEFAULT_PATIENTS))

    def draw(self, patient: int, recipe: Recipe) -> tuple[Scan, NDArray[np.uint8]]:
        """Draw an image with its mask, class or findings. Each class has its own lesion."""
        rng = np.random.default_rng([self.site, patient])
        larger = 1.5 if recipe.preprocessing.patches else 1
        shape = tuple(int(size * larger) for size in recipe.image_size)
        body, kinds = _Body(rng, shape), len(recipe.classes)
        tissue, organ = _anatomy(body)
        if recipe.outputs.per_pixel:
            band = np.clip((body.axes[0] + 0.52) / 0.84 * (kinds - 1), 0, kinds - 2).astype(
                np.uint8
            )
            label = (organ * (1 + band)).astype(np.uint8)
            tissue -= np.where(organ, 0.12 * (band % 2), 0).astype(np.float32)
        elif recipe.task == "multilabel":
            label = (rng.random(kinds) < 0.4).astype(np.uint8)
            # The first two patients show each finding both ways, however small the site.
            label = np.full(kinds, patient, np.uint8) if patient < 2 else label
            for kind in map(int, np.flatnonzero(label)):
                angle, radius = 2 * np.pi * kind / kinds, min(0.2, 1.2 / kinds)
                centre = (0.42 * np.cos(angle), 0.52 * np.sin(angle))
                tissue[body.ellipsoid(centre, (radius, radius, 0.45), play=0.02)] = 1 - kind % 2
        else:
            label = np.array(patient % kinds, dtype=np.uint8)
            if kind := int(label):
                centre = (-0.35 + 0.5 * kind / kinds, -0.36)
                tissue[body.ellipsoid(centre, (0.2, 0.2, 0.45), play=0.03)] = kind % 2
        image = _acquire(tissue, SCANNERS[self.site % len(SCANNERS)], rng)
        channels = 1 if (recipe.dims, recipe.channels) == (2, 3) else recipe.channels
        pixels = np.repeat(np.rint(255 * image).astype(np.uint8), channels, axis=0)
        spacing = tuple(FIELD_OF_VIEW_MM / size for size in shape)
        return Scan(pixels, spacing, eight_bit=True), label
