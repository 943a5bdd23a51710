"""What each bin of the survey stands for, and the tables of a vector by name.

All arithmetic here is exact, so every processor gives a value the same bin.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig
from secure_fl.planning.bins import survey_length, tables

Counts = NDArray[np.int64]
Row = Sequence[int]

KINDS = ("flat", "volume")
UNITS = ("8-bit", "unstated", "HU", "SUV", "other")
COLOUR = 0
"""The bin of `channels` for colour images. Any other bin is that many channels."""
SHOWN = ("absent", "shown")

# Under DP, the rows and the bins of `scan`, and the bins of `side`.
SHAPES = ("flat", "thick slices", "thin slices")
TISSUES = ("not CT", "CT of air", "CT of soft tissue", "CT of bone")
SIDES = (32, 64, 128, 256, 512, 1024)
THICK = 3
"""Slices count as thick from this many times the width of a pixel, as in nnU-Net."""


@dataclass(frozen=True)
class Doubling:
    """Bins that start at 2^`least`, with `steps` evenly spaced ones to each doubling."""

    least: int
    steps: int

    def index(self, value: float) -> int:
        if not value > 0:
            return 0
        fraction, exponent = math.frexp(min(value, 1e300))
        return (exponent - 1 - self.least) * self.steps + round((2 * fraction - 1) * self.steps)

    def value(self, index: int) -> float:
        """Return the middle of a bin, or a number in the bin that has fewer digits."""
        doublings, step = divmod(index, self.steps)
        middle = math.ldexp(1 + step / self.steps, self.least + doublings)
        if middle == rounded(middle, 3) or (middle.is_integer() and middle <= 2**12):
            return middle
        short = (rounded(middle, digits) for digits in range(1, 5))
        return next(each for each in short if self.index(each) == index)


@dataclass(frozen=True)
class Even:
    """Bins that are `step` apart."""

    least: int
    step: int

    def index(self, value: float) -> int:
        return round((value - self.least) / self.step)

    def value(self, index: int) -> float:
        return self.least + index * self.step


SCALES: dict[str, Doubling | Even] = {
    "images": Doubling(0, 4),
    "sides": Doubling(0, 32),
    "spacing": Doubling(-16, 32),
    "extent": Doubling(-8, 32),
    "brightness": Doubling(-16, 1),
    "hounsfield": Even(-1100, 10),
    "area": Doubling(-28, 4),
    "volume": Doubling(-8, 4),
    "thickness": Doubling(-16, 4),
}


def rounded(value: float, digits: int) -> float:
    """Round to significant digits. Python does that exactly, with no help from the processor."""
    return float(f"{value:.{digits}g}")


def is_private(config: StudyConfig) -> bool:
    """Whether the study has the small, noised survey."""
    return config.dp is not None or any(site.dp for site in config.sites)


def split(vector: Counts, config: StudyConfig) -> dict[str, Counts]:
    """Return a view of each table in a survey's vector."""
    classes, private = len(config.classes), is_private(config)
    if vector.shape != (length := survey_length(classes, private),):
        raise ValueError(f"this study's survey has {length} entries, and not {vector.size}")
    shapes = tables(classes, private)
    parts = np.split(vector, list(accumulate(map(math.prod, shapes.values())))[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def rows_of(vector: Counts, config: StudyConfig) -> dict[str, list[list[int]]]:
    """As `split`, without negative counts, and in Python's integers, which cannot overflow."""
    return {name: table.tolist() for name, table in split(np.maximum(vector, 0), config).items()}


def quantile(name: str, row: Row, per_mille: int = 500) -> float | None:
    """Return the value of the bin at which so many thousandths of a row are reached."""
    if not sum(row):
        return None
    rank = max(1, -(-sum(row) * per_mille // 1000))
    return SCALES[name].value(bisect_left(list(accumulate(row)), rank))


def fullest(row: Row) -> int:
    return row.index(max(row))
