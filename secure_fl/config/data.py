"""The `preprocessing` section."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from secure_fl.config.base import Positive, Section

MAX_INPUT_VALUES = 2**29


class PreprocessingConfig(Section):
    """How an image becomes the network's input. No step looks at any other image."""

    intensity: Literal["auto", "percentile"] = "auto"
    """`percentile` maps each image's 0.5th and 99.5th percentiles to 0 and 1. So does `auto`,
    except that it divides 8-bit 2D images by 255."""
    window: tuple[float, float] | None = None
    """The values that become 0 and 1, in place of `intensity`: `[-160, 240]` for abdominal CT."""
    fit: Literal["resize", "patches"] = "resize"
    """`resize` stretches each image to `image_size`. `patches` keeps its size, trains on crops of
    `image_size` and predicts with a sliding window."""
    spacing: Annotated[tuple[Positive, ...], Field(min_length=2, max_length=3)] | None = None
    """With `patches`: millimetres between pixels along each axis, to resample every image to."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window: the low end must come first. Write `[low, high]`")
        if self.window and self.intensity != "auto":
            raise ValueError("window: replaces `intensity`. Remove one of the two")
        if self.spacing and self.fit != "patches":
            raise ValueError("spacing: resizing would undo it. Add `fit: patches`")
        return self

    @property
    def patches(self) -> bool:
        return self.fit == "patches"

    def check(self, masks: bool, image_size: tuple[int, ...], channels: int) -> None:
        """Raise `ValueError` if this section does not suit the rest of the study."""
        if self.fit == "patches" and not masks:
            raise ValueError("preprocessing.fit: a patch has no class of its own. Use `resize`")
        if self.spacing and len(self.spacing) != len(image_size):
            raise ValueError(
                f"preprocessing.spacing: has {len(self.spacing)} values, but `image_size` has "
                f"{len(image_size)}. Give one for each axis"
            )
        if channels * math.prod(image_size) > MAX_INPUT_VALUES:
            raise ValueError(
                f"image_size: an input may hold {MAX_INPUT_VALUES:,} values over all channels. "
                "Choose a smaller size, with `preprocessing: {fit: patches}` to keep the detail"
            )
