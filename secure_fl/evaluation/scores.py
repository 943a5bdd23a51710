"""What evaluation found, and the file `evaluation.json`. Only `summary()` is free of names."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from secure_fl.evaluation import metrics
from secure_fl.evaluation.metrics import Rows
from secure_fl.files.versions import Format
from secure_fl.tasks.measures import Figures, mean_of_defined

FILE_NAME = "evaluation.json"
FORMAT = Format()

MEAN = -1
"""The column of `Estimates` that holds the mean over the classes."""


class Estimates:
    """Figures with their 95% intervals, for each class and as a mean over the classes."""

    def __init__(
        self, names: Sequence[str], statistic: Callable[[Rows], Figures], patients: Rows
    ) -> None:
        """`statistic` is as for `bootstrap`, and gives (resamples, names, classes and `MEAN`)."""
        self._names = list(names)
        self._values = statistic(np.arange(len(patients))[None])[0]
        self._intervals = metrics.bootstrap(statistic, patients)

    def of(self, column: int, *names: str) -> dict[str, Any]:
        """`name` and `name_interval` for each of these figures; None for what is undefined."""
        found: dict[str, Any] = {}
        for name in names:
            row = self._names.index(name)
            value, interval = float(self._values[row, column]), self._intervals[:, row, column]
            found[name] = value if math.isfinite(value) else None
            found[f"{name}_interval"] = interval.tolist() if np.isfinite(interval).all() else None
        return found


def with_mean(figures: Figures) -> Figures:
    """Append the `MEAN` column."""
    return np.concatenate([figures, mean_of_defined(figures)[..., None]], axis=-1)


@dataclass(frozen=True, repr=False)
class Evaluation(ABC):
    """A model's results on the patients of one split."""

    classes: tuple[str, ...]
    extra: dict[str, float | None] = field(default_factory=dict, kw_only=True)
    """The figures of `training.metrics`."""
    extra_failures: dict[str, str] = field(default_factory=dict, kw_only=True)
    """Why any of those has no figure."""

    @property
    @abstractmethod
    def score(self) -> float:
        """Dice, accuracy or AUC, from 0 to 1."""

    def summary(self) -> dict[str, Any]:
        """Figures for the whole site. The built-in ones have a 95% interval."""
        return self._summary() | ({"extra": self.extra} if self.extra else {})

    @abstractmethod
    def _summary(self) -> dict[str, Any]: ...

    @abstractmethod
    def by_class(self) -> dict[str, dict[str, Any]]: ...

    def to_json(self) -> str:
        head = {"version": FORMAT.version, "summary": self.summary(), "by_class": self.by_class()}
        return json.dumps(head | asdict(self), indent=1, allow_nan=False) + "\n"


@dataclass(frozen=True, repr=False)
class Untested(Evaluation):
    """The evaluation of a site that has no patients to score."""

    @property
    def score(self) -> float:
        return math.nan

    def _summary(self) -> dict[str, Any]:
        return {}

    def by_class(self) -> dict[str, dict[str, Any]]:
        return {}
