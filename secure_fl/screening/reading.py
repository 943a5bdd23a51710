"""A model's predictions beside a site's labels, and measures of how well the two agree."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

Maps = NDArray[np.float32]
"""(cases, classes, *axes). Without masks there are no axes."""

CHANCE = 0.5
_TINY = 1e-12
_EMPTY = 0.5
"""Lets a mask that is rightly empty agree with a prediction that is nearly so."""


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """Some of a site's cases, as one model sees them. It never leaves the site."""

    predicted: Maps
    """Probabilities."""
    labelled: Maps
    """1 or 0, and NaN where the label says nothing."""
    patients: NDArray[np.int64]
    names: tuple[str, ...]
    """Of the classes. For masks the first is the background."""
    exclusive: bool = True
    """False if a case can have any number of the classes."""

    @property
    def has_masks(self) -> bool:
        return self.labelled.ndim > 2

    def then(self, other: Self) -> Self:
        """Both readings as one. They must have no patient in common."""
        later = other.patients + self.patients.max(initial=-1) + 1
        return replace(
            self,
            predicted=np.concatenate([self.predicted, other.predicted]),
            labelled=np.concatenate([self.labelled, other.labelled]),
            patients=np.concatenate([self.patients, later]),
        )

    @cached_property
    def telling(self) -> NDArray[np.bool_]:
        """The cases that can show anything. A mask that is all one class cannot."""
        if not self.has_masks:
            return np.ones(len(self.labelled), np.bool_)
        return np.asarray(_rows(self._labels).any(axis=1))

    @property
    def witnesses(self) -> int:
        """How many patients have such a case."""
        return len(set(self.patients[self.telling].tolist()))

    @cached_property
    def centred(self) -> tuple[Maps, Maps]:
        """The telling cases' predictions and labels, less their means. Unknown labels are 0."""
        return self._less_mean(self.predicted)[self.telling], self._labels[self.telling]

    @cached_property
    def correlations(self) -> NDArray[np.float64]:
        """(labelled class, predicted class). It ignores how confident the model is."""
        both, labels, predictions = self._moments
        return np.asarray(both / np.sqrt(np.outer(labels, predictions) + _TINY))

    @cached_property
    def concordances(self) -> NDArray[np.float64]:
        """The same, but near 0 for a model that has hardly been trained, whose outputs are flat."""
        both, labels, predictions = self._moments
        return np.asarray(2 * both / (np.add.outer(labels, predictions) + _TINY))

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        """The classes that the labels show, and also show the absence of."""
        return self._moments[1] > 0

    @property
    def concordance(self) -> float:
        """How well the model reproduces the labels as they are, from -1 to 1."""
        return float(self.concordances.diagonal()[self.present].mean()) if self.present.any() else 0

    @cached_property
    def matching(self) -> float:
        """How often a prediction fits its own case's label better than another case's.

        Labels that have nothing to do with their images give `CHANCE`, even where all images are
        so alike that any mask fits any image. Without masks this is the mean AUC.
        """
        if self.has_masks:
            return matching(*(each[:, 1:] for each in self.centred))
        columns = zip(self.predicted.T, self.labelled.T, strict=True)
        pairs = (np.subtract.outer(p[y == 1], p[y == 0]) for p, y in columns)
        aucs = [CHANCE * (1 + np.sign(each).mean()) for each in pairs if each.size]
        return float(np.mean(aucs)) if aucs else CHANCE

    @cached_property
    def edge(self) -> float:
        """The share of the masks' outermost pixels that is labelled as a structure."""
        if not (self.has_masks and self.telling.any()):
            return 0.0
        background = self.labelled[self.telling, 0]
        faces = [background.take([0, -1], axis).ravel() for axis in range(1, background.ndim)]
        rim = np.concatenate(faces)
        return float((rim == 0).sum() / max(1, np.isfinite(rim).sum()))

    def overlaps(self) -> NDArray[np.float64]:
        """(cases, 2): a part and its whole, of soft Dice or of the least likely label's chance."""
        known = np.isfinite(self.labelled)
        labels, predicted = np.nan_to_num(self.labelled), self.predicted * known
        if not self.has_masks:
            likelihood = 1 - np.abs(labels - predicted).max(axis=1)
            return np.stack([likelihood, np.ones(len(labels))], 1)
        labels, predicted = _rows(labels[:, 1:]), _rows(predicted[:, 1:])
        both, each = (labels * predicted).sum(1), (labels + predicted**2).sum(1)
        return np.stack([2 * both + _EMPTY, each + _EMPTY], 1, dtype=np.float64)

    @cached_property
    def _labels(self) -> Maps:
        return self._less_mean(self.labelled)

    @cached_property
    def _moments(self) -> tuple[NDArray[np.float64], ...]:
        predicted, labels = (_rows(each.swapaxes(0, 1)) for each in self.centred)
        products = labels @ predicted.T, (labels**2).sum(1), (predicted**2).sum(1)
        return tuple(each.astype(np.float64) for each in products)

    def _less_mean(self, maps: Maps) -> Maps:
        axes = tuple(range(2, maps.ndim)) or (0,)
        known = np.isfinite(maps)
        values = np.where(known, maps, np.float32(0))
        counts = known.sum(axes, np.float32, keepdims=True).clip(min=1)
        return np.asarray((values - values.sum(axes, keepdims=True) / counts) * known)


def unit(maps: Maps) -> Maps:
    """Scale each case to length 1, so that a small structure counts as much as a large one."""
    lengths = np.linalg.norm(_rows(maps), axis=1) + np.float32(_TINY)
    return np.asarray(maps / lengths.reshape(-1, *[1] * (maps.ndim - 1)))


def matching(predicted: Maps, labels: Maps) -> float:
    """`Reading.matching` of centred masks. What all cases have in common is taken out first."""
    if len(labels) < 2:
        return CHANCE
    x, y = (_rows(unit(each - each.mean(axis=0))) for each in map(unit, (predicted, labels)))
    fits = x @ y.T
    ahead = np.sign((fits.diagonal()[:, None] - fits).round(5))
    return float(CHANCE * (1 + ahead.sum() / (len(x) * (len(x) - 1))))


def _rows(maps: Maps) -> Maps:
    return maps.reshape(len(maps), int(np.prod(maps.shape[1:])))
