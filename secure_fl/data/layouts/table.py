"""CSV files as spreadsheets, people and public data sets save them."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from secure_fl.config.text import decode, plain_lines
from secure_fl.data.cases import MAX_CASES, Concerns
from secure_fl.data.formats.files import suffix_of
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.classes import plain

MAX_BYTES = 256 * 2**20
SUFFIXES = (".csv", ".tsv")
_HEADER_WITHIN = 100
_SEPARATORS = ",;\t|"

Row = tuple[int, list[str]]
"""A line number, and the cells that start on that line."""


@dataclass(frozen=True, repr=False)
class Table:
    """A file's header, and the rows below it that hold anything."""

    separator: str
    line: int
    headings: list[str]
    rows: list[Row]

    def column(self, index: int) -> list[str]:
        """Return a column's cells, without those of comments."""
        rows = (cells for _, cells in self.rows if not is_comment(cells))
        return [cells[index] if index < len(cells) else "" for cells in rows]


def is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("# ")


def _clean(cell: str) -> str:
    """Remove stray or invisible spaces, and the `="007"` with which spreadsheets keep zeros."""
    text = re.sub("[\u200b-\u200f\u202a-\u202e\u2060]", "", cell).strip()
    quoted = re.fullmatch("=?\"(.*)\"|'(.*)'|\u201c(.*)\u201d", text)
    return (quoted[1] or quoted[2] or quoted[3] or "").strip() if quoted else text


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


def _names_an_image(cells: Sequence[str]) -> bool:
    return any(suffix_of(Path(cell)) for cell in cells)


def _by_shape(rows: Sequence[Row]) -> Row | None:
    """Find a header of unknown names: the first row that is as wide as most, if it is words."""
    width = max(Counter(len(cells) for _, cells in rows).items(), key=lambda n: n[::-1])[0]
    for line, cells in rows:
        if len(cells) == width and 2 * sum(map(bool, cells)) > max(width, 2):
            numbers = [cell for cell in cells if re.fullmatch(r"[-0-9.,]+", cell)]
            return None if numbers or _names_an_image(cells) else (line, cells)
    return None


def _find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[str, Row]:
    start, shaped = text[: 2**16], []
    for separator in _SEPARATORS:
        rows = []
        for row in islice(_rows(start, separator), _HEADER_WITHIN):
            if is_header(row[1]) and not is_comment(row[1]):
                return separator, row
            rows += [] if is_comment(row[1]) else [row]
        if rows and (header := _by_shape(rows)):
            shaped.append((separator, header))
    if shaped:
        return max(shaped, key=lambda each: len(each[1][1]))
    first = start.strip().partition("\n")[0][:80]
    cause = f"has no header with the columns `image` and `label` (it starts {first!r})"
    raise Unusable(
        f"{cause if first else 'is empty'}. Start it with the line `image,label,patient`"
    )


def _too_long() -> Unusable:
    return Unusable(
        f"is past the limit of {MAX_CASES:,} rows and {MAX_BYTES >> 20} MiB. List fewer images"
    )


def _read_text(path: Path, concerns: Concerns) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise Unusable("is a spreadsheet. Save it as CSV in UTF-8")
    with path.open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        content = b"" if too_large else file.read()
    if too_large or max(content.count(b"\n"), content.count(b"\r")) > MAX_CASES + _HEADER_WITHIN:
        raise _too_long()
    try:
        text = decode(content)
    except ValueError as error:
        raise Unusable(f"{error}. Save it as CSV in UTF-8") from None
    # Nothing in a file tells one old code page from another, so only its owner can.
    is_code_page = len(text) == len(content) and not text.isascii()
    if is_code_page and (word := re.search(r"\w{,20}[^\0-\x7f][^\s,;]{,20}", text)):
        concerns.warn(
            f"{path.name}: is not in UTF-8, so it is read as Windows-1252, which gives "
            f"{word[0]!r}. If that is garbled, so are its ids and labels: save it as CSV in UTF-8",
            None,
        )
    return plain_lines(text)


def read_table(path: Path, is_header: Callable[[list[str]], bool], concerns: Concerns) -> Table:
    """Read the table whose header is the first row that `is_header` accepts, or looks like one."""
    text = _read_text(path, concerns)
    separator, (start, headings) = _find_header(text, is_header)
    if len(re.findall(r"(?m)^[^\w\n]*\w", text.split("\n", start)[-1])) > MAX_CASES:
        raise _too_long()
    # A ruled line, or the header again where two files were joined.
    fillers = (list(map(plain, headings)), [""] * len(headings))
    rows = []
    for line, cells in _rows(text, separator):
        if line < start and _names_an_image(cells):
            raise Unusable(f"line {line} lists an image above the header. Move the header up")
        if line > start and (names := list(map(plain, cells))) not in fillers and any(names):
            rows.append((line, cells))
    return Table(separator, start, headings, rows)
