"""Estimates from totals that carry DP noise. Their intervals allow for that noise."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from secure_fl.config.results import scope_of
from secure_fl.config.study import StudyConfig
from secure_fl.results import sums
from secure_fl.results.intervals import Z, within
from secure_fl.results.release import noised_stage
from secure_fl.results.report import Group
from secure_fl.results.sums import BANDS, UNIT, Figures
from secure_fl.results.tally import NOISED_EDGES
from secure_fl.results.withholding import FEWEST_PATIENTS, Counts

Drafts = dict[tuple[int, int | None], dict[str, Any]]
"""The fields of a `Cell`, by the cell's number and the class."""


def noised_cells(config: StudyConfig, figures: Figures) -> tuple[Drafts, list[dict[int, int]]]:
    """A subgroup or class whose noised count is under ten is left out, since it would be noise."""
    outputs, sensitivities = (
        config.outputs,
        noised_stage(scope_of(config), figures.values).sensitivities,
    )
    totals = {name: np.array(each) / UNIT for name, each in figures.noised.items()}
    totals["classes"], empty = np.split(totals["classes"], [-sums.EMPTY])
    scale = float(np.sqrt(np.mean(empty**2))) / sensitivities["classes"]
    noise = {name: scale * each for name, each in sensitivities.items()}
    score, columns = (
        "dice" if outputs.per_pixel else "accuracy",
        sums.columns_of(scope_of(config), figures.values),
    )
    drafts: Drafts = {(0, None): _scored(score, totals["score"], noise["score"], fewest=1)}
    if not drafts[0, None]:
        return {}, [{}]
    if config.global_model:
        drafts[0, None] = (
            _scored("global_model", totals["global"], noise["global"]) | drafts[0, None]
        )
    for number, column in enumerate(columns):
        name = f"column {number}"
        for cell, row in zip(column, totals.get(name, np.zeros(0)).reshape(-1, 2), strict=False):
            drafts[cell, None] = _scored(score, row, noise[name])
    counts = {cell: each["patients"] for (cell, _), each in drafts.items() if each}
    rows = totals["classes"].reshape(len(outputs.annotated(None)), 2, -1)
    for index, row in zip(outputs.annotated(None), rows, strict=True):
        if outputs.per_pixel:
            drafts[0, index] = _scored("dice", row[:, 0], noise["classes"])
        elif each := _ranked(row[0], row[1], noise["classes"]):
            if config.task == "classification":
                each["patients"] = counts.get(columns[0][index], each["patients"])
            drafts[0, index] = each
    return {key: each for key, each in drafts.items() if each}, [counts]


def _scored(
    name: str, total: Counts, noise: float, fewest: int = FEWEST_PATIENTS
) -> dict[str, Any]:
    """`total` holds a count, and a sum of scores from -1 to 1."""
    count, centred = total.tolist()
    if round(count) < fewest:
        return {}
    mean = (centred / count + 1) / 2
    added = noise**2 * (1 + (2 * within(mean) - 1) ** 2) / (2 * count) ** 2
    return {"patients": round(count), **_estimate(name, mean, count, added)}


def _estimate(name: str, mean: float, count: float, added: float) -> dict[str, Any]:
    """No score from 0 to 1 varies more than one that is always 0 or 1, so that is assumed."""
    share = (within(mean) * count + 2) / (count + 4)
    half = Z * (share * (1 - share) / count + added) ** 0.5
    ends = within(within(mean) - half), within(within(mean) + half)
    return {name: within(mean), f"{name}_interval": ends}


def _ranked(yes: Counts, no: Counts, noise: float) -> dict[str, Any]:
    with_it, without = float(yes.sum()), float(no.sum())
    if round(min(with_it, without)) < FEWEST_PATIENTS:
        return {}
    beaten, beating = (no.cumsum() - no / 2) / without, 1 - (yes.cumsum() - yes / 2) / with_it
    auc = float(yes @ beaten / with_it)
    slopes = np.append((beaten - auc) / with_it, (beating - auc) / without)
    fields = _estimate("auc", auc, min(with_it, without), noise**2 * float(slopes @ slopes))
    sides = {
        "sensitivity": (yes[BANDS // 2 :], with_it),
        "specificity": (no[: BANDS // 2], without),
    }
    for name, (right, count) in sides.items():
        share = float(right.sum()) / count
        added = BANDS / 2 * noise**2 * (share**2 + (1 - share) ** 2) / count**2
        fields |= _estimate(name, share, count, added)
    return {"patients": round(with_it), **fields, "calibration": list(_groups(yes, no, noise))}


def _groups(yes: Counts, no: Counts, noise: float) -> Iterator[Group]:
    """Join bands until their count stands well clear of its noise."""
    centres = np.array([(low + high) / 2 for low, high in pairwise(NOISED_EDGES)])
    start, both = 0, yes + no
    for end in range(1, BANDS + 1):
        own = slice(start, end)
        if (count := both[own].sum()) >= max(
            FEWEST_PATIENTS, 4 * noise * (2 * (end - start)) ** 0.5
        ):
            predicted = np.average(centres[own], weights=both[own].clip(0))
            observed = within(yes[own].sum() / count)
            yield Group(
                images=round(count), predicted=round(predicted, 2), observed=round(observed, 2)
            )
            start = end
