"""From a network's outputs to a `Reading`, which is the same for every task."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor

from secure_fl.data.samples import IGNORED
from secure_fl.models.devices import send
from secure_fl.screening.reading import Maps, Reading
from secure_fl.tasks.base import Task
from secure_fl.tasks.segmentation import MaskTask

MOST_MASKS = 32
_CELLS = {2: 2**12, 3: 2**14}
_VALUES_AN_IMAGE = 2**16
_SHARPNESS = 8.0
"""Turns the scores that regions give to classes, which differ by about 1, into probabilities."""


def glimpse(task: Task, logits: Tensor, labels: Tensor) -> Tensor:
    """A batch's probabilities, and its labels as one more channel. Masks are thinned out."""
    if not task.outputs.per_pixel:
        columns = labels.reshape(len(labels), -1)
        return torch.cat([task.activate(logits), columns.float()], 1)
    for axis, size in enumerate(_thinned(tuple(labels.shape[1:]), len(task.classes))):
        if size < (whole := labels.shape[1 + axis]):
            kept = send(_evenly(whole, size), labels.device)
            logits, labels = (
                logits.index_select(2 + axis, kept),
                labels.index_select(1 + axis, kept),
            )
    return torch.cat([task.activate(logits), labels.unsqueeze(1).float()], 1)


def reading_of(task: Task, glimpses: Maps, patients: Sequence[int]) -> Reading:
    outputs, who = len(task.outputs), np.array(patients[: len(glimpses)], np.int64)
    predicted, labels = glimpses[:, :outputs], glimpses[:, outputs:].astype(np.uint8)
    if isinstance(task, MaskTask):
        return _of_masks(task, predicted, labels, who)
    if task.outputs.exclusive:
        return Reading(predicted, _one_hot(labels, outputs), who, task.classes)
    known = (labels != IGNORED) & np.isin(np.arange(outputs), task.annotated)
    labelled = np.where(known, labels, np.float32("nan"))
    return Reading(predicted, labelled, who, task.classes, exclusive=False)


def _of_masks(
    task: MaskTask, predicted: Maps, labels: NDArray[np.uint8], patients: NDArray[np.int64]
) -> Reading:
    if not task.outputs.exclusive:
        scores = np.stack([task.class_scores(each) for each in predicted])
        predicted = softmax(_SHARPNESS * scores, axis=1)
    maps = predicted, _one_hot(labels, len(task.classes))
    if not task.partial:
        return Reading(*maps, patients, task.classes)
    # A site's background may hide what it does not outline, and its regions' classes are its own.
    outlined = {name: row[: len(task.classes)] for name, row in task.structures.items()}
    anything = np.any(list(outlined.values()), axis=0)
    outlined = outlined if task.outputs.exclusive else {" or ".join(outlined): anything}
    groups = np.array([~anything, *outlined.values()], np.float32)
    predicted, labelled = (np.einsum("gc,nc...->ng...", groups, each) for each in maps)
    return Reading(predicted, labelled, patients, (task.classes[0], *outlined))


def _one_hot(labels: NDArray[np.uint8], classes: int) -> Maps:
    """`labels` has one channel."""
    found = labels == np.arange(classes, dtype=np.uint8).reshape(-1, *[1] * (labels.ndim - 2))
    return np.where(labels == IGNORED, np.float32("nan"), found.astype(np.float32))


@cache
def _thinned(shape: tuple[int, ...], classes: int) -> tuple[int, ...]:
    """Axes of one length keep one length, so that a transposition can be found."""
    most, side = min(_CELLS[len(shape)], _VALUES_AN_IMAGE // classes), max(shape)
    while math.prod(min(size, side) for size in shape) > most:
        side -= 1
    return tuple(min(size, side) for size in shape)


@cache
def _evenly(whole: int, size: int) -> Tensor:
    """The same from either end, so that a flip can be found."""
    return torch.tensor(np.rint(np.linspace(0, whole - 1, size)).astype(np.int64))
