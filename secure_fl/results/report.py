"""results.json and results.csv: the figures that the sites have signed, by name."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import Field

from secure_fl.config.outputs import TaskName
from secure_fl.config.text import visible
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import Record, Versioned, read_record

RESULTS, TABLE, PAGE = "results.json", "results.csv", "results.html"

MEASURES = {
    "dice": "Dice",
    "accuracy": "Accuracy",
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "hd95": "HD95, mm",
    "global_model": "Global model",
    "gain": "Gain over training alone",
}

Interval = tuple[float, float] | None


class Group(Record):
    """Images with similar probabilities of a class."""

    images: int
    """Rounded down to ten. Under DP, a noised number of patients."""
    predicted: float
    observed: float


class Cell(Record):
    """The scores of some patients. A figure that was not measured is left out of the file."""

    patients: int
    at_least: bool = False
    """Whether `patients` is rounded down to ten."""
    patients_by_measure: dict[str, int] = Field(default={})
    """For a measure that covers other patients than those: about how many, rounded down to ten."""
    dice: float | None = None
    dice_interval: Interval = None
    accuracy: float | None = None
    accuracy_interval: Interval = None
    auc: float | None = None
    auc_interval: Interval = None
    balanced_accuracy: float | None = None
    sensitivity: float | None = None
    sensitivity_interval: Interval = None
    specificity: float | None = None
    specificity_interval: Interval = None
    hd95: float | None = None
    hd95_interval: Interval = None
    global_model: float | None = None
    """The global model's Dice or accuracy."""
    global_model_interval: Interval = None
    gain: float | None = None
    gain_interval: Interval = None
    calibration: tuple[Group, ...] = ()
    by_class: dict[str, Self | None] = Field(default={})

    def figures(self) -> dict[str, tuple[float, Interval]]:
        values = {name: getattr(self, name) for name in MEASURES}
        ends = {name: getattr(self, f"{name}_interval", None) for name in MEASURES}
        return {name: (value, ends[name]) for name, value in values.items() if value is not None}


class Population(Record):
    """Numbers of patients. None is withheld."""

    patients: int | None
    classes: dict[str, int | None]
    subgroups: dict[str, dict[str, int | None]]


class Round(Record):
    round: int
    validation_score: float
    validation_loss: float


class Results(Versioned):
    run: str
    study: str
    """Its hash."""
    title: str | None
    task: TaskName
    sites: tuple[str, ...]
    """All of them have signed these figures."""
    synthetic: bool
    rounds: int
    of_run: str | None
    epsilon: float | None
    """Under DP, the largest that any site's test patients have. None if nothing is noised."""
    scored_classes: tuple[str, ...]
    """Those that a patient's Dice or accuracy covers: the ones that every site labels."""
    warnings: tuple[str, ...] = ()
    """Whether a site's labels disagree, and in the coordinator's copy the summary's warnings."""
    overall: Cell | None
    subgroups: dict[str, dict[str, Cell | None]]
    population: dict[str, Population]
    """`test` and, where there was training, `development`: training and validation patients."""
    curves: tuple[Round, ...]

    @property
    def measure(self) -> str:
        return "dice" if self.task == "segmentation" else "accuracy"

    def cells(self) -> Iterator[tuple[str, str, Cell | None]]:
        """Each column, value and cell, after the overall one."""
        yield "", "", self.overall
        for column, cells in self.subgroups.items():
            yield from ((column, value, cell) for value, cell in cells.items())


def read_results(folder: Path) -> Results | None:
    return read_record(folder / RESULTS, Results) if (folder / RESULTS).exists() else None


def write_results(folder: Path, results: Results) -> None:
    """results.json comes last, since its presence says that the release is complete."""
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(_HEADINGS)
    table.writerows(map(_as_cell, (row.get(key) for key in _HEADINGS)) for row in _rows(results))
    write_atomically(folder / TABLE, text.getvalue().encode())
    content = results.model_dump_json(indent=1, exclude_unset=True)
    write_atomically(folder / RESULTS, content.encode() + b"\n")


_HEADINGS = (
    "table",
    "column",
    "value",
    "class",
    "measure",
    "patients",
    "estimate",
    "low",
    "high",
    "note",
)


def _rows(results: Results) -> Iterator[dict[str, object]]:
    for text in results.warnings:
        yield {"table": "warnings", "note": text}
    for column, value, cell in results.cells():
        for name, own in {"": cell, **(cell.by_class if cell else {})}.items():
            place = {"column": column, "value": value, "class": name}
            yield from (place | row for row in _cell_rows(own))
    for side, group in results.population.items():
        counts = [({}, group.patients), *(({"class": c}, n) for c, n in group.classes.items())]
        for column, cells in group.subgroups.items():
            counts += [({"column": column, "value": value}, n) for value, n in cells.items()]
        for place, count in counts:
            note = "withheld" if count is None else ""
            yield {"table": "population", "measure": side, "patients": count, "note": note, **place}
    for each in results.curves:
        for measure, score in each.model_dump(exclude={"round"}).items():
            round_ = {"column": "round", "value": each.round}
            yield {"table": "curves", "measure": measure, "estimate": score, **round_}


def _cell_rows(cell: Cell | None) -> Iterator[dict[str, object]]:
    if cell is None:
        yield {"table": "scores", "note": "withheld"}
        return
    for measure, (value, ends) in cell.figures().items():
        rounded = cell.at_least or measure in cell.patients_by_measure
        patients = cell.patients_by_measure.get(measure, cell.patients)
        count = {"patients": patients, "note": "at least this many patients" * rounded}
        interval = dict(zip(("low", "high"), ends or (), strict=False))
        yield {"table": "scores", "measure": measure, "estimate": value, **interval, **count}
    for group in cell.calibration:
        place = {"table": "calibration", "column": "predicted", "value": group.predicted}
        note = f"about {group.images} images"
        yield {**place, "measure": "observed", "estimate": group.observed, "note": note}


def _as_cell(value: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + visible(value)
