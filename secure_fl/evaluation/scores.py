"""What evaluation found, and the file `evaluation.json`. Only `summary()` is free of names."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from secure_fl.evaluation import metrics
from secure_fl.evaluation.metrics import Floats, Rows
from secure_fl.files.versions import Format

FILE_NAME = "evaluation.json"
FORMAT = Format()

Outcome = Literal["found", "missed", "false_alarm", "both_empty"]
OUTCOMES: tuple[Outcome, ...] = ("found", "missed", "false_alarm", "both_empty")

MEAN = -1
"""The column of `Estimates` that holds the mean over the classes."""


class Estimates:
    """Figures with their 95% intervals, for each class and as a mean over the classes."""

    def __init__(
        self, names: Sequence[str], statistic: Callable[[Rows], Floats], patients: Rows
    ) -> None:
        """`statistic` gives a row for each of `names`, and a column for each class and `MEAN`."""
        self._names = list(names)
        self._values = statistic(np.arange(len(patients)))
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


def with_mean(figures: Floats) -> Floats:
    """Append the `MEAN` column."""
    return np.concatenate([figures, metrics.mean_of_defined(figures)[..., None]], axis=-1)


@dataclass(frozen=True, repr=False)
class Evaluation(ABC):
    """A model's results on the patients of one split."""

    classes: tuple[str, ...]

    @property
    @abstractmethod
    def score(self) -> float:
        """Dice or accuracy, from 0 to 1."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Figures for the whole site, each with its 95% interval."""

    @abstractmethod
    def by_class(self) -> dict[str, dict[str, Any]]: ...

    def to_json(self) -> str:
        head = {"version": FORMAT.version, "summary": self.summary(), "by_class": self.by_class()}
        return json.dumps(head | asdict(self), indent=1, allow_nan=False) + "\n"


@dataclass(frozen=True, repr=False)
class PatientScore:
    """One value for each foreground class."""

    patient: str
    images: Sequence[str]
    dice: Sequence[float]
    hd95: Sequence[float]
    outcome: Sequence[Outcome]


@dataclass(frozen=True, repr=False)
class SegmentationEvaluation(Evaluation):
    hd95_unit: Literal["mm", "pixels"]
    patients: tuple[PatientScore, ...]

    @cached_property
    def _estimates(self) -> Estimates:
        table = with_mean(np.array([(p.dice, p.hd95) for p in self.patients], dtype=np.float64))
        return Estimates(("dice", "hd95"), lambda rows: table[rows].mean(0), np.arange(len(table)))

    @property
    def score(self) -> float:
        return float(np.mean([patient.dice for patient in self.patients]))

    def summary(self) -> dict[str, Any]:
        return {
            **self._estimates.of(MEAN, "dice"),
            "dice_by_class": {name: own["dice"] for name, own in self.by_class().items()},
            **self._estimates.of(MEAN, "hd95"),
            "hd95_unit": self.hd95_unit,
        }

    def by_class(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                **self._estimates.of(index, "dice", "hd95"),
                **{o: sum(p.outcome[index] == o for p in self.patients) for o in OUTCOMES},
            }
            for index, name in enumerate(self.classes[1:])
        }


@dataclass(frozen=True, repr=False)
class ImageScore:
    """The true class of one image, and the model's probability for each class."""

    patient: str
    image: str
    label: int
    probabilities: Sequence[float]


@dataclass(frozen=True, repr=False)
class ClassificationEvaluation(Evaluation):
    images: tuple[ImageScore, ...]

    def _arrays(self) -> tuple[Rows, Floats, Rows]:
        """True classes, probabilities and patient numbers."""
        return (
            np.array([image.label for image in self.images]),
            np.array([image.probabilities for image in self.images]),
            np.unique([image.patient for image in self.images], return_inverse=True)[1],
        )

    @cached_property
    def _estimates(self) -> Estimates:
        labels, probabilities, patients = self._arrays()
        truth = labels[:, None] == np.arange(len(self.classes))
        right = truth & (probabilities.argmax(axis=1) == labels)[:, None]

        def figures(rows: Rows) -> Floats:
            recall = metrics.ratio(right[rows].sum(0), truth[rows].sum(0))
            auc = metrics.auc(truth[rows], ~truth[rows], probabilities[rows])
            return with_mean(np.stack([recall, auc]))

        return Estimates(("balanced_accuracy", "auc"), figures, patients)

    @property
    def score(self) -> float:
        truth, probabilities, _ = self._arrays()
        return float((probabilities.argmax(axis=1) == truth).mean())

    def summary(self) -> dict[str, Any]:
        patients = len({image.patient for image in self.images})
        return {
            "accuracy": self.score,
            "accuracy_interval": list(metrics.wilson(self.score, patients)),
            **self._estimates.of(MEAN, "balanced_accuracy", "auc"),
        }

    def by_class(self) -> dict[str, dict[str, Any]]:
        truth, probabilities, patients = self._arrays()
        result = {}
        for index, name in enumerate(self.classes):
            own = truth == index
            counts = np.bincount(probabilities[own].argmax(axis=1), minlength=len(self.classes))
            recall = float(counts[index] / own.sum()) if own.any() else None
            interval = None if recall is None else metrics.wilson(recall, len(set(patients[own])))
            result[name] = {
                "images": int(own.sum()),
                "recall": recall,
                "recall_interval": list(interval) if interval else None,
                **self._estimates.of(index, "auc"),
                "predicted_as": dict(zip(self.classes, counts.tolist(), strict=True)),
            }
        return result
