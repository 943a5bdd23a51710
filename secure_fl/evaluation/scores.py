"""What evaluation found, and the file `evaluation.json`. Only `summary()` is free of names."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from secure_fl.evaluation import metrics
from secure_fl.evaluation.metrics import Floats
from secure_fl.files.versions import Format

FILE_NAME = "evaluation.json"
FORMAT = Format()

Outcome = Literal["found", "missed", "false_alarm", "both_empty"]
OUTCOMES: tuple[Outcome, ...] = ("found", "missed", "false_alarm", "both_empty")


def _estimate(
    name: str, statistic: Callable[[Floats], Floats], patients: NDArray[np.intp]
) -> dict[str, Any]:
    value = float(statistic(np.ones((1, len(patients))))[0])
    interval = metrics.bootstrap(statistic, patients)
    return {
        name: value if math.isfinite(value) else None,
        f"{name}_interval": list(interval) if interval else None,
    }


def _mean(name: str, values: Floats) -> dict[str, Any]:
    return _estimate(name, partial(metrics.weighted_mean, values), np.arange(len(values)))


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

    def _table(self, name: str) -> Floats:
        return np.array([getattr(patient, name) for patient in self.patients], dtype=np.float64)

    @property
    def score(self) -> float:
        return float(self._table("dice").mean())

    def summary(self) -> dict[str, Any]:
        dice = self._table("dice")
        return {
            **_mean("dice", dice.mean(axis=1)),
            "dice_by_class": dict(zip(self.classes[1:], dice.mean(axis=0).tolist(), strict=True)),
            **_mean("hd95", self._table("hd95").mean(axis=1)),
            "hd95_unit": self.hd95_unit,
        }

    def by_class(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                **_mean("dice", self._table("dice")[:, index]),
                **_mean("hd95", self._table("hd95")[:, index]),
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

    def _arrays(self) -> tuple[NDArray[np.intp], Floats, NDArray[np.intp]]:
        """True classes, probabilities and patient numbers."""
        return (
            np.array([image.label for image in self.images]),
            np.array([image.probabilities for image in self.images]),
            np.unique([image.patient for image in self.images], return_inverse=True)[1],
        )

    @property
    def score(self) -> float:
        truth, probabilities, _ = self._arrays()
        return float((probabilities.argmax(axis=1) == truth).mean())

    def summary(self) -> dict[str, Any]:
        truth, probabilities, patients = self._arrays()
        balanced = partial(metrics.balanced_accuracy, truth, probabilities)
        return {
            "accuracy": self.score,
            "accuracy_interval": list(metrics.wilson(self.score, int(patients.max()) + 1)),
            **_estimate("balanced_accuracy", balanced, patients),
            **_estimate("auc", partial(metrics.auc, truth, probabilities), patients),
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
                **_estimate(
                    "auc", partial(metrics.class_auc, truth, probabilities, index), patients
                ),
                "predicted_as": dict(zip(self.classes, counts.tolist(), strict=True)),
            }
        return result
