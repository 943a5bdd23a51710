"""An image as read from its file, whatever the format."""

import errno
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 2**27
MAX_VOXELS = 2**30
MAX_SIDE = 2**16
CT_NOTE = "are CT, which is best read through a `preprocessing.window`"


class Unusable(Exception):
    """One image or label cannot be used. Gives cause and remedy; the catcher adds the place."""


class WrongAxes(Unusable):
    """A volume was found where a flat image was asked for, or the reverse."""


@contextmanager
def in_memory() -> Iterator[None]:
    """Report a lack of memory as that, so that nobody takes the file for damaged."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise Unusable(
            "is too large for this machine: it ran out of memory. Free or add memory, or crop it"
        ) from None


@dataclass(frozen=True)
class Segment:
    """A structure that a mask's file names. Its pixels are `array[layer] == value`."""

    name: str
    value: int = 0
    layer: int = 0
    number: int = 0
    """What the file numbers it, which in DICOM is not `value`. 0 if it has no number."""
    source: str = ""
    """The path of its SEG or RTSTRUCT."""
    author: str = ""
    code: str = ""
    """What a SEG's code says that it is."""
    elsewhere: bool = False
    """It is outlined beyond this image, and so may have no pixel here."""
    fault: str = ""
    """Why it cannot be used. This and `notes` matter only if it is one of the study's classes."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Uneven:
    """Where the slices of a series lie, if they are not evenly spaced."""

    axis: int
    centres: tuple[float, ...]
    """Ascending, in units of the affine's step along `axis`. Even slices would be 0, 1, 2..."""

    def moved(self, axis: int, reverse: bool) -> "Uneven":
        """Return the same slices after their axis has become `axis`, and perhaps been reversed."""
        last = len(self.centres) - 1
        return Uneven(
            axis, tuple(last - c for c in self.centres[::-1]) if reverse else self.centres
        )


@dataclass(frozen=True, repr=False)
class DicomIds:
    """What ties a DICOM outline to its image. Each is empty if the header leaves it out."""

    patient: str = ""
    frame_of_reference: str = ""
    series: str = ""
    instance: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Measure:
    """What one channel's values stand for. A unit is empty where the file states none."""

    unit: str = ""
    converted: str = ""
    """The unit after `line`."""
    line: NDArray[np.float64] | None = None
    """A slope and an intercept, each of which broadcasts over the channel."""
    doubt: str = ""
    """A note that says why PET does not become SUV."""


@dataclass(frozen=True, eq=False, repr=False)
class Geometry:
    """Where a scan's pixels lie, without the pixels. The fields are those of `Scan`."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64] | None = None
    uneven: Uneven | None = None
    ids: DicomIds = DicomIds()
    first_slice: tuple[int, int] | None = None
    file_affines: tuple[NDArray[np.float64], ...] = ()

    def centres(self, axis: int) -> NDArray[np.float64]:
        """Return where each pixel along an axis lies, in the units that `affine` takes."""
        if self.uneven and self.uneven.axis == axis:
            return np.array(self.uneven.centres)
        return np.arange(self.shape[axis], dtype=np.float64)


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """Pixels in one orientation: rows then columns in 2D; towards right, front and head in 3D."""

    array: NDArray[Any]
    """(channels, *axes), with bright as high. A mask has one channel, three if `colour`, or one
    for each layer of its `segments`."""
    spacing: tuple[float, ...] | None = None
    """Millimetres along each axis, where the file says."""
    affine: NDArray[np.float64] | None = None
    """(3, axes + 1): from an index into `array` to RAS millimetres, where the file says."""
    colour: bool = False
    """The channels are red, green and blue, and are scaled together."""
    eight_bit: bool = False
    """A 2D image made for display, in which 0 is black and 255 is white."""
    notes: tuple[str, ...] = ()
    """What a user should know about how the file was read."""
    segments: tuple[Segment, ...] = ()
    """The structures that a mask's file names, whether or not they hold any pixel."""
    lossy: bool = False
    """Compression has changed the values, as JPEG does."""
    ct: tuple[bool, ...] = ()
    """For each channel, whether it holds Hounsfield units. `read_channels` fills it in."""
    modalities: tuple[str, ...] = ()
    """For each channel, DICOM's `Modality`. Empty where the format has none."""
    padding: NDArray[np.bool_] | None = None
    """Shaped like `array`: the values that the file marks as no part of the image."""
    uneven: Uneven | None = None
    ids: DicomIds = DicomIds()
    first_slice: tuple[int, int] | None = None
    """For a DICOM series: the axis and index of the slice from which ITK counts."""
    file_affines: tuple[NDArray[np.float64], ...] = ()
    """Square, for the axes as the file stores them: the affine that is used, and then any others
    that ITK or nibabel may give a mask which is made from this file."""
    measures: tuple[Measure, ...] = ()
    """One for each channel. Empty where the format has no units."""
    alpha: NDArray[Any] | None = None
    """(1, *axes): a last channel that the file calls transparency, though it may be data."""

    def with_alpha_apart(self) -> "Scan":
        rest = self.array[:-1]
        return replace(self, array=rest, alpha=self.array[-1:], colour=len(rest) == 3)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            self.shape, self.affine, self.uneven, self.ids, self.first_slice, self.file_affines
        )


def by(shape: Iterable[float]) -> str:
    return " x ".join(f"{size:g}" for size in shape)


def check_size(shape: Iterable[int], limit: int = MAX_VOXELS) -> None:
    """Refuse an empty or oversized image by its header, before any pixel is decoded."""
    sizes = [int(size) for size in shape]
    if min(sizes, default=0) < 1:
        raise Unusable("holds no pixels. Export it again")
    if math.prod(sizes) > limit or max(sizes) > MAX_SIDE:
        raise Unusable(
            f"is {by(sizes)}, past the limit of {limit:,} values an image and {MAX_SIDE:,} an "
            "axis. Crop it or tile it"
        )


def wrong_axes(shape: Iterable[int], dims: int) -> WrongAxes:
    if dims == 2:
        return WrongAxes(
            f"is a volume ({by(shape)}), but `image_size` has two axes. "
            "Give `image_size` three, or save each slice as an image"
        )
    return WrongAxes(
        f"is a flat image ({by(shape)}), but `image_size` has three axes. Give `image_size` two, "
        "or name a volume; for DICOM, name the folder of the series"
    )
