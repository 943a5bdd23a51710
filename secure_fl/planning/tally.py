"""Counting patients into the survey's bins. A patient's share depends on that patient alone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secure_fl.config.study import StudyConfig
from secure_fl.planning.bins import CHANNELS, POINTS, UNIT, survey_length
from secure_fl.planning.scales import (
    COLOUR,
    SCALES,
    SIDES,
    THICK,
    UNITS,
    Counts,
    is_private,
    split,
)

_AIR_BELOW, _BONE_ABOVE = -300, 200


@dataclass(frozen=True, order=True, repr=False)
class Channel:
    unit: str = "unstated"
    """One of `UNITS`."""
    brightness: float = 1.0
    """Its 99.5th percentile."""
    hounsfield: tuple[float, ...] = ()
    """For CT, `POINTS` evenly spaced quantiles of the foreground, or of the body without masks."""


@dataclass(frozen=True, order=True, repr=False)
class Structure:
    """One class in one mask."""

    pixels: int
    thickness: float
    """In pixels within a slice: twice its area over its outline, which is a band's width."""


@dataclass(frozen=True, repr=False)
class Measured:
    """What the survey needs of one image. A flat image's axes are across and then down."""

    sides: tuple[int, ...]
    spacing: tuple[float, ...] = ()
    channels: tuple[Channel, ...] = (Channel(),)
    colour: bool = False
    classes: frozenset[int] = frozenset()
    structures: Mapping[int, Structure] = field(default_factory=dict)


def tally(
    patients: Iterable[Sequence[Measured]],
    config: StudyConfig,
    labelled: Sequence[int] | None = None,
) -> Counts:
    """Count patients, each given by their images. They have labels for the `labelled` classes."""
    private, classes = is_private(config), range(len(config.classes))
    vector = np.zeros(survey_length(len(classes), private), np.int64)
    tables = split(vector, config)
    for images in patients:
        if private:
            _add_coarsely(tables, images)
        else:
            _add_images(tables, images)
            _add_classes(tables, images, classes if labelled is None else labelled)
    return vector


def _typical(images: Sequence[Measured]) -> Measured:
    """Return the image of the middle size, in whatever order they are given."""
    ranked = sorted(images, key=lambda i: (math.prod(i.sides), i.sides, i.spacing, i.channels))
    return ranked[len(ranked) // 2]


def _hounsfield(images: Sequence[Measured], channel: int) -> list[float]:
    """Return `POINTS` quantiles of all of a patient's images together, or none."""
    own = (each for image in images for each in image.channels[channel : channel + 1])
    values = sorted(value for each in own for value in each.hounsfield)
    ranks = ((2 * point + 1) * len(values) // (2 * POINTS) for point in range(POINTS))
    return [values[rank] for rank in ranks] if values else []


def _count(tables: Mapping[str, Counts], name: str, row: int, value: float) -> None:
    bins = tables[name][row]
    bins[min(max(SCALES[name].index(value), 0), len(bins) - 1)] += 1


def _add_images(tables: Mapping[str, Counts], images: Sequence[Measured]) -> None:
    image = _typical(images)
    tables["kind"][0, int(all(len(each.sides) == 3 for each in images))] += 1
    tables["channels"][0, COLOUR if image.colour else min(len(image.channels), 255)] += 1
    _count(tables, "images", 0, len(images))
    for axis, side in enumerate(image.sides):
        _count(tables, "sides", axis, side)
        # A study can resample only if every image states its spacing.
        if all(each.spacing for each in images):
            _count(tables, "spacing", axis, image.spacing[axis])
            _count(tables, "extent", axis, side * image.spacing[axis])
    for index, channel in enumerate(image.channels[:CHANNELS]):
        tables["units"][index, UNITS.index(channel.unit)] += 1
        _count(tables, "brightness", index, channel.brightness)
        for value in _hounsfield(images, index):
            _count(tables, "hounsfield", index, value)


def _add_classes(
    tables: Mapping[str, Counts], images: Sequence[Measured], labelled: Iterable[int]
) -> None:
    """Measure each class in the image that shows most of it."""
    for index in labelled:
        tables["classes"][index, int(any(index in image.classes for image in images))] += 1
        shown = [(i.structures[index], i.sides, i.spacing) for i in images if index in i.structures]
        if not shown:
            continue
        structure, sides, spacing = max(shown)
        _count(tables, "thickness", index, structure.thickness / max(sides[:2]))
        if len(spacing) == 3:
            _count(tables, "volume", index, structure.pixels * math.prod(spacing))
        else:
            _count(tables, "area", index, structure.pixels / math.prod(sides))


def _add_coarsely(tables: Mapping[str, Counts], images: Sequence[Measured]) -> None:
    image = _typical(images)
    spacing = sorted(image.spacing or (1, 1, 1))
    shape = 0 if len(image.sides) == 2 else 1 if spacing[2] >= THICK * spacing[1] else 2
    tissue = int(image.channels[0].unit == "HU") * 2
    if tissue and (values := _hounsfield(images, 0)):
        median = values[POINTS // 2]
        tissue = 1 if median < _AIR_BELOW else 3 if median > _BONE_ABOVE else 2
    tables["scan"][shape, tissue] += UNIT
    tables["side"][0, sum(2 * max(image.sides[:2]) > 3 * side for side in SIDES[:-1])] += UNIT
