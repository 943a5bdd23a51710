"""The extra metrics that `training.metrics` names, computed over a split's patients.

Ignored pixels are background on both sides, and images with an unknown finding are left out. A
metric that fails gets null, with the reason in evaluation.json.
"""

import math
from collections import Counter
from typing import Any

import monai
import numpy as np
import torch
from torch import Tensor

from secure_fl.data.samples import IGNORED
from secure_fl.errors import ConfigError
from secure_fl.liveness import note_progress
from secure_fl.models.factory import FactoryKind, build
from secure_fl.tasks.base import Floats, Label, Task
from secure_fl.tasks.segmentation import MaskTask

_KIND = FactoryKind("training.metrics", "a metric", monai.metrics.Metric, "monai.metrics.Metric")
MOST_VALUES = 2**28
"""Past this many pixels times structures, a metric is given one structure at a time."""


class OwnMetrics:
    """Give it every image with `add_mask` or `add_image`, then read `results` once.

    A metric that raises is left out and noted in `failures`, so that it costs no trained model.
    """

    def __init__(self, task: Task, pixels: int = 0) -> None:
        """`pixels` is the size of the largest mask to come."""
        self._task = task
        self._one_by_one = pixels * len(task.outputs) > MOST_VALUES
        background = task.outputs.has_background
        offered: dict[str, object] = {"include_background": not background}
        if task.outputs.per_pixel:
            channels = background + (1 if self._one_by_one else len(task.annotated))
            offered |= dict.fromkeys(("num_classes", "out_channels"), channels)
        self._metrics: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for setting in task.config.training.metrics:
            name = setting.factory.partition(":")[2]
            seen[name] += 1
            name += f"_{seen[name]}" * (seen[name] > 1)
            self._metrics[name] = build(_KIND, setting, task.config, offered)
        self._values: dict[str, list[float]] = {name: [] for name in self._metrics}
        self._rows: list[tuple[Floats, Label]] = []
        self.failures: dict[str, str] = {}

    def add_mask(self, predicted: Label, truth: Label) -> None:
        """A metric sees one channel for each structure, after one for the rest if there is one."""
        task = self._task
        if not isinstance(task, MaskTask):
            raise TypeError("this task has no masks")
        every = np.stack(list(task.structures.values()))
        pair = [np.where(truth == IGNORED, 0, mask) for mask in (predicted, truth)]
        for rows in every[:, None] if self._one_by_one else [every]:
            rest = [~rows.any(axis=0)] * task.outputs.has_background
            channels = np.stack([*rest, *rows])
            self._feed(*(torch.from_numpy(channels[:, mask][None]).float() for mask in pair))
            note_progress()

    def add_image(self, probabilities: Floats, label: Label) -> None:
        """An image with an unknown finding is left out, since a metric could not be told of it."""
        own = list(self._task.annotated)
        truth = label[own] if label.ndim else (np.array(own) == label).astype(np.uint8)
        if IGNORED not in truth:
            self._rows.append((probabilities[own], truth))

    def results(self) -> dict[str, float | None]:
        if self._rows:
            columns = zip(*self._rows, strict=True)
            self._feed(*(torch.from_numpy(np.stack(column)).float() for column in columns))
        return {name: self._result(name) for name in self._metrics}

    def _feed(self, predicted: Tensor, truth: Tensor) -> None:
        for name, metric in self._metrics.items():
            try:
                value = metric(predicted.clone(), truth.clone())
                if not hasattr(metric, "aggregate"):
                    self._values[name].append(_number(value))
            except Exception as error:
                self.failures.setdefault(name, f"{type(error).__name__}: {error}")

    def _result(self, name: str) -> float | None:
        metric = self._metrics[name]
        if name in self.failures:
            return None
        try:
            value = _number(
                metric.aggregate() if hasattr(metric, "aggregate") else self._values[name]
            )
        except Exception as error:
            self.failures[name] = f"{type(error).__name__}: {error}"
            return None
        return value if math.isfinite(value) else None


def _number(value: Any) -> float:
    """The mean of what is not NaN in a number, a tensor or a list of either."""
    parts = value if isinstance(value, list) else [value]
    numbers = [torch.as_tensor(part).double().flatten() for part in parts]
    return float(torch.cat(numbers).nanmean()) if numbers else math.nan


def vet_metrics(task: Task) -> None:
    """Raise `ConfigError` unless every metric works on made-up predictions."""
    metrics, generator = OwnMetrics(task), torch.Generator().manual_seed(0)
    labels = task.random_labels(generator).to(torch.uint8).numpy()
    logits = torch.randn(len(labels), *task.outputs.shape(task.image_size), generator=generator)
    for probabilities, label in zip(task.activate(logits).numpy(), labels, strict=True):
        if task.outputs.per_pixel:
            metrics.add_mask(task.decide(probabilities), label)
        else:
            metrics.add_image(probabilities, np.asarray(label))
    metrics.results()
    for name, failure in metrics.failures.items():
        raise ConfigError(
            f"{_KIND.key}: {name} fails on made-up predictions ({failure}). It must take "
            "predictions and one-hot labels, as MONAI's metrics do, and give a number"
        )
