"""A site's data as training sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.caveats import Caveat
from secure_fl.data.scan import Uneven

IGNORED = 255
"""In a label: a pixel or a finding that is left out of every loss and score."""


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """One preprocessed image, free of paths and identifiers."""

    image: NDArray[np.float32]
    """(channels, *axes). The axes equal `image_size`, or in patch training are at least that."""
    label: NDArray[np.uint8]
    """A mask of class indices; one index, as a 0-d array; or for `multilabel` 1 or 0 a class."""


@dataclass(frozen=True)
class Grid:
    """How an image's own pixels relate to those of its sample."""

    shape: tuple[int, ...]
    """The image's size in its file."""
    scaled: tuple[int, ...]
    """Its size after resampling and before padding."""
    spacing: tuple[float, ...] | None
    """Millimetres between the image's own pixels, where its file says."""
    uneven: Uneven | None = None
    """Where the image's own slices lie, if they are not evenly spaced as the sample's are."""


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


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The samples of some patients. `samples` may read from disk on each access."""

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
    keep_split: Callable[[], None] = field(default=lambda: None, kw_only=True)
    """Stores the split in the site's folder, if `read_site` left that undone."""

    @property
    def channels(self) -> tuple[str, ...]:
        """`Origin.channels`, if several patients all give the same. Else it could be an id."""
        origins = [*self.train.origins, *self.val.origins, *self.test.origins]
        orders = {origin.channels for origin in origins}
        return orders.pop() if len(orders) == 1 < len({o.patient for o in origins}) else ()
