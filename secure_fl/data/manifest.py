"""CSV manifests, as spreadsheets and people save them."""

import csv
import difflib
import io
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from secure_fl.config.text import decode, fold, plain_lines
from secure_fl.data.cases import MAX_CASES, SIDE_NAMES, Case, Findings, Side, some
from secure_fl.data.formats import suffix_of
from secure_fl.data.scan import Unusable

MAX_BYTES = 256 * 2**20
_HEADER_WITHIN = 100
_SEPARATORS = ",;\t|"
_SPELLINGS = {
    "image": "images img imagepath imagefile imagename filename filepath file path scan",
    "label": "labels labelpath labelfile",
    "patient": "patients patientid patientno patientnumber subject subjectid mrn pid",
    "split": "splits set subset partition",
}
_MASK_SPELLINGS = "mask masks maskpath maskfile seg segmentation"
_CLASS_SPELLINGS = "class classname category diagnosis"
_NO_VALUE = {
    "",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "unknown",
    "-",
    "?",
    "#ref!",
    "#value!",
}

Row = tuple[int, list[str]]


def _clean(cell: str) -> str:
    """Remove stray or invisible spaces, and the `="007"` with which spreadsheets keep zeros."""
    text = re.sub("[\u200b-\u200f\u202a-\u202e\u2060]", "", cell).strip()
    quoted = re.fullmatch("=?\"(.*)\"|'(.*)'|\u201c(.*)\u201d", text)
    return (quoted[1] or quoted[2] or quoted[3] or "").strip() if quoted else text


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", fold(heading))


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cleaned := [_clean(cell) for cell in cells]):
                yield line, cleaned
            line = reader.line_num + 1
    except csv.Error:
        raise Unusable(f"line {line} opens a quote that does not end. Close it") from None


def _matches(cells: list[str], masks: bool) -> dict[str, list[int]]:
    """Find the columns that could hold each field. An exact name wins over other spellings."""
    names, found = [_plain(cell) for cell in cells], {}
    for column, spellings in _SPELLINGS.items():
        if column == "label":
            spellings += " " + (_MASK_SPELLINGS if masks else _CLASS_SPELLINGS)
        exact = [i for i, name in enumerate(names) if name == column]
        if matching := exact or [i for i, name in enumerate(names) if name in spellings.split()]:
            found[column] = matching
    return found


@dataclass(frozen=True)
class _Header:
    separator: str
    line: int
    cells: list[str]
    columns: dict[str, int]
    channels: list[int]


def _find_header(text: str, masks: bool, findings: Findings) -> _Header:
    start = text[: 2**16]
    for separator in _SEPARATORS:
        for line, cells in islice(_rows(start, separator), _HEADER_WITHIN):
            found = _matches(cells, masks)
            if "image" in found and "label" in found and not cells[0].startswith("# "):
                return _header(separator, line, cells, found, findings)
    first = start.strip().partition("\n")[0][:80]
    raise Unusable(
        (
            f"has no header with the columns `image` and `label` (it starts {first!r})"
            if first
            else "is empty"
        )
        + ". Start it with the line `image,label,patient`"
    )


def _header(
    separator: str, line: int, cells: list[str], found: dict[str, list[int]], findings: Findings
) -> _Header:
    for column, matching in found.items():
        if len(matching) > 1:
            raise Unusable(
                f"line {line}: the columns {some(repr(cells[i]) for i in matching)} could each be "
                f"`{column}`. Give just one that name"
            )
    columns = {column: matching[0] for column, matching in found.items()}
    names = [_plain(cell) for cell in cells]
    channels = [columns["image"]]
    while names.count(following := f"image{len(channels) + 1}") == 1:
        channels.append(names.index(following))
    unread = [c for i, c in enumerate(cells) if c and i not in (*columns.values(), *channels)]
    for cell in unread:
        _refuse_near_miss(line, cell, [name for name in _SPELLINGS if name not in columns])
    if unread:
        findings.warnings.append(f"the manifest's columns {some(map(repr, unread))} are not read")
    return _Header(separator, line, cells, columns, channels)


def _refuse_near_miss(line: int, cell: str, absent: list[str]) -> None:
    """Refuse a misspelt `patient` or `split`: ignoring it would silently change the split."""
    name = _plain(cell)
    for meant in difflib.get_close_matches(name, absent, n=1, cutoff=0.75):
        if len(name) <= len(meant) + 2:
            raise Unusable(f"line {line}: is the column {cell!r} `{meant}`? Rename or remove it")
    if re.fullmatch(r"image[0-9]+", name):
        raise Unusable(
            f"line {line}: the column {cell!r} is out of sequence. "
            "Name the channels `image`, `image_2`, `image_3` and so on"
        )


class _Paths:
    """Finds files as Windows and macOS would, whatever the slashes and the letter case."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[Path, dict[str, list[str]]] = {}

    def find(self, cell: str) -> Path:
        if sys.getfilesystemencoding() == "ascii":  # As in a container without a locale.
            cell = os.fsdecode(cell.encode())
        if os.path.lexists(self._root / cell):
            return self._root / cell
        written = Path(cell.replace("\\", "/"))
        path = self._root
        for part in written.parts:
            alike = [] if os.path.lexists(path / part) else self._entries(path).get(fold(part), [])
            path /= alike[0] if len(alike) == 1 else part
        return path

    def _entries(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._folders:
            entries = self._folders[folder] = {}
            for name in next(os.walk(folder), ("", [], []))[1:]:
                for entry in name:
                    entries.setdefault(fold(entry), []).append(entry)
        return self._folders[folder]

    def name(self, path: Path) -> str:
        return (
            path.relative_to(self._root) if path.is_relative_to(self._root) else path
        ).as_posix()


def _cell(cells: list[str], index: int, header: _Header) -> str:
    value = cells[index] if index < len(cells) else ""
    if "\n" in value:
        raise Unusable("opens a quote that runs into the next line. Close it")
    if re.search("[\0-\x08\x0b-\x1f]", value):
        raise Unusable(f"has a control character under {header.cells[index]!r}. Remove it")
    if not value:
        raise Unusable(f"has nothing under {header.cells[index]!r}. Fill it in, or remove the row")
    return value


def _patient(cell: str) -> str:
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


def _case(cells: list[str], header: _Header, paths: _Paths, masks: bool) -> Case:
    width = max(i for i, cell in enumerate(header.cells) if cell) + 1
    if any(cells[width:]):
        raise Unusable(
            f"has more cells than the header. Put quotes around any that hold {header.separator!r}"
        )
    swallowed = (line for cell in cells for line in cell.split("\n")[1:])
    if any(line.count(header.separator) >= max(header.columns.values()) for line in swallowed):
        raise Unusable("opens a quote that runs over the next rows. Close it")
    values = {name: _cell(cells, index, header) for name, index in header.columns.items()}
    images = tuple(paths.find(_cell(cells, index, header)) for index in header.channels)
    return Case(
        paths.name(images[0]),
        images,
        paths.find(values["label"]) if masks else values["label"],
        _patient(values["patient"]) if "patient" in values else None,
        _side(values["split"]) if "split" in values else None,
    )


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        content = b"" if too_large else file.read()
    if too_large or max(content.count(b"\n"), content.count(b"\r")) > MAX_CASES + _HEADER_WITHIN:
        raise Unusable(
            f"is past the limit of {MAX_CASES:,} rows and {MAX_BYTES >> 20} MiB. List fewer images"
        )
    try:
        return plain_lines(decode(content))
    except ValueError as error:
        raise Unusable(f"{error}. Save it as CSV in UTF-8") from None


def _is_filler(cells: list[str], header: _Header, root: Path) -> bool:
    """Whether a row is a comment, a ruled line, or the header repeated in a joined file."""
    if cells[0].startswith("#") and header.columns["image"] == 0:
        return not os.path.lexists(root / cells[0])
    return cells[0].startswith("# ") or list(map(_plain, cells)) in (
        list(map(_plain, header.cells)),
        [""] * len(cells),
    )


def read_manifest(path: Path, masks: bool, findings: Findings) -> list[Case]:
    """Return a case for each valid row. Raises `Unusable` if the file cannot be read at all."""
    text = _read_text(path)
    header, paths = _find_header(text, masks, findings), _Paths(path.parent)
    cases, rows = [], 0
    for line, cells in _rows(text, header.separator):
        if line < header.line and any(map(suffix_of, map(Path, cells))):
            raise Unusable(f"line {line} lists an image above the header. Move the header up")
        if line <= header.line or _is_filler(cells, header, path.parent):
            continue
        rows += 1
        try:
            cases.append(_case(cells, header, paths, masks))
        except Unusable as error:
            findings.problems.append(f"{path.name} line {line}: {error}")
    if not rows:
        raise Unusable("lists no images. Add a row for each")
    return cases
