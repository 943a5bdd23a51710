"""The `quantisation` and `deadlines` sections."""

from typing import Annotated

from pydantic import Field

from secure_fl.config.base import Section

Range = Annotated[float, Field(ge=1e-6, le=1e6)]
Seconds = Annotated[float, Field(gt=0, le=30 * 24 * 3600)]


class QuantisationConfig(Section):
    """The ranges of an update's values, which are rounded to at least 16 bits over them."""

    weights: Range = 4.0
    """How far a shared parameter may move from its initial value."""
    moments: Range = 16.0
    """The bound on a unit's mean and standard deviation."""


class DeadlinesConfig(Section):
    """The longest waits, in seconds. Each image loaded or step trained restarts the clock."""

    start: Seconds = 1800.0
    """For a party to start, and a site to load its data and model."""
    round: Seconds = 3600.0
    """For a site to train, merge, or test and export; and for one that is absent at the end."""
    message: Seconds = 120.0
    """For any other answer."""
    silence: Annotated[float, Field(ge=60, le=30 * 24 * 3600)] = 600.0
    """For any progress under `coordinate`, where `message` does not apply to a site."""

    @property
    def stall(self) -> float:
        """How long `join` lets its site go without progress, whatever the step."""
        return max(self.start, self.round)
