"""From a scan to the network's input, and from its output back to the scan's grid.

Every step is a function of one image alone, as differential privacy needs.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.base import Count, Section
from secure_fl.config.data import PreprocessingConfig
from secure_fl.config.outputs import Outputs, Regions, TaskName, outputs_of
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.resample import pad, resize, resize_labels, strongest, unpad
from secure_fl.data.samples import Grid
from secure_fl.data.scan import MAX_VOXELS, Scan, Unusable, by
from secure_fl.data.shifts import Shift, apply_shift

PERCENTILES = (0.5, 99.5)
LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


class Recipe(Section):
    """The settings that turn a file into a network's input. An exported model stores them."""

    task: TaskName
    classes: tuple[str, ...]
    image_size: tuple[Count, ...]
    channels: Count
    preprocessing: PreprocessingConfig
    shift: Shift | None = None
    regions: Regions | None = None

    @classmethod
    def of(cls, config: StudyConfig, site: SiteConfig | None = None) -> Self:
        return cls(
            task=config.task,
            classes=config.classes,
            regions=config.regions,
            image_size=config.image_size,
            channels=config.input_channels,
            preprocessing=config.preprocessing,
            shift=site.shift if site else None,
        )

    @property
    def dims(self) -> int:
        return len(self.image_size)

    @property
    def outputs(self) -> Outputs:
        return outputs_of(self.task, self.classes, self.regions)


def grid_of(scan: Scan, recipe: Recipe) -> Grid:
    wanted = recipe.preprocessing.spacing
    if recipe.preprocessing.fit == "resize":
        return Grid(scan.shape, recipe.image_size, scan.spacing)
    if wanted is None:
        return Grid(scan.shape, scan.shape, scan.spacing)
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
    return Grid(scan.shape, tuple(int(size) for size in sizes), scan.spacing)


def _stretch(values: NDArray[np.float32], low: float, high: float) -> NDArray[np.float32]:
    if high <= low:
        return np.zeros_like(values)
    return np.clip((values - np.float32(low)) / np.float32(high - low), 0, 1)


def _by_percentiles(values: NDArray[np.float32]) -> NDArray[np.float32]:
    low, high = np.percentile(values, PERCENTILES)
    return (
        _stretch(values, low, high) if low < high else _stretch(values, values.min(), values.max())
    )


def _to_unit(scan: Scan, preprocessing: PreprocessingConfig) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        values = scan.array.astype(np.float32)
    if not np.isfinite(values).all():
        raise Unusable("holds NaN or infinite values. Replace them, with 0 for example")
    if preprocessing.window:
        return _stretch(values, *preprocessing.window)
    if scan.eight_bit and preprocessing.intensity == "auto":
        return values / np.float32(255)
    if scan.colour:
        return _by_percentiles(values)
    return np.stack([_by_percentiles(channel) for channel in values])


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


def prepare_image(scan: Scan, recipe: Recipe) -> tuple[NDArray[np.float32], Grid]:
    """Return the network's input in [0, 1], and how its pixels map to the scan's."""
    grid = grid_of(scan, recipe)
    image = _to_channels(_to_unit(scan, recipe.preprocessing), scan.colour, recipe.channels)
    image = apply_shift(resize(image, grid.scaled), recipe.shift)
    image = pad(np.clip(image, 0, 1), recipe.image_size)
    return np.repeat(image, recipe.channels // len(image), axis=0), grid


def prepare_mask(mask: NDArray[np.uint8], grid: Grid, recipe: Recipe) -> NDArray[np.uint8]:
    return pad(resize_labels(mask, grid.scaled), recipe.image_size)


def restore(probabilities: NDArray[np.float32], grid: Grid) -> NDArray[np.uint8]:
    """Turn the network's (classes, *axes) into a class index for each pixel of the scan."""
    return strongest(enumerate(unpad(probabilities, grid.scaled)), grid.shape)
