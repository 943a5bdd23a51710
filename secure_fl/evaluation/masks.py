"""Scoring predicted masks: overlap, surface distance and lesions, patient by patient."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import numpy as np

from secure_fl.config.evaluation import EvaluationConfig
from secure_fl.data.prepare.resample import boxes_of
from secure_fl.data.samples import IGNORED, Origin
from secure_fl.evaluation import metrics
from secure_fl.evaluation.metrics import Rows
from secure_fl.evaluation.scores import MEAN, Estimates, Evaluation, with_mean
from secure_fl.liveness import note_progress
from secure_fl.tasks.base import Label
from secure_fl.tasks.measures import Figures, Flags, mean_of_defined, ratio

Detection = Literal["found", "missed", "false_alarm", "both_empty"]
DETECTIONS: tuple[Detection, ...] = ("found", "missed", "false_alarm", "both_empty")

_OF_PATIENTS = ("dice", "hd95", "sensitivity", "precision")
_OF_LESIONS = ("lesion_sensitivity", "lesion_precision")
_LESION_COUNTS = ("lesions", "lesions_found", "predicted_lesions", "false_lesions")


@dataclass(frozen=True, eq=False, repr=False)
class MaskPair:
    """The two masks of one image or volume."""

    predicted: Label
    truth: Label
    spacing: tuple[float, ...]


@dataclass(frozen=True, repr=False)
class PatientScore:
    """One value for each structure. None where there was nothing to find, or nothing predicted."""

    patient: str
    images: Sequence[str]
    dice: Sequence[float]
    hd95: Sequence[float]
    outcome: Sequence[Detection]
    sensitivity: Sequence[float | None]
    precision: Sequence[float | None]
    lesions: Sequence[int]
    lesions_found: Sequence[int]
    predicted_lesions: Sequence[int]
    false_lesions: Sequence[int]


@dataclass(frozen=True, eq=False, repr=False)
class _Slice:
    volume: str
    position: Sequence[int | str]
    gap: float | None
    pair: MaskPair


def in_volumes(
    images: Iterable[tuple[Origin, MaskPair]], settings: EvaluationConfig
) -> Iterator[MaskPair]:
    """Stack those of a patient's images that are slices of one volume. The others pass as is."""
    slices = []
    for origin, pair in images:
        if origin.slice_of:
            volume, index, gap = origin.slice_of
            slices.append(_Slice(volume, [index], gap or settings.slice_spacing, pair))
        elif settings.slices_as_volume:
            slices.append(_Slice("", _natural(origin.name), settings.slice_spacing, pair))
        else:
            yield pair
    slices.sort(key=lambda each: (each.volume, each.position))
    for _, group in groupby(slices, key=lambda each: (each.volume, each.pair.truth.shape)):
        first, *rest = group
        pairs = [each.pair for each in (first, *rest)]
        yield MaskPair(
            np.stack([pair.predicted for pair in pairs], -1),
            np.stack([pair.truth for pair in pairs], -1),
            (*first.pair.spacing, first.gap or min(first.pair.spacing)),
        )


def _natural(name: str) -> list[int | str]:
    """A key by which `slice2` comes before `slice10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def score_patient(
    images: Sequence[Origin], pairs: Iterable[MaskPair], structures: Mapping[str, Flags]
) -> PatientScore:
    """Overlap is over all of the patient's pixels. HD95 is a mean over images or volumes."""
    counts, distances = [], []
    for pair in pairs:
        found = list(_measure(pair, structures.values()))
        counts.append([own for own, _ in found])
        distances.append([distance for _, distance in found])
    both, predicted_pixels, true_pixels, *lesions = np.sum(counts, axis=0).T
    # A false alarm has no distance. It counts as the diagonal only if the patient has nothing
    # else to measure; otherwise a speck in each empty slice would drown the real distances.
    shown = np.where(true_pixels > 0, np.array(counts)[..., 2], np.array(counts)[..., 1]) > 0
    return PatientScore(
        images[0].patient,
        [origin.name for origin in images],
        np.nan_to_num(ratio(2 * both, predicted_pixels + true_pixels), nan=1).tolist(),
        np.nan_to_num(mean_of_defined(np.where(shown, distances, np.nan), axis=0)).tolist(),
        list(map(_detection, predicted_pixels, true_pixels)),
        _or_none(ratio(both, true_pixels)),
        _or_none(ratio(both, predicted_pixels)),
        *(own.tolist() for own in lesions),
    )


def _measure(
    pair: MaskPair, structures: Iterable[Flags]
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield each structure's counts and HD95, looking only at the box that holds it."""
    masks = np.where(pair.truth == IGNORED, pair.truth, pair.predicted), pair.truth
    whole = tuple(slice(0, size) for size in pair.truth.shape)
    boxes = [(0, whole), *boxes_of(masks[0]).items(), *boxes_of(masks[1]).items()]
    for holds in structures:
        spans = zip(*[box for value, box in boxes if holds[value]] or [(slice(0, 0),)], strict=True)
        box = tuple(slice(min(s.start for s in own), max(s.stop for s in own)) for own in spans)
        predicted, truth = (holds[mask[box]] for mask in masks)
        counts = (*metrics.overlap(predicted, truth), *metrics.lesions(predicted, truth))
        yield counts, metrics.hd95(predicted, truth, pair.spacing, pair.truth.shape)
        note_progress()


def _detection(predicted: int, true: int) -> Detection:
    if true:
        return "found" if predicted else "missed"
    return "false_alarm" if predicted else "both_empty"


def _or_none(values: Figures) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in values]


@dataclass(frozen=True, repr=False)
class SegmentationEvaluation(Evaluation):
    structures: tuple[str, ...]
    """The classes or regions that the site outlines, in the order of each patient's values."""
    hd95_unit: Literal["mm", "pixels"]
    patients: tuple[PatientScore, ...]

    def _table(self, names: Sequence[str]) -> Figures:
        """(patients, names, structures)."""
        rows = [[getattr(patient, name) for name in names] for patient in self.patients]
        return np.array(rows, dtype=np.float64)

    @cached_property
    def _estimates(self) -> Estimates:
        shares, counts = self._table(_OF_PATIENTS), self._table(_LESION_COUNTS)

        def figures(rows: Rows) -> Figures:
            true, found, predicted, false = counts[rows].sum(axis=1).swapaxes(0, 1)
            of_lesions = np.stack([ratio(found, true), 1 - ratio(false, predicted)], 1)
            return with_mean(np.concatenate([mean_of_defined(shares[rows], 1), of_lesions], 1))

        return Estimates(_OF_PATIENTS + _OF_LESIONS, figures, np.arange(len(shares)))

    @property
    def score(self) -> float:
        return float(self._table(["dice"]).mean())

    def _summary(self) -> dict[str, Any]:
        return {
            **self._estimates.of(MEAN, "dice"),
            "dice_by_class": {name: own["dice"] for name, own in self.by_class().items()},
            **self._estimates.of(MEAN, "hd95"),
            "hd95_unit": self.hd95_unit,
            **self._estimates.of(MEAN, "sensitivity", "precision", *_OF_LESIONS),
        }

    def by_class(self) -> dict[str, dict[str, Any]]:
        counts = self._table(_LESION_COUNTS).sum(axis=0).astype(int)
        return {
            name: {
                **self._estimates.of(index, *_OF_PATIENTS, *_OF_LESIONS),
                **{o: sum(p.outcome[index] == o for p in self.patients) for o in DETECTIONS},
                **dict(zip(_LESION_COUNTS, counts[:, index].tolist(), strict=True)),
            }
            for index, name in enumerate(self.structures)
        }
