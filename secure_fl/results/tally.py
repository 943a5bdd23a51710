"""A site's share of each of the results' sums. This is the job's side, and it adds no noise."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fl.config.results import scope_of
from secure_fl.config.scope import LONGEST_VALUE, Measure
from secure_fl.config.study import StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.results import names, sums
from secure_fl.results.sums import BANDS, UNIT, Order
from secure_fl.results.withholding import rank_of

NOISED_EDGES = (0.0, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 1.0)
"""Under DP the AUC has only these bands, so they are narrow where probabilities gather."""

Whole = NDArray[np.int64]

_FINEST_LOGIT, _LARGEST_LOGIT = 0.1, 40.0


@dataclass(frozen=True, repr=False)
class Patient:
    values: tuple[str, ...]
    """For each column of `results.subgroups`. Empty where the patient has none."""
    classes: tuple[int, ...] = ()
    """In classification, those of the patient's images."""
    scores: Mapping[Measure, tuple[float, float]] = field(default_factory=dict)
    """Each is a score and what it is out of: 1 for Dice, and the images for accuracy."""
    predictions: Mapping[int, Sequence[tuple[bool, float]]] = field(default_factory=dict)
    """For a class: whether each image has it, and the model's probability that it does."""


@dataclass(frozen=True, repr=False)
class Patients:
    test: Sequence[Patient]
    others: Sequence[Patient] = ()
    """Those who trained or validated the model. Under DP they must be left out."""
    validated: int = 0
    """How many patients are behind `curves`."""
    curves: Sequence[tuple[float, float]] = ()
    """The validation score and loss of every round."""
    at_fault: bool = False
    """Whether the site has signed `labels_disagree` in the run that is reported on."""


def tally(config: StudyConfig, order: Order, site: Patients) -> dict[str, Whole]:
    everyone = [*site.test, *site.others]
    match order.stage:
        case "digits":
            return {"counts": _digits(order, everyone)}
        case "letters":
            return {"letters": _letters(order, everyone)}
        case "sketch":
            return {"sketch": _sketch(order, site.test)}
        case "counts":
            return _counts(config, _Cells(config, order), site)
        case "vetoes":
            return {"no": _vetoes(order, _pairs(_Cells(config, order), site))}
        case "scores":
            return _scores(config, order, site)
        case "noised":
            return _bounded(config, _Cells(config, order), site.test)


class _Cells:
    """Finds the cells that a patient is in."""

    def __init__(self, config: StudyConfig, order: Order) -> None:
        self.columns = sums.columns_of(scope_of(config), order.values)
        self.size = 1 + sum(map(len, self.columns))
        self._classes = config.task == "classification"
        self._known = [{fold_id(v): n for n, v in enumerate(own)} for own in order.values]

    def of(self, patient: Patient) -> list[int]:
        """All but those of the classes."""
        own = zip(self.columns[self._classes :], self._known, patient.values, strict=True)
        return [0, *(column[known.get(fold_id(value), -1)] for column, known, value in own)]

    def shares(self, patient: Patient) -> Iterator[tuple[list[int], int]]:
        """A patient whose images have several classes is divided among them."""
        cells, count = self.of(patient), len(patient.classes)
        if not (self._classes and count):
            yield cells, UNIT
        for number, index in enumerate(patient.classes if self._classes else ()):
            yield [*cells, self.columns[0][index]], (UNIT + number) // count


def _spellings(patients: Sequence[Patient], column: int) -> Counter[str]:
    values = Counter(patient.values[column] for patient in patients)
    return Counter({v: n for v, n in values.items() if 0 < len(fold_id(v)) <= LONGEST_VALUE})


def _digits(order: Order, patients: Sequence[Patient]) -> Whole:
    rows = []
    for column, starts in enumerate(order.values):
        counts: Counter[str] = Counter()
        for value, count in _spellings(patients, column).items() if starts else ():
            counts[names.hash_of(value)[: len(starts[0])]] += count
        rows += [(counts[start], counts[start] > 0) for start in starts]
    return _whole(rows)


def _letters(order: Order, patients: Sequence[Patient]) -> Whole:
    rows = np.zeros((sum(map(len, order.values)) + 1, 2 * LONGEST_VALUE + 1), np.int64)
    unfilled = iter(rows)
    for column, hashes in enumerate(order.values):
        usual_last = reversed(_spellings(patients, column).most_common())
        usual = {names.hash_of(value): value for value, _ in usual_last}
        for each, row in zip(hashes, unfilled, strict=False):
            if value := usual.get(each):
                folded = fold_id(value)
                capitals = list(map(str.isupper, value)) if len(value) == len(folded) else []
                row[: 1 + len(folded)] = 1, *map(ord, folded)
                row[1 + LONGEST_VALUE :][: len(capitals)] = capitals
    return rows.ravel()


def _sketch(order: Order, patients: Sequence[Patient]) -> Whole:
    """Each patient's marks have a length of at most `UNIT`."""
    sketch = np.zeros(names.SKETCH, np.int64)
    columns = [column for column, unlisted in enumerate(order.values) if unlisted]
    for values, count in Counter(patient.values for patient in patients).items():
        texts = {c: values[c].encode(errors="replace") for c in columns}
        texts = {c: text for c, text in texts.items() if 0 < len(text) <= LONGEST_VALUE}
        ends = {names.slot_of(c, text + bytes([names.END])) for c, text in texts.items()}
        starts = {names.slot_of(c, t[: n + 1]) for c, t in texts.items() for n in range(len(t))}
        sketch[list(ends)] += count * names.end_weight(len(columns))
        sketch[list(starts - ends)] += count * int(UNIT / math.sqrt(2 * len(starts) or 1))
    return sketch


def _pairs(cells: _Cells, site: Patients) -> Whole:
    pairs = np.zeros((2, cells.size, cells.size), np.int64)
    for table, patients in zip(pairs, (site.test, site.others), strict=True):
        for own, share in (each for patient in patients for each in cells.shares(patient)):
            table[np.ix_(own, own)] += share
    return pairs


def _vetoes(order: Order, pairs: Whole) -> Whole:
    """The cells that would let some combination of the shown ones cover this site's patients alone.

    Such a combination is zero at all the other sites, so their counts have a lower rank.
    """
    vetoes = np.zeros(pairs.shape[:2], np.int64)
    for no, own, (cells, counts) in zip(vetoes, pairs, order.shown, strict=True):
        pooled, kept = np.array(counts, np.float64), [0]
        for place in range(1, len(cells)):
            more = [*kept, place]
            if rank_of(pooled - own[np.ix_(cells, cells)], more) < rank_of(pooled, more):
                no[cells[place]] = 1
            else:
                kept = more
    return vetoes.ravel()


def _counts(config: StudyConfig, cells: _Cells, site: Patients) -> dict[str, Whole]:
    pairs = _pairs(cells, site)
    counts = [sum(each in p.scores for p in site.test) for each in scope_of(config).measures]
    return {
        "pairs": pairs.ravel(),
        "sites": _whole(pairs[:, 0] > 0),
        "measured": _whole([(count, count > 0) for count in (*counts, site.validated)]),
        "at_fault": _whole([site.at_fault]),
    }


def _scores(config: StudyConfig, order: Order, site: Patients) -> dict[str, Whole]:
    cells, measures = _Cells(config, order), scope_of(config).measures
    totals = np.zeros((cells.size, len(measures), 6))
    for patient in site.test:
        k, m = np.array([patient.scores.get(each, (0, 0)) for each in measures]).T
        totals[cells.of(patient)] += np.stack([m > 0, m, k, m * m, k * m, k * k], axis=1)
    curves = np.zeros(1 + 2 * config.rounds * order.curves)
    if order.curves and site.validated:
        curves = site.validated * np.append(1, site.curves)
    return {
        "scores": _in_two_parts([totals[cell, measure] for cell, measure in order.scores]),
        "histograms": _whole([_histograms(config, site.test, c) for c in order.classes]),
        "bands": _whole([_bands(site.test, index) for index in order.classes]),
        "curves": _in_two_parts(curves),
    }


def _images(patients: Sequence[Patient], index: int) -> NDArray[np.float64]:
    """Three rows: whether each image has the class, its probability, and its patient's weight."""
    own = (patient.predictions.get(index, ()) for patient in patients)
    rows = [(*image, UNIT / len(images)) for images in own for image in images]
    return np.array(rows, np.float64).reshape(-1, 3).T


def _histograms(config: StudyConfig, patients: Sequence[Patient], index: int) -> Whole:
    """The bins are narrow among the logits near 0, and reach those of a very confident model."""
    (truth, chance, _), bins = _images(patients, index), sums.bins_of(scope_of(config))
    with np.errstate(divide="ignore"):
        logits = (np.log(chance) - np.log1p(-chance)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    places = np.arcsinh(logits / _FINEST_LOGIT) / np.arcsinh(_LARGEST_LOGIT / _FINEST_LOGIT)
    found = np.minimum((places + 1) / 2 * bins, bins - 1).astype(np.int64)
    return _whole([np.bincount(found[truth == side], minlength=bins) for side in (1, 0)])


def _bands(patients: Sequence[Patient], index: int) -> Whole:
    truth, chance, weight = _images(patients, index)
    band = np.minimum(chance * BANDS, BANDS - 1).astype(np.int64)
    weights, images, present, predicted = (
        np.bincount(band, each, BANDS) for each in (weight, None, truth, chance * UNIT)
    )
    return _whole(np.stack([weights, images > 0, images, present, predicted], axis=1).round())


def _bounded(config: StudyConfig, cells: _Cells, patients: Sequence[Patient]) -> dict[str, Whole]:
    """Under DP each patient counts once, however many images they have."""
    outputs = config.outputs
    table, shared = np.zeros((cells.size, 2), np.int64), np.zeros(2, np.int64)
    classes = np.zeros((len(outputs), 2, 1 if outputs.per_pixel else BANDS), np.int64)
    for patient in patients:
        for own, share in cells.shares(patient):
            table[own] += _counted(patient.scores.get(("score", None)), share)
        shared += _counted(patient.scores.get(("global", None)))
        for index in outputs.annotated(None):
            if outputs.per_pixel:
                classes[index, :, 0] += _counted(patient.scores.get(("dice", index)))
            for truth, chance in (images := patient.predictions.get(index, ())):
                band = np.searchsorted(NOISED_EDGES[1:-1], chance)
                classes[index, int(not truth), band] += UNIT // len(images)
    vectors = {"score": table[0], **({"global": shared} if config.global_model else {})}
    vectors |= {f"column {n}": table[own[:-1]] for n, own in enumerate(cells.columns) if own[1:]}
    vectors["classes"] = np.pad(classes[list(outputs.annotated(None))].ravel(), (0, sums.EMPTY))
    return {name: vector.ravel() for name, vector in vectors.items()}


def _counted(score: tuple[float, float] | None, weight: int = UNIT) -> tuple[int, int]:
    """A count, and a score from -1 to 1, which is twice as far from noise as one from 0 to 1."""
    if score is None:
        return 0, 0
    return weight, int(weight * min(max(2 * score[0] / score[1] - 1, -1), 1))


def _whole(values: ArrayLike) -> Whole:
    return np.array(values, np.int64).ravel()


def _in_two_parts(values: ArrayLike) -> Whole:
    whole, fraction = np.divmod(np.array(values, np.float64).ravel(), 1)
    return _whole([whole, np.rint(fraction * sums.FRACTION)])
