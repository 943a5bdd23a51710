"""From the names and numbers that a site uses to indices into `classes`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.text import fold, fold_id
from secure_fl.data.cases import Concerns, Marks, some
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.mask_values import parse_value
from secure_fl.data.samples import IGNORED
from secure_fl.errors import ConfigError

ANY_OTHER = "*"
"""The key of `label_map` that stands for every value or name that is not listed."""
YES = frozenset({"1", "true", "yes", "y", "x", "present", "positive"})
NO = frozenset({"0", "false", "no", "n", "absent", "negative"})
UNSURE = frozenset({"-1", "?", "uncertain", "unknown", "na", "n/a", "nan"})
_MINUS = "\u2212"
_NO_FINDING = frozenset({"", "nofinding", "nofindings", "none", "normal", "negative", "healthy"})


def plain(name: str) -> str:
    """Drop case, spaces and punctuation, so that `Left Kidney` is `left_kidney`."""
    return re.sub(r"[\W_]", "", fold(name))


def mark_in(cell: str) -> str:
    """Spell a cell of a class's column in one way: `1.0E+00` is `1`."""
    try:
        return f"{float(fold(cell).replace(',', '.').replace(_MINUS, '-')):g}"
    except ValueError:
        return fold(cell)


def is_no_finding(name: str) -> bool:
    return plain(name) in _NO_FINDING


def findings_in(cell: str, separators: str = "|;,") -> list[str]:
    """Split `a|b`, `a; b` or `['a', 'b']` into its findings."""
    parts = (part.strip(" '\"") for part in re.split(f"[{separators}]", cell.strip("[] ")))
    return [part for part in parts if part]


def _loosely(table: Mapping[str, int]) -> dict[str, int]:
    """Key names by their plain form, except where that would confuse `HER2+` with `HER2-`."""
    words = [name for name in table if re.fullmatch(r"[^\W\d][\w -]*\w", name)]
    forms = [plain(name) for name in table]
    return {plain(name): table[name] for name in words if forms.count(plain(name)) == 1}


class Labels:
    """One site's names for the study's classes."""

    def __init__(
        self,
        classes: Sequence[str],
        label_map: Mapping[int | str, str] | None = None,
        ignored: Iterable[int | str] = (),
    ) -> None:
        self.classes = tuple(classes)
        self._names = {fold_id(name): index for index, name in enumerate(classes)}
        self._aliases = {fold_id(str(key)): IGNORED for key in ignored}
        self.mapped: dict[int | str, int] = {}
        for key, name in (label_map or {}).items():
            if (index := self._names.get(fold_id(name))) is None:
                raise ConfigError(
                    f"label_map: {name!r} is not in `classes`. Use one of: {some(classes, 20)}"
                )
            if self._aliases.setdefault(fold_id(str(key)), index) != index:
                raise ConfigError(
                    f"label_map: {key!r} is listed twice, or in `ignore_values` too. Remove one"
                )
            self.mapped[key] = index
        parsed = ((parse_value(key), index) for key, index in self.mapped.items())
        self.mapped_values = {value: index for value, index in parsed if value is not None}
        """The class of each mask value that `label_map` lists."""
        self.any_other = self._aliases.pop(ANY_OTHER, None)
        self._loose_names, self._loose_aliases = _loosely(self._names), _loosely(self._aliases)

    def alias(self, name: str) -> int | None:
        """Look a name up in `label_map` and `ignore_values`."""
        return self._find(name, self._aliases, self._loose_aliases)

    def named(self, name: str) -> int | None:
        """Look a name up in `label_map` and `ignore_values`, then in `classes`."""
        index = self.alias(name)
        return self._find(name, self._names, self._loose_names) if index is None else index

    @staticmethod
    def _find(name: str, exact: Mapping[str, int], loose: Mapping[str, int]) -> int | None:
        if (text := fold_id(name)) in exact:
            return exact[text]
        return loose.get(plain(name)) if re.fullmatch(r"[\w -]*\w", text) else None

    def is_position(self, label: str) -> bool:
        """Whether a label is an index into `classes`. Never, if any class is named by a number."""
        text = fold_id(label)
        numbered = (n for n, i in (*self._names.items(), *self._aliases.items()) if i != IGNORED)
        if any(name.isdecimal() for name in numbered):
            return False
        return bool(re.fullmatch(r"[0-9]{1,3}", text)) and int(text) < len(self.classes)

    def index_of(self, label: str) -> int | None:
        """Look a label up by name, then as a position in `classes`."""
        if (index := self.named(label)) is not None:
            return index
        return int(fold_id(label)) if self.is_position(label) else self.any_other

    def unknown(self, label: str, remedy: str = "") -> Unusable:
        return Unusable(
            f"has the label {label!r}, which is not in `classes` ({some(self.classes, 20)}). "
            + (remedy or "Correct it, or give this site a `label_map`")
        )

    def class_of(self, label: str | Marks) -> int:
        """Return the one class of an image, from its label or from a column for each class."""
        if not isinstance(label, str):
            label = _the_marked_one(label)
        if (index := self.index_of(label)) is not None:
            return index
        if "|" in label:
            raise self.unknown(label, "For several findings in one image, set `task: multilabel`")
        raise self.unknown(label)


def _the_marked_one(marks: Marks) -> str:
    marked = [heading for heading, cell in marks.items() if mark_in(cell) in YES]
    if len(marked) != 1:
        raise Unusable(
            f"is marked in {some(marked) or 'none of the columns'}, but an image has one class. "
            "Mark one, or set `task: multilabel`"
        )
    return marked[0]


class FindingLabels:
    """Reads the labels of a multi-label study: for each class 1, 0 or `IGNORED`."""

    def __init__(self, labels: Labels, annotated: Collection[str] | None = None) -> None:
        self._labels = labels
        self._annotated = [name in (annotated or labels.classes) for name in labels.classes]
        self._blank = 0
        self._unsure = 0
        self._unused: dict[str, None] = {}

    def read(self, label: str | Marks) -> NDArray[np.uint8]:
        return self._from_cell(label) if isinstance(label, str) else self._from_columns(label)

    def _from_cell(self, cell: str) -> NDArray[np.uint8]:
        vector = np.zeros(len(self._labels.classes), np.uint8)
        self._blank += not cell
        for finding in self._split(cell):
            nothing = is_no_finding(finding) and self._labels.named(finding) is None
            if nothing:
                continue
            if (index := self._labels.index_of(finding)) is None:
                remedy = "Add it to them, or to this site's `label_map` or `ignore_values`"
                raise self._labels.unknown(finding, remedy)
            if index != IGNORED:
                vector[index] = 1
        return vector

    def _split(self, cell: str) -> list[str]:
        """Split no further than needed, since a class's own name may hold a comma."""
        for parts in ([cell], findings_in(cell, "|"), findings_in(cell), findings_in(cell, "|;, ")):
            if all(self._labels.named(p) is not None or self._labels.is_position(p) for p in parts):
                return parts
        return findings_in(cell)

    def _from_columns(self, marks: Marks) -> NDArray[np.uint8]:
        found: dict[int, set[int]] = {}
        for heading, cell in marks.items():
            if (index := self._labels.named(heading)) is None:
                self._unused[heading] = None
            elif index != IGNORED:
                found.setdefault(index, set()).add(self._mark(heading, cell))
        classes = self._labels.classes
        if lacking := [n for i, n in enumerate(classes) if self._annotated[i] and i not in found]:
            raise Unusable(
                f"has no column for {some(lacking)}. Add one, or list the classes that this site "
                "labels in `annotates`"
            )
        cells = (found.get(index, {IGNORED}) for index in range(len(classes)))
        return np.array([1 if 1 in each else max(each) for each in cells], np.uint8)

    def _mark(self, heading: str, cell: str) -> int:
        text = mark_in(cell)
        if self._labels.alias(text) == IGNORED:
            return IGNORED
        if text in UNSURE:
            self._unsure += 1
            return IGNORED
        if text and text not in YES | NO:
            raise Unusable(f"has {cell!r} under {heading!r}. Write 1, 0, or -1 if it is not known")
        self._blank += not text
        return int(text in YES)

    def conclude(self, concerns: Concerns) -> None:
        if self._blank:
            concerns.warn(
                f"{self._blank} empty label cell(s) are read as no finding. "
                "In a finding's own column, -1 says that it is not known",
                "label_meaning",
            )
        if self._unsure:
            concerns.warn(f"{self._unsure} uncertain label(s) count in no loss or score", None)
        if unused := [heading for heading in self._unused if not is_no_finding(heading)]:
            concerns.warn(f"the columns {some(map(repr, unused))} are not in `classes`", None)
