"""What a site's gate reads of a study's `results`."""

from typing import NamedTuple

MOST_VALUES, LONGEST_VALUE = 24, 48

Names = tuple[tuple[str, ...], ...]
"""For each column of `results.subgroups`, some values."""
Measure = tuple[str, int | None]
"""A measure's name, and its class if it has one."""


class Scope(NamedTuple):
    listed: Names
    """Empty for a column on whose values the sites must agree."""
    measures: tuple[Measure, ...]
    classes: int
    """How many are scored. The background is not."""
    task: str
    rounds: int
    private: bool
    model: bool
    """Whether the coordinator gets the global model."""
