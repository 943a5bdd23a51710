"""The `evaluation` section."""

from typing import Self

from pydantic import model_validator

from secure_fl.config.base import Positive, Section


class EvaluationConfig(Section):
    """How test patients are scored."""

    slices_as_volume: bool = False
    """2D segmentation: a patient's images are consecutive slices, in the order of their names.
    Distances and lesions are then measured in the volume that they form."""
    slice_spacing: Positive | None = None
    """The distance between those slices, in HD95's unit. Default: that between pixels."""

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if self.slice_spacing and not self.slices_as_volume:
            raise ValueError("`slice_spacing` has no effect without `slices_as_volume: true`")
        return self
