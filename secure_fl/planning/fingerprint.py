"""What the planner reads in the survey's total. Any integers give a usable fingerprint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from secure_fl.config.study import StudyConfig
from secure_fl.planning.bins import CHANNELS, UNIT
from secure_fl.planning.scales import (
    COLOUR,
    SCALES,
    SIDES,
    THICK,
    UNITS,
    Counts,
    Row,
    fullest,
    is_private,
    quantile,
    rows_of,
    split,
)

Window = tuple[int, int]
Rows = Mapping[str, Sequence[Row]]

_USUAL_SIDE, USUAL_SLICES = 256, 32
_NARROWEST_WINDOW = 100
_WIDE_WINDOW = (-1000, 1000)
_TISSUE_WINDOWS = ((-1000, 400), (-200, 300), (-500, 1500))
"""For air, soft tissue and bone."""
_BINS_ERROR = 0.03
_CLEAR = 3
"""A noised count is believed from this many standard deviations."""


@dataclass(frozen=True)
class Fingerprint:
    """The typical image. It has three axes even if it is flat: across, down and between slices."""

    patients: int
    images: int
    volumes: bool
    """Whether most patients have volumes."""
    sides: tuple[int, ...]
    some_flat: bool = False
    thick: bool = False
    channels: int = 1
    colour: bool = False
    spacing: tuple[float, ...] = ()
    """To resample to, for the axes on which every patient has a spacing."""
    extent: tuple[float, ...] = ()
    """In millimetres, for the same axes."""
    windows: tuple[Window | None, ...] = (None,)
    """For each channel that is CT."""
    thinnest: float | None = None
    """The thickness of the thinnest class, as a share of a slice's longer side."""


def fingerprint(total: Counts, config: StudyConfig) -> Fingerprint:
    if is_private(config):
        return _noised({name: table.tolist() for name, table in split(total, config).items()})
    rows = rows_of(total, config)
    flat, volumes = rows["kind"][0]
    usual = (_USUAL_SIDE, _USUAL_SIDE, USUAL_SLICES)
    sides = [
        round(quantile("sides", row) or n) for row, n in zip(rows["sides"], usual, strict=True)
    ]
    spacing = _target_spacing(rows, sides, axes=3 if volumes > flat else 2)
    channels = fullest(rows["channels"][0]) if sum(rows["channels"][0]) else 1
    count = 3 if channels == COLOUR else channels
    thicknesses = filter(None, (quantile("thickness", row) for row in rows["thickness"]))
    medians = sorted(quantile("spacing", row) or 1 for row in rows["spacing"])
    each = enumerate(rows["images"][0])
    return Fingerprint(
        patients=flat + volumes,
        images=sum(patients * round(SCALES["images"].value(index)) for index, patients in each),
        volumes=volumes > flat,
        sides=(*sides[:2], sides[2] if volumes > flat else 1),
        some_flat=flat > 0,
        thick=len(spacing) == 3 and medians[2] >= THICK * medians[1],
        channels=count,
        colour=channels == COLOUR,
        spacing=spacing,
        extent=tuple(map(_extent, rows["extent"], sides, spacing)),
        windows=tuple(_window(rows, channel) for channel in range(min(count, CHANNELS))),
        thinnest=min(thicknesses, default=None),
    )


def _target_spacing(rows: Rows, sides: Sequence[int], axes: int) -> tuple[float, ...]:
    """nnU-Net's rule: the median, but the 10th percentile between few and thick slices."""
    own = rows["spacing"][:axes]
    if sum(own[0]) < sum(rows["kind"][0]) or not all(map(sum, own)):
        return ()
    target = [quantile("spacing", row) or 1 for row in own]
    worst = target.index(max(target))
    others = [axis for axis in range(axes) if axis != worst]
    pixel = max(target[axis] for axis in others)
    few = THICK * sides[worst] < min(sides[axis] for axis in others)
    if axes == 3 and few and target[worst] > THICK * pixel:
        target[worst] = max(pixel, quantile("spacing", own[worst], 100) or pixel)
    return tuple(target)


def _extent(row: Row, side: int, spacing: float) -> float:
    """Where the bins' width explains the difference, the typical image keeps its pixels."""
    median = quantile("extent", row) or side * spacing
    return side * spacing if abs(median - side * spacing) <= _BINS_ERROR * median else median


def _window(rows: Rows, channel: int) -> Window | None:
    """Return the 0.5th and 99.5th percentiles of the pooled foreground, if the channel is CT."""
    units = rows["units"][channel]
    if 2 * units[UNITS.index("HU")] <= sum(units):
        return None
    low, high = (quantile("hounsfield", rows["hounsfield"][channel], n) for n in (5, 995))
    if low is None or high is None:
        return _WIDE_WINDOW
    margin = max(0, _NARROWEST_WINDOW - round(high - low)) // 2
    return round(low) - margin, round(high) + margin


def noise_in(empty: Row) -> int:
    """Estimate the standard deviation of a bin's noise, from bins that hold no patient."""
    return math.isqrt(sum(count * count for count in empty) // len(empty))


def _noised(rows: Rows) -> Fingerprint:
    """Where no count stands out from the noise, take what suits any data."""
    least = _CLEAR * noise_in(rows["noise"][0])
    scans = [count for row in rows["scan"] for count in row]
    clear = [[count * (count > least) for count in row] for row in rows["scan"]]
    flat, thick, thin = map(sum, clear)
    other, *tissues = map(sum, zip(*clear, strict=True))
    side = SIDES[fullest(rows["side"][0])] if max(rows["side"][0]) > least else _USUAL_SIDE
    volumes = thick + thin > flat
    slices = 1 if not volumes else min(side, USUAL_SLICES) if thick > thin else side
    patients = max(1, sum(count for count in scans if count > least) // UNIT)
    # A window ruins any image that is not CT, so it needs twice the evidence.
    is_ct = sum(tissues) > other + 2 * least
    return Fingerprint(
        patients=patients,
        images=patients,
        volumes=volumes,
        sides=(side, side, slices),
        some_flat=not volumes,
        thick=thick > thin,
        windows=(_TISSUE_WINDOWS[fullest(tissues)] if is_ct else None,),
    )
