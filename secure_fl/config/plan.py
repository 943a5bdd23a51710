"""The plan: all that leaves a site of the survey's total."""

from typing import Annotated, Literal

from pydantic import Field

from secure_fl.config.base import Section

_Count = Annotated[int, Field(ge=1, le=4096)]
_Millimetres = Annotated[float, Field(ge=1e-6, le=1e3)]
_Hounsfield = Annotated[int, Field(ge=-4096, le=4096)]
_Windows = Annotated[tuple[tuple[_Hounsfield, _Hounsfield] | None, ...], Field(max_length=8)]


class Plan(Section):
    """Values for the settings of the same names. None leaves a setting as the study has it."""

    image_size: Annotated[tuple[_Count, ...], Field(min_length=2, max_length=3)]
    channels: _Count | None = None
    fit: Literal["resize", "patches"] | None = None
    spacing: Annotated[tuple[_Millimetres, ...], Field(min_length=2, max_length=3)] | None = None
    intensity: Literal["zscore"] | None = None
    window: _Windows | None = None
    neighbours: Literal[True] | None = None
    backbone: Literal["resnet18", "unet", "dynunet"] | None = None
    width: _Count | None = None
    batch_size: _Count | None = None
    steps: _Count | None = None
