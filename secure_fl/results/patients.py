"""Reading a site's patients for the results, from the files that its own evaluation wrote."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from secure_fl.config.scope import Measure
from secure_fl.config.study import StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.errors import DataError
from secure_fl.results.tally import Patient
from secure_fl.storage.metrics import read_metrics

OWN_SCORES = "evaluation.json"
GLOBAL_SCORES, ALONE_SCORES = "evaluation-global.json", "evaluation-alone.json"

_FARTHEST = 1000.0
"""Caps HD95 in millimetres, and the loss, so that their sums have a range."""


@dataclass(repr=False)
class _Scored:
    scores: dict[Measure, tuple[float, float]] = field(default_factory=dict)
    predictions: dict[int, list[tuple[bool, float]]] = field(default_factory=dict)

    def add(self, measure: Measure, score: float) -> None:
        before, count = self.scores.get(measure, (0.0, 0))
        self.scores[measure] = before + score, count + 1


def common_classes(config: StudyConfig) -> list[int]:
    """The outputs that all testing sites label. A patient's score is over these alone.

    Otherwise the pooled scores of single classes could be subtracted from it, and leave one site's.
    """
    annotated = config.outputs.annotated
    own = [annotated(site.annotates) for site in config.sites if site.tests]
    return [index for index in annotated(None) if all(index in each for each in own)]


def tested(config: StudyConfig, folder: Path, known: Mapping[str, Patient]) -> list[Patient]:
    """Those of the `known` patients, by folded id, whom the evaluation in `folder` has scored."""
    own, shared, alone = (
        scored(config, folder / name) for name in (OWN_SCORES, GLOBAL_SCORES, ALONE_SCORES)
    )
    patients = []
    for key in sorted(own.keys() & known.keys()):
        scores = own[key].scores
        if score := scores.get(("score", None)):
            if key in shared and (other := shared[key].scores.get(("score", None))):
                scores["global", None] = other
            if key in alone and (other := alone[key].scores.get(("score", None))):
                scores["gain", None] = score[0] - other[0], score[1]
        if scores:
            patients.append(replace(known[key], scores=scores, predictions=own[key].predictions))
    return patients


def scored(config: StudyConfig, path: Path) -> dict[str, _Scored]:
    """By folded id. Empty if there is no such file."""
    if not path.exists():
        return {}
    found: dict[str, _Scored] = defaultdict(_Scored)
    try:
        stored = json.loads(path.read_bytes())
        fits = tuple(stored["classes"]) in (config.classes, config.outputs.names)
        if fits:
            (_masks if config.outputs.per_pixel else _images)(config, stored, found)
    except (ValueError, KeyError, TypeError, IndexError):
        fits = False
    if not fits:
        raise DataError(
            f"{path}: does not hold scores for this study's `task` and `classes`. Give the study "
            "those of that run, or restore the file"
        )
    return dict(found)


def _masks(config: StudyConfig, stored: dict[str, Any], found: dict[str, _Scored]) -> None:
    names, common = config.outputs.names, common_classes(config)
    # Release 0.1.0 scored every class, and did not list them.
    indices = [names.index(name) for name in stored.get("structures", names[1:])]
    for row in stored["patients"]:
        scores = found[fold_id(row["patient"])].scores
        for name in ("dice", "hd95") if stored["hd95_unit"] == "mm" else ("dice",):
            values = {i: min(v, _FARTHEST) for i, v in zip(indices, row[name], strict=True)}
            scores |= {(name, index): (value, 1) for index, value in values.items()}
            if common:
                scores[name.replace("dice", "score"), None] = fmean(values[i] for i in common), 1


def _images(config: StudyConfig, stored: dict[str, Any], found: dict[str, _Scored]) -> None:
    common = common_classes(config)
    for row in stored["images"]:
        own, chances = found[fold_id(row["patient"])], row["probabilities"]
        if config.outputs.exclusive:
            chosen = chances.index(max(chances))
            own.add(("score", None), chosen == row["label"])
            judged = [(i, i == row["label"], i == chosen) for i in range(len(chances))]
        else:
            labels = enumerate(row["labels"])
            judged = [
                (i, bool(label), chances[i] > 0.5) for i, label in labels if label is not None
            ]
            if right := [truth == said for index, truth, said in judged if index in common]:
                own.add(("score", None), fmean(right))
        for index, truth, said in judged:
            own.add(("sensitivity" if truth else "specificity", index), truth == said)
            own.predictions.setdefault(index, []).append((truth, chances[index]))


def curves(folder: Path, rounds: int) -> Sequence[tuple[float, float]]:
    """The validation score and loss of each round. Empty unless the site has the first round's.

    Every round must have the same patients, or two rounds would show the share of a site.
    """
    measured = {
        each.round: (each.validation_score, min(max(each.validation_loss, -_FARTHEST), _FARTHEST))
        for each in read_metrics(folder)
        if each.validation_score is not None and each.validation_loss is not None
    }

    def carried_on(last: tuple[float, float]) -> Iterator[tuple[float, float]]:
        for round_ in range(1, rounds + 1):
            yield (last := measured.get(round_, last))

    return list(carried_on(measured[1])) if 1 in measured else []
