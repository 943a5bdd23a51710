"""A site's data as training sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.caveats import Caveat
from secure_fl.data.formats.scan import Uneven

IGNORED = 255
"""In a label: a pixel or a finding that is left out of every loss and score."""
BLOCK = 4096
"""Foreground is counted in runs of this many pixels."""


def is_foreground(label: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.asarray((label != 0) & (label != IGNORED))


def as_unit(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Return a copy from 0 to 1. Whole numbers stand for that range in equal steps."""
    values = pixels.astype(np.float32, order="C")
    if pixels.dtype.kind == "u":
        values /= np.float32(np.iinfo(pixels.dtype).max)
    return values


class Sample:
    """One preprocessed image, free of paths and identifiers. Its arrays may be mapped from disk.

    `pixels` is (channels, *axes), as `as_unit` takes them. Grey has one channel, whatever the
    number of `channels` that the network takes.
    """

    def __init__(
        self, pixels: NDArray[Any], label: NDArray[np.uint8], channels: int | None = None
    ) -> None:
        self._pixels, self._label, self._channels = pixels, label, channels

    @property
    def pixels(self) -> NDArray[Any]:
        return self._pixels

    @property
    def label(self) -> NDArray[np.uint8]:
        """A mask of class indices; one index, as a 0-d array; or 1 or 0 for each finding."""
        return self._label

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes. They equal `image_size`, or in patch training are at least that."""
        return self.pixels.shape[1:]

    @property
    def channels(self) -> int:
        return self._channels or len(self.pixels)

    @property
    def image(self) -> NDArray[np.float32]:
        """The whole input of the network: (channels, *axes)."""
        values = self.pixels if self.pixels.dtype == np.float32 else self.read()
        repeats = self.channels // len(values)
        return values if repeats == 1 else np.repeat(values, repeats, axis=0)

    def read(self, window: Sequence[slice] = ()) -> NDArray[np.float32]:
        """Return a copy of a part of the image, and read no more than that. Grey stays single."""
        return as_unit(self.pixels[:, *window])

    @property
    def counts(self) -> NDArray[np.int64]:
        """The foreground pixels before each `BLOCK` of the flattened mask, and last in all."""
        return self._counts

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        flat = self.label.reshape(-1) if self.label.ndim > 1 else np.zeros(0, np.uint8)
        runs = (flat[start : start + BLOCK] for start in range(0, flat.size, BLOCK))
        return np.cumsum([0, *(np.count_nonzero(is_foreground(run)) for run in runs)])

    @property
    def foreground(self) -> int:
        """How many pixels of the mask are neither background nor ignored; 0 without a mask."""
        return int(self.counts[-1])

    def foreground_at(self, rank: int) -> tuple[int, ...]:
        """Return where one of those pixels lies. `rank` counts them from 0, in row-major order."""
        counts, label = self.counts, self.label
        block = int(np.searchsorted(counts, rank, side="right")) - 1
        run = label.reshape(-1)[block * BLOCK : (block + 1) * BLOCK]
        place = block * BLOCK + np.flatnonzero(is_foreground(run))[rank - counts[block]]
        return tuple(int(index) for index in np.unravel_index(place, label.shape))


@dataclass(frozen=True)
class Grid:
    """How an image's own pixels relate to those of its sample."""

    shape: tuple[int, ...]
    """The image's size in its file, with a volume's axes in the order that the network sees."""
    scaled: tuple[int, ...]
    """Its size after resampling and before padding."""
    spacing: tuple[float, ...] | None
    """Millimetres between the image's own pixels, where its file says."""
    uneven: Uneven | None = None
    """Where the image's own slices lie, if they are not evenly spaced as the sample's are."""

    @property
    def scaled_spacing(self) -> tuple[float, ...] | None:
        """Millimetres between the sample's pixels."""
        axes = zip(self.spacing or (), self.shape, self.scaled, strict=False)
        return tuple(step * own / scaled for step, own, scaled in axes) or None


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """Where a sample came from. Names a file and a patient, so it must stay at the site."""

    name: str
    patient: str
    grid: Grid
    mask: Callable[[], NDArray[np.uint8]] | None
    """Reads the class indices on the image's own grid. None for classification."""
    files: int = 1
    """How many files its channels came from."""
    channels: tuple[str, ...] = ()
    """What the site calls them, in its own order, where `predict` needs to know."""
    slice_of: tuple[str, int, float | None] | None = None
    """If it was cut from a volume: that one's name, its index, and the mm between slices."""
    units: tuple[str, ...] = ()
    """Each channel's unit, or nothing if the files state none."""
    view: tuple[float, ...] = ()
    """For a volume, the direction in the patient of each axis in turn, where its file says."""


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The samples of some patients."""

    samples: Sequence[Sample]
    patients: tuple[tuple[int, ...], ...]
    """For each patient, the positions of their samples."""
    origins: tuple[Origin, ...] = ()
    """One for each sample, or none if the samples were not made from files."""


@dataclass(frozen=True, eq=False, repr=False)
class SiteData:
    """Three splits with no patient in common."""

    train: Split
    val: Split
    test: Split
    identified: bool = True
    """False if the data names no patients, so that each image was taken to be one."""
    warnings: tuple[str, ...] = field(default=(), kw_only=True)
    """They name files and patients, so they must stay at the site."""
    caveats: tuple[Caveat, ...] = field(default=(), kw_only=True)
    """The warnings, as far as the model card and the audit may show them."""
    contents: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """For each image's name, `pixels/label/side`, of which the first two are hashes."""
    departed: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """By side, how many further patients the run has used before they left its data."""
    subgroups: Mapping[str, tuple[str, ...]] = field(default_factory=dict, kw_only=True)
    """By a patient's folded id, the value in each column of `results.subgroups`."""
    keep_split: Callable[[], None] = field(default=lambda: None, kw_only=True)
    """Stores the split in the site's folder, if `read_site` left that undone."""

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels' names, if several patients all give the same. Else they may be ids."""
        origins = [*self.train.origins, *self.val.origins, *self.test.origins]
        orders = {origin.channels for origin in origins}
        return orders.pop() if len(orders) == 1 < len({o.patient for o in origins}) else ()

    @property
    def units(self) -> tuple[str, ...]:
        """The units on which the images agree. DP covers training patients, so none has a say."""
        stated = [o.units for o in (*self.val.origins, *self.test.origins) if o.units]
        channels = (set(each) - {""} for each in zip(*stated, strict=False))
        return tuple(each.pop() if len(each) == 1 else "" for each in channels)
