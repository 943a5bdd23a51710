"""What a site keeps of the survey: `survey.json`, which is the same everywhere, and its page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.config.text import visible
from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import Versioned, write_record
from secure_fl.planning.apart import stands_apart
from secure_fl.planning.bins import UNIT
from secure_fl.planning.fingerprint import Rows, fingerprint, noise_in
from secure_fl.planning.plan import explained, plan_from, reasons
from secure_fl.planning.scales import (
    KINDS,
    SCALES,
    SHAPES,
    SHOWN,
    SIDES,
    TISSUES,
    UNITS,
    Counts,
    Row,
    is_private,
    quantile,
    rounded,
    rows_of,
    split,
)

FILE, PAGE = "survey.json", "survey.html"

_COLUMNS = 20
_NAMED: dict[str, Sequence[object]] = {
    "kind": KINDS,
    "channels": ("colour", *range(1, 256)),
    "units": UNITS,
    "classes": SHOWN,
    "scan": TISSUES,
    "side": SIDES,
    "noise": range(16),
}
_AXES = ("across", "down", "between slices")


class SurveyFile(Versioned):
    """The content of `survey.json`. It holds nothing of one site alone."""

    noised: bool
    patients: int
    plan: Plan
    reasons: dict[str, str]
    total: dict[str, list[dict[str, int]]]
    """For each row of each table, the bins that are not 0, by the value that they stand for."""


@dataclass(frozen=True)
class _Line:
    """One row of the page: a figure of all sites, and of this one."""

    name: str
    everyone: str
    own: str
    bars: Sequence[tuple[float, float]] = ()
    """Each column's share of both, as a part of the tallest."""
    ends: tuple[str, str] = ("", "")


def write_survey(folder: Path, total: Counts, own: Counts, config: StudyConfig) -> list[str]:
    """Write the file and the page of a study without `image_size`.

    Returns the sentences that say how this site stands apart. They must stay at the site.
    """
    private, plan = is_private(config), plan_from(total, config)
    tables = {name: table.tolist() for name, table in split(total, config).items()}
    record = SurveyFile(
        noised=private,
        patients=fingerprint(total, config).patients,
        plan=plan,
        reasons=reasons(total, config),
        total={name: [_named(name, row) for row in rows] for name, rows in tables.items()},
    )
    ours, apart = rows_of(own, config), stands_apart(total, own, config)
    environment = Environment(
        loader=PackageLoader("secure_fl", "reports/templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    page = environment.get_template(PAGE).render(
        config=config,
        survey=record,
        settings=explained(total, config),
        apart=apart,
        own_patients=sum(ours["side"][0]) // UNIT if private else sum(ours["kind"][0]),
        noise=round(noise_in(tables["noise"][0]) / UNIT) if private else 0,
        sections=_noised(tables, ours) if private else _exact(rows_of(total, config), ours, config),
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / FILE, record, 0o600)
    write_atomically(folder / PAGE, page.encode(), 0o600)
    return apart


def _label(table: str, index: int) -> str:
    return str(_NAMED[table][index]) if table in _NAMED else f"{SCALES[table].value(index):g}"


def _named(table: str, row: Row) -> dict[str, int]:
    return {_label(table, index): count for index, count in enumerate(row) if count}


def _counted(name: str, table: str, everyone: Row, own: Row) -> _Line:
    each = (_named(table, row).items() for row in (everyone, own))
    texts = (", ".join(f"{label} ({count:,} patients)" for label, count in row) for row in each)
    return _Line(name, next(texts), next(texts) or "none")


def _spread(name: str, table: str, everyone: Row, own: Row, factor: float = 1) -> Iterator[_Line]:
    """Yield the median and the range with a histogram, unless no patient is in the row."""
    if not (used := [index for index, count in enumerate(everyone) if count]):
        return

    def number(value: float | None) -> str:
        return f"{rounded((value or 0) * factor, 3):,.12g}"

    def summary(row: Row) -> str:
        low, middle, high = (number(quantile(table, row, n)) for n in (50, 500, 950))
        return "none" if not sum(row) else middle if low == high else f"{middle} ({low} to {high})"

    step = (used[-1] - used[0]) // _COLUMNS + 1
    starts = range(used[0], used[-1] + 1, step)
    shares = [
        [sum(row[i : i + step]) / max(1, sum(row)) for i in starts] for row in (everyone, own)
    ]
    tallest = max(map(max, shares))
    bars = [(a / tallest, b / tallest) for a, b in zip(*shares, strict=True)] if starts[1:] else []
    ends = number(SCALES[table].value(used[0])), number(SCALES[table].value(used[-1]))
    yield _Line(name, summary(everyone), summary(own), bars, ends)


def _exact(everyone: Rows, ours: Rows, config: StudyConfig) -> Mapping[str, list[_Line]]:
    def both(table: str, row: int = 0) -> tuple[str, Row, Row]:
        return table, everyone[table][row], ours[table][row]

    images = [
        _counted("Kind of image", *both("kind")),
        _counted("Channels", *both("channels")),
    ]
    images += _spread("Images a patient", *both("images"))
    for table, unit in ("sides", "Pixels"), ("spacing", "Spacing, mm,"), ("extent", "Length, mm,"):
        for axis, name in enumerate(_AXES):
            name = "through slices" if axis == 2 and table != "spacing" else name
            images += _spread(f"{unit} {name}", *both(table, axis))
    values, names = [], config.channel_names or ()
    surveyed = [index for index, row in enumerate(everyone["units"]) if sum(row)]
    for index in surveyed:
        name = names[index] if index < len(names) else f"Channel {index + 1}"
        values.append(_counted(f"{name}: unit", *both("units", index)))
        values += _spread(f"{name}: 99.5th percentile", *both("brightness", index))
        values += _spread(f"{name}: tissue, HU", *both("hounsfield", index))
    classes = []
    for index, name in enumerate(config.classes):
        rows = both("classes", index)[1:]
        if sum(rows[0]):
            shown = (f"{row[1]:,} of {sum(row):,}" if sum(row) else "not labelled" for row in rows)
            classes.append(_Line(f"{name}: patients", next(shown), next(shown)))
        classes += _spread(f"{name}: volume, ml", *both("volume", index), 0.001)
        classes += _spread(f"{name}: % of the image", *both("area", index), 100)
        classes += _spread(f"{name}: thickness, % of the side", *both("thickness", index), 100)
    return {"Images": images, "Values": values, "Classes": classes}


def _noised(everyone: Rows, ours: Rows) -> Mapping[str, list[_Line]]:
    def lines(table: str, row: int, names: Sequence[str]) -> Iterator[_Line]:
        for name, all_, own in zip(names, everyone[table][row], ours[table][row], strict=True):
            yield _Line(name, f"{round(all_ / UNIT):,}", f"{own // UNIT:,}")

    scans: list[_Line] = []
    for row, shape in enumerate(SHAPES):
        scans += lines("scan", row, [f"{shape.capitalize()}, {tissue}" for tissue in TISSUES])
    sides = lines("side", 0, [f"About {side} pixels" for side in SIDES])
    return {"Patients by kind of scan": scans, "Patients by the longer side": list(sides)}
