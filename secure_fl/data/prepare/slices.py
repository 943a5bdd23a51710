"""Volumes in a 2D study: cutting them into slices, and stacking the slices' results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.channels import read_channels
from secure_fl.data.formats.scan import Scan, Uneven, Unusable, WrongAxes, in_memory
from secure_fl.data.prepare.intensity import with_own_windows
from secure_fl.data.prepare.pipeline import Recipe, prepare_pixels
from secure_fl.data.prepare.views import THICKER, keeps_slices, nearest_axis
from secure_fl.data.samples import Grid, Origin

PLANES = ("sagittal", "coronal", "axial")
"""The planes that cut across the first, second and third axis of a `Scan`."""
NOTES = {
    axis: f"are volumes, and each {plane} slice counts as an image"
    for axis, plane in (*enumerate(PLANES), (None, "oblique"))
}


def read_flat_or_volume(
    paths: Sequence[Path],
    dims: int,
    masks: bool,
    stated: Sequence[str],
    wanted: Sequence[str] = (),
    channels: int = 0,
) -> Scan:
    """As `read_channels`, but a 2D study with `masks` also takes a volume, to cut into slices."""
    try:
        return read_channels(paths, dims, stated, wanted, channels)
    except WrongAxes:
        if dims == 3 or not masks:
            raise
    return read_channels(paths, 3, stated, wanted, channels)


def read_image(paths: Sequence[Path], recipe: Recipe, stated: Sequence[str] = ()) -> Scan:
    """Read an image for the network that `recipe` describes."""
    wanted, masks = recipe.channel_names or (), recipe.outputs.per_pixel
    # Two windows may be two views of one grey channel.
    repeated = len(recipe.preprocessing.windows) == 2
    channels = len(wanted) or (0 if repeated else recipe.channels)
    return read_flat_or_volume(paths, recipe.dims, masks, stated, wanted, channels)


@dataclass(frozen=True)
class Slicing:
    """How a volume is cut. Each slice is as a viewer shows it."""

    axis: int

    @classmethod
    def of(cls, scan: Scan, recipe: Recipe) -> Self | None:
        """`scan` has had its `Turn`. Returns None if the network takes it as it is."""
        if len(scan.shape) == recipe.dims:
            return None
        if keeps_slices(recipe.preprocessing):
            return cls(2)
        if (plane := recipe.preprocessing.slices) != "auto":
            return cls(PLANES.index(plane))
        spacing = scan.spacing or (1, 1, 1)
        _, middle, thickest = sorted(spacing)
        return cls(spacing.index(thickest) if thickest >= THICKER * middle else 2)

    def note(self, volume: Scan) -> str:
        return NOTES[nearest_axis(volume, self.axis)]

    def cut(self, volume: NDArray[Any], index: int) -> NDArray[Any]:
        """Return one slice of an array whose last three axes are the volume's."""
        plane: NDArray[Any] = np.moveaxis(volume, self.axis - 3, 0)[index]
        return np.swapaxes(plane[..., ::-1, ::-1], -1, -2)

    def stack(self, slices: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Undo `cut`, for every slice in order."""
        planes = [np.swapaxes(each, -1, -2)[..., ::-1, ::-1] for each in slices]
        return np.stack(planes, axis=self.axis - 3)

    def origin(self, volume: Origin, index: int, spacing: tuple[float, ...] | None) -> Origin:
        """Return a slice's origin, from one that has its grid but the volume's name and mask."""
        read_mask = volume.mask
        return replace(
            volume,
            name=f"{volume.name}, slice {index + 1}",
            mask=read_mask and (lambda: self.cut(read_mask(), index)),
            slice_of=(volume.name, index, spacing[self.axis] if spacing else None),
        )

    def scans(self, volume: Scan) -> list[Scan]:
        axes = [axis for axis in (2, 1, 0) if axis != self.axis]
        spacing = volume.spacing and tuple(volume.spacing[axis] for axis in axes)
        uneven = None
        if volume.uneven and volume.uneven.axis != self.axis:
            uneven = volume.uneven.moved(axes.index(volume.uneven.axis), reverse=True)
        return [self._scan(volume, i, spacing, uneven) for i in range(volume.shape[self.axis])]

    def _scan(
        self, volume: Scan, index: int, spacing: tuple[float, ...] | None, uneven: Uneven | None
    ) -> Scan:
        return Scan(
            self.cut(volume.array, index),
            spacing,
            colour=volume.colour,
            eight_bit=volume.array.dtype == np.uint8,
            padding=None if volume.padding is None else self.cut(volume.padding, index),
            uneven=uneven,
        )


@in_memory()
def prepare_parts(
    scan: Scan, recipe: Recipe
) -> tuple[list[tuple[NDArray[Any], Grid]], Slicing | None]:
    """Return `prepare_pixels` of a scan that has had its `Turn`, or in 2D of each of its slices."""
    slicing, neighbours = Slicing.of(scan, recipe), recipe.preprocessing.neighbours
    if neighbours and len(scan.array) > 1:
        raise Unusable(
            "has several channels or is in colour, so `preprocessing.neighbours` has no room for "
            "other slices. Remove that setting"
        )
    if slicing is None:
        return [prepare_pixels(scan, recipe)], None
    whole = with_own_windows(scan, recipe.preprocessing)
    recipe = recipe.model_copy(update={"preprocessing": whole})
    prepared = [prepare_pixels(part, recipe) for part in slicing.scans(scan)]
    if neighbours:
        # The first and last slice stand in for their missing neighbour.
        row = [pixels for pixels, _ in (prepared[0], *prepared, prepared[-1])]
        prepared = [(np.concatenate(row[i : i + 3]), grid) for i, (_, grid) in enumerate(prepared)]
    return prepared, slicing
