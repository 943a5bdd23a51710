"""Scoring a network on a site's own patients, on the grid of their original files."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import nn

from secure_fl.data.samples import Grid, Origin, SiteData, Split
from secure_fl.evaluation.metrics import dice_of, hd95, overlaps
from secure_fl.evaluation.scores import (
    ClassificationEvaluation,
    Evaluation,
    ImageScore,
    Outcome,
    PatientScore,
    SegmentationEvaluation,
)
from secure_fl.tasks.base import Floats, Task
from secure_fl.tasks.classification import Classification
from secure_fl.tasks.segmentation import Segmentation

__all__ = ["Evaluation", "evaluate", "score_predictions"]

Labels = NDArray[np.uint8]


def _origins(split: Split) -> Sequence[Origin]:
    """Each sample's origin. One that came from no file is scored on its own grid."""
    if split.origins:
        return split.origins
    patient = {i: number for number, own in enumerate(split.patients) for i in own}
    return [
        Origin(str(i), str(patient[i]), Grid(s.label.shape, s.label.shape, None), s.label.copy)
        for i, s in enumerate(split.samples)
    ]


def _outcome(predicted: int, true: int) -> Outcome:
    if true:
        return "found" if predicted else "missed"
    return "false_alarm" if predicted else "both_empty"


def score_patient(
    images: Sequence[Origin], predictions: Iterator[Labels], classes: int, in_mm: bool
) -> PatientScore:
    """Dice over all of a patient's pixels; HD95 as the mean over the images that show anything."""
    counts, distances = [], []
    for origin, predicted in zip(images, predictions, strict=True):
        if origin.mask is None:
            raise ValueError("segmentation is scored against masks")
        truth = origin.mask()
        spacing = (origin.grid.spacing if in_mm else None) or (1.0,) * truth.ndim
        counts.append(overlaps(predicted, truth, classes))
        distances.append([hd95(predicted == c, truth == c, spacing) for c in range(1, classes)])
    total, showing = np.sum(counts, axis=0), np.any(counts, axis=2).sum(axis=0)
    return PatientScore(
        images[0].patient,
        [origin.name for origin in images],
        dice_of(total).tolist(),
        (np.sum(distances, axis=0) / np.maximum(showing, 1)).tolist(),
        [_outcome(predicted, true) for _, predicted, true in total],
    )


@singledispatch
def score_predictions(task: Task, split: Split, outputs: Iterator[Floats]) -> Evaluation:
    """`outputs` holds each sample's probabilities, in the order of `split.patients`."""
    raise NotImplementedError(type(task).__name__)


@score_predictions.register
def _classes(task: Classification, split: Split, outputs: Iterator[Floats]) -> Evaluation:
    origins, order = _origins(split), [i for own in split.patients for i in own]
    images = (
        ImageScore(origins[i].patient, origins[i].name, int(split.samples[i].label), p.tolist())
        for i, p in zip(order, outputs, strict=True)
    )
    return ClassificationEvaluation(task.classes, tuple(images))


@score_predictions.register
def _masks(task: Segmentation, split: Split, outputs: Iterator[Floats]) -> Evaluation:
    origins = _origins(split)
    in_mm = all(origin.grid.spacing for origin in origins)
    scores = []
    for own in split.patients:
        labels = (task.decide(next(outputs), origins[i].grid) for i in own)
        scores.append(score_patient([origins[i] for i in own], labels, len(task.classes), in_mm))
    return SegmentationEvaluation(task.classes, "mm" if in_mm else "pixels", tuple(scores))


def evaluate(
    network: nn.Module, task: Task, data: SiteData, split: Literal["val", "test"]
) -> Evaluation:
    """Score the network on one split. Writes nothing, and leaves the network as it was."""
    chosen = data.val if split == "val" else data.test
    images = (chosen.samples[i].image for own in chosen.patients for i in own)
    return score_predictions(task, chosen, task.probabilities(network, images))
