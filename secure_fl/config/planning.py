"""The `planning` section."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field

from secure_fl.config.base import Section

_PLANNED = ("channels", "preprocessing", "model", "training", "fca")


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
    """Leave this out. It records which settings the study states, so that the hash covers that."""

    def noting(self, study: Section) -> Self:
        """Record what `study` states, unless it was stored in full and so states everything."""
        if "stated" in self.model_fields_set:
            return self
        keys = (key for key in _stated(study) if key.partition(".")[0] in _PLANNED)
        return self.model_copy(update={"stated": tuple(sorted(keys))})


def _stated(section: Section) -> Iterator[str]:
    for name in section.model_fields_set:
        if isinstance(type(section).model_fields[name].default, Section):
            yield from (f"{name}.{key}" for key in _stated(getattr(section, name)))
        else:
            yield name
