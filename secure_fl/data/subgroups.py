"""Each patient's value in the columns by which a study divides its results."""

import math
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from secure_fl.config.results import ResultsConfig
from secure_fl.config.scope import LONGEST_VALUE
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold, fold_id
from secure_fl.data.cases import Case, Concerns, some

Subgroups = dict[str, tuple[str, ...]]
"""By a patient's folded id, a value for each column. It is empty where the patient has none."""

_NO_VALUE = {"", "na", "n/a", "nan", "null", "-", "?", "#n/a", "#ref!", "#value!"}


def subgroups_of(
    config: StudyConfig,
    site: SiteConfig,
    headings: Sequence[str],
    cases: Sequence[Case],
    concerns: Concerns,
) -> Subgroups:
    """A column that the site lacks is a problem now, and not only once the study has trained."""
    if not (wanted := config.results):
        return {}
    rows: dict[str, list[Sequence[str]]] = defaultdict(list)
    for case in cases:
        rows[fold_id(case.patient or case.name)].append(case.row)
    columns = []
    for column in wanted.subgroups:
        if site.is_phantom:
            columns.append([_generated(wanted, column, patient) for patient in rows])
        elif (index := column_in(headings, column)) is not None:
            cells = {p: [row[index] for row in own if row[index:]] for p, own in rows.items()}
            columns.append(_values(wanted, column, cells, concerns))
        elif cases:
            has = f"it has {some(headings, 12)}" if headings else "list the images in a manifest"
            concerns.problems.append(
                f"results.subgroups: the data has no column {column!r} ({has}). Add the column, "
                "and leave a cell empty where its value is not known"
            )
    return {patient: tuple(own[n] for own in columns) for n, patient in enumerate(rows)}


def column_in(headings: Sequence[str], name: str) -> int | None:
    wanted, *folded = (fold(each.replace("_", " ")) for each in (name, *headings))
    return folded.index(wanted) if wanted in folded else None


def _generated(wanted: ResultsConfig, column: str, patient: str) -> str:
    values = wanted.listed(column) or ("generated A", "generated B")
    return values[(zlib.crc32(f"{patient} {column}".encode()) >> 8) % len(values)]


def _values(
    wanted: ResultsConfig, column: str, cells: dict[str, list[str]], concerns: Concerns
) -> list[str]:
    values, mixed, unusable = [], [], set[str]()
    for patient, own in cells.items():
        read = {cell: _read(wanted, column, cell) for cell in own if fold(cell) not in _NO_VALUE}
        unusable |= {cell for cell, value in read.items() if not value}
        if len(set(map(fold_id, read.values()))) > 1:
            mixed.append(patient)
            read = {}
        values.append(min(read.values(), default=""))
    _warn(concerns, column, "the patient(s) {} have several values", mixed)
    cause = "is not listed in `results.values`" if wanted.listed(column) else "is too long"
    cause = "is not a number" if column in wanted.bands else cause
    _warn(concerns, column, f"{{}} {cause}", map(repr, sorted(unusable)))
    return values


def _warn(concerns: Concerns, column: str, text: str, items: Iterable[str]) -> None:
    if listed := some(items):
        then = "Such patients count in the overall results, and in no subgroup of this column"
        concerns.warn(f"under {column!r}, {text.format(listed)}. {then}", None)


def _read(wanted: ResultsConfig, column: str, cell: str) -> str:
    listed, text = wanted.listed(column), " ".join(cell.split())
    if column in wanted.bands:
        with suppress(ValueError):
            if math.isfinite(number := float(text.replace(",", "."))):
                return listed[bisect_right(wanted.bands[column], number)]
        return ""
    if listed:
        return next((value for value in listed if fold_id(value) == fold_id(text)), "")
    return text if len(fold_id(text)) <= LONGEST_VALUE else ""
