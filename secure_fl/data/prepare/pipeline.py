"""From a scan to the network's input, and from its output back to the scan's grid.

Every step is a function of one image alone, as differential privacy needs.
"""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.base import Count, Section
from secure_fl.config.data import PreprocessingConfig
from secure_fl.config.outputs import Outputs, Regions, TaskName, outputs_of
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.formats.scan import MAX_VOXELS, Scan, Unusable, by, in_memory
from secure_fl.data.prepare.intensity import notes_on, to_unit
from secure_fl.data.prepare.resample import (
    interpolated,
    matrix_of,
    pad,
    resize,
    resize_labels,
    strongest,
    unpad,
)
from secure_fl.data.prepare.shifts import Shift, apply_shift
from secure_fl.data.prepare.units import converted
from secure_fl.data.samples import Grid

LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
GREYED = "are in colour, which becomes grey since the network takes one channel"
_FINEST = 4
"""Uneven slices are resampled through at most this many times as many even ones."""


class Recipe(Section):
    """The settings that turn a file into a network's input. An exported model stores them."""

    task: TaskName
    classes: tuple[str, ...]
    image_size: tuple[Count, ...]
    channels: Count
    preprocessing: PreprocessingConfig
    shift: Shift | None = None
    regions: Regions | None = None
    channel_names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, config: StudyConfig, site: SiteConfig | None = None) -> Self:
        return cls(
            task=config.task,
            classes=config.classes,
            regions=config.regions,
            image_size=config.image_size,
            channels=config.input_channels,
            channel_names=config.channel_names,
            preprocessing=config.preprocessing,
            shift=site.shift if site else None,
        )

    @property
    def dims(self) -> int:
        return len(self.image_size)

    @property
    def outputs(self) -> Outputs:
        return outputs_of(self.task, self.classes, self.regions)


@in_memory()
def examined(scan: Scan, recipe: Recipe) -> Scan:
    """Return a scan in the network's units, with every note that a user should see of it.

    Training, `check`, `evaluate` and `predict` all pass each image through here.
    """
    scan = converted(scan, recipe.preprocessing)
    greyed = scan.colour and recipe.channels == 1 and bool((scan.array != scan.array[:1]).any())
    return replace(scan, notes=(*notes_on(scan, recipe.preprocessing), *[GREYED] * greyed))


def _scaled_shape(scan: Scan, recipe: Recipe) -> tuple[int, ...]:
    wanted = recipe.preprocessing.spacing
    if recipe.preprocessing.fit == "resize":
        return recipe.image_size
    if wanted is None:
        return scan.shape
    if scan.spacing is None:
        raise Unusable(
            "does not state its pixel spacing. Remove `preprocessing.spacing`, "
            "or use a format that states it"
        )
    # Rounded twice, so that a spacing stored in single precision breaks a tie the same way.
    sizes = np.maximum(1, np.rint((np.multiply(scan.shape, scan.spacing) / wanted).round(3)))
    if sizes.prod() * recipe.channels > MAX_VOXELS:
        raise Unusable(
            f"has a spacing of {by(scan.spacing)} mm and would become {by(sizes)}, past the limit "
            f"of {MAX_VOXELS:,} values. Correct its header, or raise `preprocessing.spacing`"
        )
    return tuple(int(size) for size in sizes)


def _even_places(count: int, over: int) -> NDArray[np.float64]:
    """Return the centres of `count` even slices that fill the same depth as `over` slices."""
    return (np.arange(count) + 0.5) * over / count - 0.5


def _evened(array: NDArray[Any], grid: Grid, nearest: bool) -> NDArray[Any]:
    """Resample uneven slices to even ones, about as thin as the thinnest."""
    if grid.uneven is None:
        return array
    axis, centres = grid.uneven.axis - len(grid.shape), np.array(grid.uneven.centres)
    count = math.ceil(len(centres) * min(_FINEST, 1 / np.diff(centres).min()))
    places = _even_places(max(count, grid.scaled[axis]), len(centres))
    if nearest:
        return array.take(np.searchsorted((centres[1:] + centres[:-1]) / 2, places), axis)
    return interpolated(array, axis, centres, places)


def _to_channels(image: NDArray[np.float32], colour: bool, wanted: int) -> NDArray[np.float32]:
    if colour and wanted == 1:
        return np.tensordot(LUMA, image, axes=1)[None]
    have, is_grey_picture = len(image), len(image) == 1 and image.ndim == 3
    if have == wanted or (is_grey_picture and wanted == 3):
        return image
    raise Unusable(
        f"has {have} channel{'s' * (have > 1)}, but the network takes {wanted}. "
        f"Set `channels: {have}`, or give every image the same channels"
    )


@in_memory()
def prepare_pixels(scan: Scan, recipe: Recipe) -> tuple[NDArray[Any], Grid]:
    """Return a `Sample`'s pixels, and how they map to the scan's."""
    grid = Grid(scan.shape, _scaled_shape(scan, recipe), scan.spacing, scan.uneven)
    image = _to_channels(to_unit(scan, recipe.preprocessing), scan.colour, recipe.channels)
    image = apply_shift(resize(_evened(image, grid, nearest=False), grid.scaled), recipe.shift)
    # Five deviations below the mean, a black border would outweigh all contrast in the image.
    border = 0.5 if recipe.preprocessing.intensity == "zscore" else 0
    image = pad(np.clip(image, 0, 1, out=image), recipe.image_size, border)
    if recipe.preprocessing.bits == 32:
        return image, grid
    image *= np.iinfo(np.uint16).max
    return np.rint(image, out=image).astype(np.uint16), grid


@in_memory()
def prepare_mask(mask: NDArray[np.uint8], grid: Grid, recipe: Recipe) -> NDArray[np.uint8]:
    even, same_ties = _evened(mask, grid, nearest=True), recipe.preprocessing.bits == 32
    return pad(resize_labels(even, grid.scaled, same_ties), recipe.image_size)


def on_own_grid(mask: NDArray[np.uint8], grid: Grid) -> NDArray[np.uint8]:
    """Give each of the scan's pixels the class of the prepared mask's pixel in which it lies."""
    mask = unpad(mask, grid.scaled)
    for axis, (own, scaled) in enumerate(zip(grid.shape, grid.scaled, strict=True)):
        uneven = grid.uneven if grid.uneven and grid.uneven.axis == axis else None
        centres = np.array(uneven.centres) if uneven else np.arange(own)
        mask = mask.take(((centres + 0.5) * scaled / own).astype(np.intp), axis)
    return mask


def restore(probabilities: NDArray[np.float32], grid: Grid) -> NDArray[np.uint8]:
    """Turn the network's (classes, *axes) into a class index for each pixel of the scan."""
    scores = unpad(probabilities, grid.scaled)
    if uneven := grid.uneven:
        places = _even_places(grid.scaled[uneven.axis], len(uneven.centres))
        scores = interpolated(scores, 1 + uneven.axis, places, np.array(uneven.centres))
    return strongest(enumerate(scores), grid.shape)


def restoring_matrices(grid: Grid, padded: tuple[int, ...]) -> list[NDArray[np.float32]]:
    """For each axis, the (scan's, sample's) weights by which `restore` interpolates."""
    matrices = list(map(matrix_of, grid.scaled, grid.shape))
    if uneven := grid.uneven:
        count = grid.scaled[uneven.axis]
        places = _even_places(count, len(uneven.centres))
        matrices[uneven.axis] = interpolated(np.eye(count), 0, places, np.array(uneven.centres))
    return [pad(matrix, (size,)) for matrix, size in zip(matrices, padded, strict=True)]
