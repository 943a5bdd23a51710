"""The `planning` section."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field

from secure_fl.config.base import Section
from secure_fl.config.plan import Plan

PLANNED = ("channels", "preprocessing", "model", "training", "fca")
"""The parts of a study that a plan may fill in, besides `image_size`. It changes no other."""


class PlanningConfig(Section):
    """What a study without `image_size` plans for. The limits are those of its weakest site."""

    device: Literal["cpu", "gpu"] = "cpu"
    """What the sites train on. `gpu` plans a larger network, finer images and longer training."""
    gigabytes: Annotated[float, Field(ge=2, le=1024)] = 8.0
    """The most memory that training may take on that device."""
    hours: Annotated[float, Field(ge=0.01, le=10_000)] | None = None
    """The longest that a site may train, over all rounds. Default: 1 on a CPU core, 24 on a GPU."""
    dims: Literal[2, 3] | None = None
    """A 2D or a 3D network. Default: chosen from the survey."""
    stated: tuple[str, ...] = ()
    """The settings that the plan must leave alone. It is filled in, so that the hash covers it."""
    plan: Plan | None = None
    """What was planned. It is filled in after the survey."""

    def noting(self, study: Section) -> Self:
        """Record what `study` states. One that was stored in full has its record already."""
        in_full = "stated" in self.model_fields_set
        keys = {*self.stated, *_stated(study, in_full)}
        planned = (key for key in keys if key.partition(".")[0] in PLANNED)
        return self.model_copy(update={"stated": tuple(sorted(planned))})


def _stated(section: Section, in_full: bool) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(field.default, Section):
            yield from (f"{name}.{key}" for key in _stated(value, in_full))
        elif value != field.default or (name in section.model_fields_set and not in_full):
            yield name
