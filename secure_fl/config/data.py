"""The `preprocessing` section."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from secure_fl.config.base import Positive, Section

MAX_INPUT_VALUES = 2**29

Window = tuple[float, float]
_STACKED = (2, True, 3, ())

_ALSO_CALLED = {
    "ct": "ctres",
    "pet": "pt suv",
    "mr": "mri",
    "t1": "t1w t1n",
    "t1ce": "t1c t1gd t1wce t1post",
    "t2": "t2w",
    "flair": "t2f t2flair",
}
_USUAL_NAMES = {other: name for name, others in _ALSO_CALLED.items() for other in others.split()}


def channel_key(name: str) -> str:
    """Return what a channel's name is compared by: `T1-Gd` and `t1ce` are one channel."""
    key = re.sub(r"[\W_]", "", name.casefold())
    return _USUAL_NAMES.get(key, key)


def check_channel_names(names: Sequence[str], channels: int, dims: int, windows: int) -> None:
    """Raise `ValueError` unless `names` tells the channels of the network's input apart."""
    keys = [channel_key(name) for name in names]
    if "" in keys:
        raise ValueError("channel_names: each needs a letter or a digit. Write names such as `CT`")
    if twice := [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1]:
        raise ValueError(
            f"channel_names: {twice[0]!r} and {twice[1]!r} mean the same. Give each its own name"
        )
    # One grey channel may be repeated: as a colour picture, or under several windows.
    repeated = len(names) == 1 and (windows == channels or (dims, channels) == (2, 3))
    if len(names) != channels and not repeated:
        raise ValueError(
            f"channel_names: lists {len(names)}, but `channels` is {channels}. Remove `channels`"
        )


class PreprocessingConfig(Section):
    """How an image becomes the network's input. No step looks at any other image."""

    intensity: Literal["auto", "percentile", "zscore"] = "auto"
    """`percentile` maps each image's 0.5th and 99.5th percentiles to 0 and 1. So does `auto`,
    except that it divides 8-bit 2D images by 255. `zscore` maps the mean of each image or whole
    volume to 0.5, and five standard deviations either side to 0 and 1."""
    window: tuple[float | Window | None, ...] | None = None
    """The values that become 0 and 1, in place of `intensity`: `[-160, 240]`. Or a pair for each
    channel, with `null` where `intensity` applies."""
    fit: Literal["resize", "patches"] = "resize"
    """`resize` stretches each image to `image_size`. `patches` keeps its size, trains on crops of
    `image_size` and predicts with a sliding window."""
    spacing: Annotated[tuple[Positive, ...], Field(min_length=2, max_length=3)] | None = None
    """With `patches`: resample to these millimetres between pixels, along each axis."""
    slices: Literal["auto", "axial", "coronal", "sagittal"] = "auto"
    """How a 2D segmentation study cuts volumes. `auto` takes the slices as acquired, if they are
    oblique or at least 1.5 times as thick as a pixel is wide, and otherwise axial ones."""
    neighbours: bool = False
    """A 2D study of grey volumes: the slices before and after fill the first and third channel."""
    volume_axes: Literal["acquired", "patient"] = "acquired"
    """`acquired` makes thick or oblique slices the last axis. `patient` turns volumes to RAS."""
    dicom_padding: Literal["ignored", "kept"] = "ignored"
    """Pixels that DICOM marks as padding become 0 and count in no percentile, unless `kept`."""
    dicom_units: Literal["converted", "stored"] = "converted"
    """PET becomes SUV and a parametric map its stated quantity, unless `stored`."""
    bits: Literal[16, 32] = 32
    """Bits of a prepared pixel. 16 halves the cache and resamples masks faster, but may give a
    voxel that two classes share equally to the other one. Default: 16 in 3D or with `patches`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.window is not None and not any(self.windows):
            raise ValueError("window: write `[low, high]`, or one such pair for each channel")
        if any(window[0] >= window[1] for window in self.windows if window):
            raise ValueError("window: the low end must come first. Write `[low, high]`")
        if self.window and all(self.windows) and self.intensity != "auto":
            raise ValueError("window: replaces `intensity`. Remove one of the two")
        if self.spacing and not self.patches:
            raise ValueError("spacing: resizing would undo it. Add `fit: patches`")
        return self

    @property
    def windows(self) -> tuple[Window | None, ...]:
        """One window for all channels, or one for each. None stands for `intensity`."""
        match self.window:
            case (float(low), float(high)):
                return ((low, high),)
            case tuple(each) if not any(isinstance(item, float) for item in each):
                return tuple(item if isinstance(item, tuple) else None for item in each)
        return (None,)

    @property
    def patches(self) -> bool:
        return self.fit == "patches"

    def check(self, masks: bool, image_size: tuple[int, ...], channels: int) -> None:
        """Raise `ValueError` if this section does not suit the rest of the study."""
        if self.patches and not masks:
            raise ValueError("preprocessing.fit: a patch has no class of its own. Use `resize`")
        if self.spacing and len(self.spacing) != len(image_size):
            raise ValueError(
                f"preprocessing.spacing: has {len(self.spacing)} values, but `image_size` has "
                f"{len(image_size)}. Give one for each axis"
            )
        if len(self.windows) not in (1, channels):
            raise ValueError(
                f"preprocessing.window: has {len(self.windows)} windows, but the input has "
                f"{channels} channel(s). Give one for each, or set `channel_names`"
            )
        if self.slices != "auto" and (len(image_size) != 2 or not masks):
            raise ValueError("preprocessing.slices: only 2D segmentation cuts volumes. Remove it")
        if self.neighbours and (len(image_size), masks, channels, self.windows[1:]) != _STACKED:
            raise ValueError(
                "preprocessing.neighbours: needs 2D segmentation, with three channels and at most "
                "one window. Remove it, or remove `channels`"
            )
        if channels * math.prod(image_size) > MAX_INPUT_VALUES:
            raise ValueError(
                f"image_size: an input may hold {MAX_INPUT_VALUES:,} values over all channels. "
                "Choose a smaller size, with `preprocessing: {fit: patches}` to keep the detail"
            )
