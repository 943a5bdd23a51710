"""Which of a table's columns hold the images, the labels, the patients and the split."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.layout import NO_COLUMN, LayoutConfig
from secure_fl.config.text import fold
from secure_fl.data.cases import NoLabels, some
from secure_fl.data.formats.files import suffix_of
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.classes import NO, UNSURE, YES, mark_in, plain
from secure_fl.data.layouts.locate import Paths
from secure_fl.data.layouts.patients import FEWEST_PATIENTS, count_ids
from secure_fl.data.layouts.table import Table
from secure_fl.data.layouts.words import IMAGE, MASK, mentions, tokens

_ID = "(id|uid|no|nr|num|number|nummer|code|key|identifier)"
_WHO = "(patient(en)?|paciente|paziente|participant|subject|subj|person|donor)"
_LABELS = "labels|labelpath|labelfile"
# For each field, the headings in order of preference.
_HEADINGS = {
    "image": (
        "image",
        "images|img|imagepath|imagefile|imagename|filename|filepath|file|path|scan",
        "(image|img)(id|index|filename|filepath|path|name|file)|idcode|isicid|dicomid",
    ),
    "mask": ("label", f"{_LABELS}|mask|masks|maskpath|maskfile|seg|segmentation"),
    "class": (
        "label",
        f"{_LABELS}|class|classname|category|diagnosis",
        "findings?(labels?)?|dx|target|level|grade|class(id|label)|labelname|pathology|groundtruth",
    ),
    "patient": (
        "patient",
        "patients|patientid|patientno|patientnumber|subject|subjectid|mrn|pid",
    ),
    "split": ("split", "splits|set|subset|partition"),
}
_OTHER_IDS = (
    f"(anon|pseudo|deid)?({_WHO}{_ID}?|(pat|pt){_ID})|{_ID}{_WHO}|pseudonym|anonid|empi"
    f"|(nhs|hospital|medicalrecord)(no|number)|{_HEADINGS['patient'][1]}",
    f"{_WHO}s?name",
)
_VISIT_IDS = f"(case|lesion|study|exam|slide|accession|fall|visit|encounter)(instance)?{_ID}?"
_NOT_IDS = re.compile(
    "scanner|site|hospital|cent(er|re)|device|vendor|model|annotator|rad|reader|rater|fold|slice"
    "|frame|class|label|category|age|date|time|view|series|instance|icd|zip|protocol|followup"
)
_NOT_FINDINGS = re.compile("sex|gender|male|female|fold|split|(is)?(train|val|valid|test)|index|id")


@dataclass(frozen=True)
class Template:
    """A column, or a path with columns in braces."""

    parts: tuple[str | int, ...]
    """Literal text, and the positions of columns."""
    name: str = ""
    """The channel, structure or finding that it holds, if its heading says."""

    @property
    def indices(self) -> list[int]:
        return [part for part in self.parts if isinstance(part, int)]

    def text(self, cell: Callable[[int], str]) -> str:
        return "".join(cell(part) if isinstance(part, int) else part for part in self.parts)

    def column(self, table: Table) -> list[str]:
        cells = {index: table.column(index) for index in self.indices}
        rows = zip(*cells.values(), strict=True)
        return [self.text(dict(zip(cells, row, strict=True)).__getitem__) for row in rows]


@dataclass(frozen=True)
class IdColumn:
    """The column that says which rows belong to one patient."""

    heading: str
    stated: bool = True
    """It has one of the documented names, or the layout names it."""
    of_patients: bool = True
    """False if it names visits or lesions, of which a patient may have several."""


@dataclass(frozen=True)
class Columns:
    images: Sequence[Template]
    labels: Sequence[Template]
    marks: bool
    """The labels are a column for each class."""
    patient: IdColumn | None
    split: int | None
    unread: Sequence[int]


def _matching(headings: Sequence[str], field: str) -> list[int]:
    for pattern in _HEADINGS[field]:
        if found := [i for i, each in enumerate(headings) if re.fullmatch(pattern, plain(each))]:
            return found
    return []


def is_header(cells: Sequence[str], masks: bool) -> bool:
    return bool(_matching(cells, "image") and _matching(cells, "mask" if masks else "class"))


def _one(headings: Sequence[str], field: str) -> int | None:
    found, name = _matching(headings, field), "label" if field in ("mask", "class") else field
    if len(found) > 1:
        raise Unusable(
            f"the columns {some(repr(headings[i]) for i in found)} could each be `{name}`. Give "
            f"just one that name, or choose with `layout: {{{name}: ...}}` (for `init`, --{name})"
        )
    return found[0] if found else None


def _position(headings: Sequence[str], name: str) -> int:
    for same in (fold, plain):
        if len(found := [i for i, h in enumerate(headings) if same(h) == same(name)]) == 1:
            return found[0]
    raise Unusable(
        f"has not just one column {name!r}, which the layout names. Its columns are "
        f"{some(map(repr, headings), 20)}"
    )


def _content(heading: str) -> str:
    """Return `t1` for `image_t1`, and `left kidney` for `mask_left kidney`."""
    role = re.fullmatch(r"(?:image|label|mask)_(.+)", heading, re.IGNORECASE)
    own = [word for word in tokens(heading) if not (IMAGE.fullmatch(word) or MASK.fullmatch(word))]
    name = role[1] if role and not IMAGE.fullmatch(role[1]) else "_".join(own)
    return "" if name.isdecimal() else name


def _stated(headings: Sequence[str], text: str) -> Template:
    pieces = re.split(r"\{([^{}]+)\}", text)
    if len(pieces) == 1:
        return Template((_position(headings, text),), _content(text))
    return Template(tuple(_position(headings, p) if at % 2 else p for at, p in enumerate(pieces)))


def find_id_column(table: Mapping[str, Sequence[str]]) -> IdColumn | None:
    """Choose among unfamiliar headings. Of equals, the one that keeps most images together."""
    for pattern in (*_OTHER_IDS, _VISIT_IDS):
        counts = {h: count_ids(c) for h, c in table.items() if re.fullmatch(pattern, plain(h))}
        if usable := [heading for heading in counts if counts[heading] >= FEWEST_PATIENTS]:
            heading = min(usable, key=counts.__getitem__)
            if pattern != _VISIT_IDS:
                return IdColumn(heading, stated=False)
            if counts[heading] < sum(map(bool, table[heading])):
                return IdColumn(heading, stated=False, of_patients=False)
    return None


def may_be_ids(heading: str, cells: Sequence[str]) -> bool:
    """Whether a column's values repeat as patients' ids would, and look like ids."""
    filled = [cell for cell in cells if cell]
    if _NOT_IDS.search(plain(heading)) or not FEWEST_PATIENTS <= count_ids(filled) < len(filled):
        return False
    coded = all(re.fullmatch(r"[^\W\d_][\w-]*[0-9]\w*|[0-9]{5,}|\w+\^.+", cell) for cell in filled)
    return coded or bool(re.search(f"({_ID}|name)$|^(pat|pt$|id|sub)", plain(heading)))


def _patient(table: Table, stated: str | None, free: Collection[int]) -> IdColumn | None:
    headings, familiar = table.headings, _matching(table.headings, "patient")
    if stated:
        index = None if fold(stated) == NO_COLUMN else _position(headings, stated)
        if familiar and index not in familiar:
            # A study file must not be able to split the patients that a site's own table names.
            raise Unusable(
                f"the column {headings[familiar[0]]!r} names the patients, and `layout.patient` "
                "may not overrule it. Remove that setting, or rename the column"
            )
        return None if index is None else IdColumn(headings[index])
    if (index := _one(headings, "patient")) is not None:
        return IdColumn(headings[index])
    # An image may be named by its patient's id, so the image's own column counts too.
    return find_id_column({headings[index]: table.column(index) for index in free})


def _holds_paths(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells[:200] if cell]
    return bool(filled) and 2 * sum(bool(suffix_of(Path(cell))) for cell in filled) > len(filled)


def _images(table: Table, paths: Paths, taken: Collection[int]) -> list[Template]:
    headings = table.headings
    if (first := _one(headings, "image")) is not None:
        names, found = list(map(plain, headings)), [first]
        while names.count(following := f"image{len(found) + 1}") == 1:
            found.append(names.index(following))
        return [Template((index,)) for index in found]
    free = [i for i, h in enumerate(headings) if h and i not in taken]
    named = [i for i in free if re.fullmatch("image_.+", headings[i])]
    found = [i for i in free if not mentions(headings[i], MASK) and _holds_paths(table.column(i))]
    found = found or [i for i in named if paths.names_files(table.column(i))]
    found = found or [i for i in free if paths.names_files(table.column(i))][:1]
    return [Template((i,), _content(headings[i]) if found[1:] else "") for i in found]


def _masks(table: Table, taken: Collection[int]) -> list[Template]:
    if (index := _one(table.headings, "mask")) is not None:
        return [Template((index,))]
    free = [(i, heading) for i, heading in enumerate(table.headings) if i not in taken]
    return [
        Template((i,), _content(heading))
        for i, heading in free
        if mentions(heading, MASK) and any("/" in c or suffix_of(Path(c)) for c in table.column(i))
    ]


def _marks(table: Table, taken: Collection[int], is_class: Callable[[str], bool]) -> list[Template]:
    """Find the columns that are named for a class, or that only say yes, no or not known."""
    found = []
    for index, heading in enumerate(table.headings):
        if heading and index not in taken:
            cells = set(map(mark_in, set(table.column(index)))) - {""}
            is_binary = cells <= YES | NO | UNSURE and bool(cells - UNSURE)
            if is_class(heading) or (is_binary and not _NOT_FINDINGS.fullmatch(plain(heading))):
                found.append(Template((index,), heading))
    return found


def _classes(
    table: Table, taken: Collection[int], is_class: Callable[[str], bool]
) -> tuple[list[Template], bool]:
    marks = _marks(table, taken, is_class)
    familiar = any(re.fullmatch("|".join(_HEADINGS["class"][:2]), plain(h)) for h in table.headings)
    by_columns = not familiar and sum(is_class(mark.name) for mark in marks) > 1
    if not by_columns and (index := _one(table.headings, "class")) is not None:
        return [Template((index,))], False
    return (marks, True) if marks[1:] or (marks and is_class(marks[0].name)) else ([], False)


def _refuse_near_miss(heading: str, absent: Sequence[str]) -> None:
    """Refuse a misspelt `patient` or `split`: ignoring it would silently change the split."""
    name = plain(heading)
    for meant in difflib.get_close_matches(name, absent, n=1, cutoff=0.75):
        if len(name) <= len(meant) + 2:
            raise Unusable(f"is the column {heading!r} `{meant}`? Rename or remove it")
    if re.fullmatch(r"image[0-9]+", name):
        raise Unusable(
            f"the column {heading!r} is out of sequence. "
            "Name the channels `image`, `image_2`, `image_3` and so on"
        )


def _used(*groups: Sequence[Template]) -> set[int]:
    return {index for group in groups for template in group for index in template.indices}


def choose_columns(
    table: Table, layout: LayoutConfig, masks: bool, paths: Paths, is_class: Callable[[str], bool]
) -> Columns:
    """Take the columns that `layout` names, and recognise the others."""
    headings = table.headings
    labels = [_stated(headings, text) for text in layout.labels]
    label_columns = _used(labels) or set(_matching(headings, "mask" if masks else "class"))
    images = [_stated(headings, text) for text in layout.images]
    images = images or _images(table, paths, label_columns)
    marks = not masks and (len(labels) > 1 or any(map(is_class, layout.labels)))
    if marks:
        labels = [Template(each.parts, headings[each.indices[0]]) for each in labels]
    elif not labels and masks:
        labels = _masks(table, _used(images))
    elif not labels:
        labels, marks = _classes(table, _used(images), is_class)
    for name, found in (("image", images), ("label", labels)):
        if not found:
            raise NoLabels(
                f"has no header with the columns `image` and `label`: none of "
                f"{some(map(repr, headings), 12)} is recognised as `{name}`. Rename one, or name "
                f"it with `layout: {{{name}: ...}}` (for `init`, --{name})"
            )
    free = [i for i in range(len(headings)) if i not in _used(labels)]
    patient = _patient(table, layout.patient, free)
    if layout.split:
        split = None if fold(layout.split) == NO_COLUMN else _position(headings, layout.split)
    else:
        split = _one(headings, "split")
    read = {*_used(images, labels), split, headings.index(patient.heading) if patient else None}
    unread = [index for index, heading in enumerate(headings) if heading and index not in read]
    known = {"patient": patient or layout.patient, "split": split is not None or layout.split}
    for index in unread:
        _refuse_near_miss(headings[index], [name for name in known if not known[name]])
    return Columns(images, labels, marks, patient, split, unread)
