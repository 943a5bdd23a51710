"""From a case's mask files to one class index for each pixel.

A name decides the class wherever there is one: a segment's, a file's, or the one that the data
set's description gives a value. Otherwise the value does.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.cases import Legend, MaskFile
from secure_fl.data.formats.scan import Scan, Segment, Unusable
from secure_fl.data.labels.classes import Labels, plain
from secure_fl.data.labels.label_clashes import MaskNotes, NamedValue, may_mean
from secure_fl.data.labels.mask_values import (
    is_paint,
    numbers_of,
    parse_value,
    values_in,
)
from secure_fl.data.labels.overlay import Piece, drawn_twice, paint
from secure_fl.data.samples import IGNORED

_DEFAULT_NAME = re.compile(r"(segment|segmentation|label|roi|structure|mask|untitled)?([0-9]*)")
_TWICE = "are drawn more than once, perhaps by several readers, and are merged"
_PARTS = "are merged from all the segments of their files"
_RENUMBERED = "are read by their number, though their name has another. Map each name to its class"

Label = NDArray[np.uint8]


class ReportedLater(Unusable):
    """A mask's classes are not known. `MaskConcerns` reports all such masks together."""


def is_default_name(name: str) -> bool:
    """Whether a name is one that an editor gives a new segment, such as `Segment_1`."""
    return bool(_DEFAULT_NAME.fullmatch(plain(name)))


def is_stack(mask: Scan) -> bool:
    """Whether a mask is a set of structures that may overlap, and not one image of values."""
    return bool(mask.segments) and (len(mask.array) > 1 or bool(mask.segments[0].source))


class MaskLabels:
    """Decodes one case's masks, and writes into `notes` what they showed."""

    def __init__(
        self, labels: Labels, legend: Legend, ignored: Iterable[int | str], notes: MaskNotes
    ) -> None:
        self._labels, self._legend, self._notes = labels, legend, notes
        self._values = labels.mapped_values
        self._ignored = {*map(parse_value, ignored), *legend.ignored} - set(self._values)
        self._elsewhere: set[int] = set()

    def decode(
        self, files: Sequence[MaskFile], read: Callable[[Path], Scan], expected: Collection[int]
    ) -> Label:
        """Return a case's class indices.

        `read` gives a file on the grid of the case's image. The site outlines the `expected`
        classes.
        """
        wanted = [file for file in files if self._structure(file) != 0]
        masks = ((file, read(file.path)) for file in wanted or files[:1])
        found: dict[tuple[int, Segment], Piece] = {}  # Two columns may name the same file.
        unnamed = 0
        for file, mask in masks:
            if len(files) == 1 and not is_stack(mask) and (file.tentative or not file.structure):
                label = self._label_image(file, mask)
                if mask.segments:
                    self._note_absent(values_in(label), expected)
                return label
            found |= {(piece.label, piece.segment): piece for piece in self._pieces(file, mask)}
            shape = mask.shape
            unnamed += not (mask.segments or self._structure(file))
        pieces, classes = list(found.values()), self._labels.classes
        twice = {*drawn_twice(pieces), *(piece.label for piece in pieces if unnamed > 1)}
        self._notes.doubts += [(_TWICE, classes[index]) for index in sorted(twice - {IGNORED})]
        if self._notes.has_names:
            self._note_absent([piece.label for piece in pieces if len(piece.pixels)], expected)
        return paint(pieces, shape)

    def _note_absent(self, drawn: Iterable[int], expected: Collection[int]) -> None:
        absent = set(expected).difference(drawn, self._elsewhere)
        self._notes.absent += [self._labels.classes[index] for index in sorted(absent)]

    def _note_left_out(self, name: str, index: int | None, path: Path) -> None:
        """Note a structure that no setting names, if it becomes background."""
        unlisted = self._labels.named(name) is None and plain(name) != "background"
        if index is None or (index == self._labels.any_other == 0 and unlisted):
            self._notes.strays.append((name, path.name))

    def _structure(self, file: MaskFile) -> int | None:
        """Return the class of a file that holds one structure: 0 if the study has none such."""
        if not file.structure or file.tentative:
            return None
        self._notes.has_names = True
        self._note_left_out(file.structure, index := self._by_name(file.structure), file.path)
        return index or 0

    def _by_name(self, name: str) -> int | None:
        index = self._labels.named(name)
        if index is None and plain(name) == "background":
            return 0
        return self._labels.any_other if index is None else index

    def _pieces(self, file: MaskFile, mask: Scan) -> Iterator[Piece]:
        index = self._structure(file)
        named = {self._labels.named(each.name) for each in mask.segments} - {None, 0, IGNORED}
        if index and named and index not in named:
            raise Unusable(f"is given as {file.structure!r}, but names another class. Rename it")
        whole = Segment(file.structure or "", source=str(file.path))
        if index == 0:
            return
        if index and not named:
            yield from self._one_structure(index, whole, mask)
        elif is_stack(mask):
            yield from self._segments(file.path, mask)
        else:
            label = self._label_image(file, mask)
            marked = filter(None, values_in(label))
            yield from (Piece(each, np.flatnonzero(label == each), whole) for each in marked)

    def _one_structure(self, index: int, whole: Segment, mask: Scan) -> Iterator[Piece]:
        """Read a file that is given for one class, and in which no segment names a class."""
        own = [each for each in mask.segments if self._labels.named(each.name) != 0]
        self._notes.doubts += [(_PARTS, whole.name)] * (len(own) > 1)
        if is_stack(mask):
            for each in own:
                yield self._piece(self._labels.named(each.name) or index, each, mask, whole.source)
            return
        numbers = numbers_of(mask)
        ignored = np.isin(numbers, [value for value in self._ignored if value is not None])
        yield Piece(index, np.flatnonzero((numbers != 0) & ~ignored), whole)
        yield Piece(IGNORED, np.flatnonzero(ignored), whole)

    def _piece(self, index: int, segment: Segment, mask: Scan, path: Path | str) -> Piece:
        if segment.fault:
            raise Unusable(f"outlines {segment.name!r}, which {segment.fault}")
        self._notes.doubts += [(note, segment.name) for note in segment.notes]
        self._elsewhere.update([index] * segment.elsewhere)
        pixels = np.flatnonzero(mask.array[segment.layer] == segment.value)
        return Piece(index, pixels, replace(segment, source=segment.source or str(path)))

    def _segments(self, path: Path, mask: Scan) -> Iterator[Piece]:
        self._notes.has_names = True
        for segment in mask.segments:
            if index := self._segment_class(segment, mask, path):
                yield self._piece(index, segment, mask, path)
            elif segment.elsewhere or np.any(mask.array[segment.layer] == segment.value):
                self._note_left_out(segment.name, index, path)

    def _segment_class(self, segment: Segment, mask: Scan, path: Path) -> int | None:
        """Go by a segment's name, then by a number that the site maps, its code, or its number."""
        name, number, classes = segment.name, segment.number, self._labels.classes
        numbered = number > 0 and [each.number for each in mask.segments].count(number) == 1
        is_position = numbered and number < len(classes) and len(mask.array) == 1
        if (index := self._labels.named(name)) is not None:
            self._notes.by_name += [(index, number, name)] * is_position
            return index
        mapped, unnamed = numbered and number in self._values, is_default_name(name)
        # Editors code every segment as tissue unless told otherwise.
        coded = None if plain(segment.code) == "tissue" else self._labels.named(segment.code)
        if unnamed and not mapped and coded is not None:
            return coded
        fits = is_position and len(mask.segments) < len(classes) and may_mean(name, classes[number])
        if mapped or fits or (numbered and unnamed):
            index = self._value_class(number, name, path, alone=False)
            self._note_renumbered(segment, index)
        return self._by_name(name) if index is None else index

    def _note_renumbered(self, segment: Segment, index: int | None) -> None:
        """An export may number `Segment_2` as 1, if the first was empty."""
        match = _DEFAULT_NAME.fullmatch(plain(segment.name))
        by_position = index == segment.number and not self._values and self._labels.classes[2:]
        if by_position and match and match[2] and int(match[2]) != index:
            self._notes.doubts.append((_RENUMBERED, segment.name))

    def _label_image(self, file: MaskFile, mask: Scan) -> Label:
        numbers = numbers_of(mask)
        values = values_in(numbers)
        marked = [value for value in values if value and value not in self._ignored]
        names = self._names_of(file, mask, marked)
        alone = len(marked) == 1
        indices = [self._value_class(v, names.get(v, ""), file.path, alone) for v in values]
        if None in indices:
            self._notes.unknown.append((values, file.path.name))
            raise ReportedLater
        for segment in (each for each in mask.segments if each.value in marked):
            index = indices[values.index(segment.value)]
            self._note_left_out(segment.name, index, file.path)
            if segment.value not in names:
                self._note_renumbered(segment, index)
        if indices == values:
            return numbers.astype(np.uint8)
        classes = np.array(indices, dtype=np.uint8)
        if numbers.dtype != np.uint8:
            return classes[np.searchsorted(values, numbers)]
        # A table spares a volume's mask eight bytes a voxel.
        table = np.zeros(256, np.uint8)
        table[values] = classes
        return np.asarray(table[numbers])

    def _names_of(self, file: MaskFile, mask: Scan, marked: list[int]) -> dict[int, str]:
        names = dict(self._legend.names)
        if file.structure and not self._values and self._labels.named(file.structure) is not None:
            self._notes.has_names = True
            binary = len(marked) == 1 and (marked[0] == 1 or is_paint(marked[0]))
            names |= {marked[0]: file.structure} if binary else {}
        for segment in mask.segments:
            self._notes.has_names = True
            if self._labels.named(segment.name) is not None or not is_default_name(segment.name):
                names[segment.value] = segment.name
        return names

    def _value_class(self, value: int, name: str, path: Path, alone: bool) -> int | None:
        """Return the class of a value. `alone` says that it is the mask's only structure."""
        if value in self._ignored:
            return IGNORED
        if name and (index := self._labels.alias(name)) is not None:
            return index
        named = self._by_name(name) if name else None
        if value in self._values:
            index = self._values[value]
        elif named is not None and (value or self._labels.named(name) is not None):
            self._notes.by_name.append((named, value, name))
            return named
        else:
            index = self._unnamed_class(value, path, alone)
        if index is not None and value and not is_default_name(name):
            contradicts = self._labels.named(name) not in (None, index)
            by_value = NamedValue(index, name, value, value in self._values, contradicts)
            self._notes.by_value.append((by_value, path.name))
        elif index and value not in self._values:
            self._notes.by_position.append((index, path.name))
        return index

    def _unnamed_class(self, value: int, path: Path, alone: bool) -> int | None:
        if value == 0:
            return 0
        if self._values or self._labels.any_other is not None:
            return self._labels.any_other
        if alone and len(self._labels.classes) == 2 and (value == 1 or is_paint(value)):
            self._notes.paints.append((value, path.name))
            return 1
        return value if 0 < value < len(self._labels.classes) else None
