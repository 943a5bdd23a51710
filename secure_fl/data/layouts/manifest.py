"""Manifests: tables with a row for each image."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from secure_fl.config.layout import LayoutConfig
from secure_fl.config.text import fold, visible
from secure_fl.data.cases import SIDE_NAMES, Case, Concerns, Listing, Marks, MaskFile, Side, some
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.layouts.columns import Columns, Template, choose_columns, is_header, may_be_ids
from secure_fl.data.layouts.locate import Paths
from secure_fl.data.layouts.table import Table, is_comment, read_table
from secure_fl.data.layouts.words import RATER, mentions
from secure_fl.data.subgroups import column_in

_NO_VALUE = {"", "na", "n/a", "nan", "null", "none", "unknown", "-", "?"}
_NO_VALUE |= {"#n/a", "#ref!", "#value!"}


def patient_in(cell: str) -> str:
    if fold(cell) in _NO_VALUE:
        raise Unusable(f"has {cell!r} for a patient. Give the id, or remove the row")
    if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", cell, re.IGNORECASE):
        raise Unusable(
            f"has the patient {cell}, rounded by a spreadsheet. Format the column as text"
        )
    return cell


def _side(cell: str) -> Side:
    if fold(cell) not in SIDE_NAMES:
        raise Unusable(f"has the split {cell!r}. Write train, val or test")
    return SIDE_NAMES[fold(cell)]


class _Rows:
    """Turns a table's rows into cases."""

    def __init__(
        self, table: Table, columns: Columns, paths: Paths, task: str, concerns: Concerns
    ) -> None:
        self._table, self._columns, self._paths, self._task = table, columns, paths, task
        self._finders = {
            template: paths.finder(template.column(table), template not in columns.images, concerns)
            for template in (*columns.images, *(columns.labels if task == "segmentation" else ()))
        }
        self._last = max(index for s in (*columns.images, *columns.labels) for index in s.indices)

    def _cell(self, cells: Sequence[str], index: int, needed: bool = True) -> str:
        value, heading = cells[index] if index < len(cells) else "", self._table.headings[index]
        if "\n" in value:
            raise Unusable("opens a quote that runs into the next line. Close it")
        if re.search("[\0-\x08\x0b-\x1f]", value):
            raise Unusable(f"has a control character under {heading!r}. Remove it")
        if needed and not value:
            raise Unusable(f"has nothing under {heading!r}. Fill it in, or remove the row")
        return value

    def _text(self, cells: Sequence[str], template: Template, needed: bool = True) -> str:
        return template.text(partial(self._cell, cells, needed=needed or len(template.parts) > 1))

    def _masks(self, cells: Sequence[str]) -> Iterator[MaskFile]:
        alone = len(self._columns.labels) == 1
        for template in self._columns.labels:
            if cell := self._text(cells, template, needed=alone):
                for name in (
                    cell.split("|") if "|" in cell and not self._paths.exists(cell) else [cell]
                ):
                    path = self._finders[template](name.strip())
                    yield MaskFile(path, template.name or None, tentative=alone)

    def _label(self, cells: Sequence[str]) -> str | Marks:
        if self._columns.marks:
            return {each.name: self._text(cells, each, False) for each in self._columns.labels}
        return self._text(cells, self._columns.labels[0], needed=self._task != "multilabel")

    def _patient(self, cells: Sequence[str]) -> str | None:
        if (column := self._columns.patient) is None:
            return None
        cell = self._cell(cells, self._table.headings.index(column.heading), column.of_patients)
        return patient_in(cell) if column.of_patients or fold(cell) not in _NO_VALUE else None

    def _check_shape(self, cells: Sequence[str]) -> None:
        separator = self._table.separator
        width = max(i for i, heading in enumerate(self._table.headings) if heading) + 1
        if any(cells[width:]):
            raise Unusable(
                f"has more cells than the header. Put quotes around any that hold {separator!r}"
            )
        swallowed = (line for cell in cells for line in cell.split("\n")[1:])
        if any(line.count(separator) >= max(self._last, width - 2) for line in swallowed):
            raise Unusable("opens a quote that runs over the next rows. Close it")

    def case(self, cells: Sequence[str]) -> Case:
        self._check_shape(cells)
        columns, has_masks = self._columns, self._task == "segmentation"
        images = tuple(self._finders[each](self._text(cells, each)) for each in columns.images)
        masks = tuple(self._masks(cells)) if has_masks else ()
        if has_masks and not masks:
            raise Unusable("names no mask. Fill one in, or remove the row")
        names = tuple(template.name for template in columns.images)
        return Case(
            self._paths.name(images[0]),
            images,
            masks,
            "" if has_masks else self._label(cells),
            self._patient(cells),
            None if columns.split is None else _side(self._cell(cells, columns.split)),
            names if all(names) and names[1:] else (),
            cells,
        )

    def is_comment(self, cells: Sequence[str]) -> bool:
        """Whether a row starts with `#` to be left out, and not as part of a file's name."""
        first = self._columns.images[0]
        if not (cells[0].startswith("#") and first.indices == [0]):
            return is_comment(cells)
        try:
            return not os.path.lexists(self._finders[first](self._text(cells, first)))
        except Unusable:
            return True

    def is_full(self, cells: Sequence[str]) -> bool:
        return any(cells[self._last :][:1]) or (len(cells) > self._last and self._columns.marks)


def _joined(cases: Sequence[Case], task: str) -> list[Case]:
    """Join the rows of an image that is listed once for each finding."""
    joined: dict[object, Case] = {}
    for position, case in enumerate(cases):
        key: object = position
        if task == "multilabel" and isinstance(case.label, str):
            key = case.images, case.patient, case.side
        earlier = joined.setdefault(key, case)
        if earlier is not case:
            joined[key] = replace(case, label=f"{earlier.label}|{case.label}")
    return list(joined.values())


def _once_each(table: Table, columns: Columns) -> Table:
    """Drop rows that repeat an image and its label only to give another box."""
    if not any(re.fullmatch("x(_?min|1)?|bbox.*", fold(table.headings[i])) for i in columns.unread):
        return table
    rows = {
        tuple(cell for i, cell in enumerate(cells) if i not in columns.unread): (line, cells)
        for line, cells in table.rows
    }
    return replace(table, rows=list(rows.values()))


def read_manifest(
    path: Path,
    task: str,
    layout: LayoutConfig,
    is_class: Callable[[str], bool],
    concerns: Concerns,
    subgroups: Sequence[str] = (),
) -> Listing:
    """List a case for each valid row. Raises `Unusable` if the file cannot be read at all."""
    masks, paths = task == "segmentation", Paths(path.parent)
    table = read_table(path, partial(is_header, masks=masks), concerns)
    try:
        columns = choose_columns(table, layout, masks, paths, is_class)
    except Unusable as error:
        raise type(error)(f"line {table.line}: {error}") from None
    if (
        masks
        and columns.labels[1:]
        and not all(s.name and not mentions(s.name, RATER) for s in columns.labels)
    ):
        raise Unusable(
            "has several columns of masks, which are not named for structures. Choose one with "
            "`layout: {label: ...}` (for `init`, --label)"
        )
    table = _once_each(table, columns)
    rows, cases, skipped = _Rows(table, columns, paths, task, concerns), [], []
    for line, cells in table.rows:
        if rows.is_comment(cells):
            skipped.append((line, rows.is_full(cells)))
            continue
        try:
            cases.append(rows.case(cells))
        except Unusable as error:
            concerns.problems.append(f"{path.name} line {line}: {error}")
    if lines := [line for line, full in skipped if full]:
        text = f"{len(lines)} row(s) start with # and are left out as comments: line {some(lines)}"
        concerns.warn(f"{path.name}: {text}", "left_out")
    if len(skipped) == len(table.rows):
        raise Unusable("lists no images. Add a row for each")
    others = (table.headings[index] for index in columns.unread)
    if unread := [repr(each) for each in others if column_in(subgroups, each) is None]:
        concerns.warn(f"the manifest's columns {some(unread)} are not read", None)
    listing = _listing(table, columns, _joined(cases, task), asked=bool(layout.patient))
    return replace(listing, headings=tuple(table.headings))


def _listing(table: Table, columns: Columns, cases: Sequence[Case], asked: bool) -> Listing:
    if (column := columns.patient) is None:
        unread = () if asked else columns.unread
        possible = [
            table.headings[i] for i in unread if may_be_ids(table.headings[i], table.column(i))
        ]
        return Listing("manifest", tuple(cases), listed=True, possible_ids=tuple(possible))
    source = "" if column.stated else f"the column {column.heading!r}"
    layout = f"manifest, with the patients in {source}" if source else "manifest"
    return Listing(layout, tuple(cases), column.of_patients, listed=True, inferred_ids=source)


def _row(case: Case, folder: Path, patient: str) -> dict[str, str]:
    def relative(path: Path) -> str:
        text = Path(os.path.relpath(path, folder)).as_posix()
        return text if text.startswith(".") else f"./{text}"

    names = [f"image_{name}" for name in case.channels] if case.images[1:] else []
    names = names or ["image", *(f"image_{n}" for n in range(2, len(case.images) + 1))]
    row = dict(zip(names, map(relative, case.images), strict=True))
    for file in case.masks:
        heading = f"label_{file.structure}" if file.structure else "label"
        row[heading] = "|".join(filter(None, (row.get(heading), relative(file.path))))
    if not case.masks:
        row |= {"label": case.label} if isinstance(case.label, str) else case.label
    return row | {patient: case.patient or "", "split": case.side or ""}


def manifest_text(listing: Listing, folder: Path) -> str:
    """Write a listing as a manifest that is to be saved in `folder`."""
    sure = listing.identified or listing.inferred_ids == "the folders"
    patient = "patient" if sure and all(case.patient for case in listing.cases) else "case"
    rows = [_row(case, folder, patient) for case in listing.cases]
    headings = dict.fromkeys(key for row in rows for key in row)
    last = [key for key in (patient, "split") if any(row[key] for row in rows)]
    ordered = [key for key in headings if key not in (patient, "split")] + last
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(ordered)
    for row in rows:
        cells = (visible(row.get(key, "")) for key in ordered)
        # So that a spreadsheet shows an id as text, and does not run it.
        writer.writerow(
            f"'{cell}'" if re.match(r"[=+@]|-(?![0-9.]+$)", cell) else cell for cell in cells
        )
    return text.getvalue()
