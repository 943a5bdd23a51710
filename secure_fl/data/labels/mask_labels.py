"""From a case's mask files to one class index for each pixel.

A name decides the class wherever there is one: a segment's, a file's, or the one that the data
set's description gives a value. Otherwise the value does.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.cases import Legend, MaskFile
from secure_fl.data.formats.scan import Scan, Segment, Unusable
from secure_fl.data.labels.classes import Labels, plain
from secure_fl.data.labels.label_clashes import MaskNotes, NamedValue
from secure_fl.data.labels.mask_values import (
    is_colour,
    is_paint,
    numbers_of,
    parse_value,
    values_in,
)
from secure_fl.data.samples import IGNORED

_DEFAULT_NAME = re.compile(r"(segment|segmentation|label|roi|structure|mask|untitled)?[0-9]*")

Label = NDArray[np.uint8]
Piece = tuple[int, NDArray[np.intp]]
"""A class, and the flat positions of some of its pixels."""


class ReportedLater(Unusable):
    """A mask's classes are not known. `MaskConcerns` reports all such masks together."""


def is_default_name(name: str) -> bool:
    """Whether a name is one that an editor gives a new segment, such as `Segment_1`."""
    return bool(_DEFAULT_NAME.fullmatch(plain(name)))


def is_stack(mask: Scan) -> bool:
    """Whether a mask is a set of structures that may overlap, and not one image of values."""
    return bool(mask.segments) and (len(mask.array) > 1 or bool(mask.ids.instance))


def _paint(pieces: Iterable[Piece], shape: tuple[int, ...]) -> Label:
    """Merge structures into one mask. The smaller lies on top, as a tumour on its organ."""
    by_class: dict[int, list[NDArray[np.intp]]] = defaultdict(list)
    for index, pixels in pieces:
        if index:
            by_class[index].append(pixels)
    label = np.zeros(shape, np.uint8)
    for index in sorted(by_class, key=lambda i: (i == IGNORED, -sum(map(len, by_class[i])), i)):
        label.flat[np.concatenate(by_class[index])] = index
    return label


class MaskLabels:
    """Decodes one case's masks, and writes into `notes` what they showed."""

    def __init__(
        self, labels: Labels, legend: Legend, ignored: Iterable[int | str], notes: MaskNotes
    ) -> None:
        self._labels, self._legend, self._notes = labels, legend, notes
        self._values = labels.mapped_values
        self._ignored = {*map(parse_value, ignored), *legend.ignored} - set(self._values)

    def decode(self, files: Sequence[MaskFile], read: Callable[[Path], Scan]) -> Label:
        """Return a case's class indices. `read` gives a file on the grid of the case's image."""
        wanted = [file for file in files if self._structure(file) != 0]
        masks = ((file, read(file.path)) for file in wanted or files[:1])
        pieces: list[Piece] = []
        for file, mask in masks:
            if len(files) == 1 and not is_stack(mask) and (file.tentative or not file.structure):
                return self._label_image(file, mask)
            pieces += self._pieces(file, mask)
            shape = mask.shape
        unknown = [file for file in files if file.structure and not self._is_known(file)]
        self._note_extra({index for index, _ in pieces}, [str(f.structure) for f in unknown])
        return _paint(pieces, shape)

    def _note_extra(self, found: Collection[int], strays: Iterable[str]) -> None:
        if all(index in found for index in range(1, len(self._labels.classes))):
            self._notes.extra += strays

    def _is_known(self, file: MaskFile) -> bool:
        return file.tentative or self._by_name(str(file.structure)) is not None

    def _structure(self, file: MaskFile) -> int | None:
        """Return the class of a file that holds one structure: 0 if the study has none such."""
        if not file.structure or file.tentative:
            return None
        self._notes.has_names = True
        if not self._is_known(file):
            self._notes.strays.append((file.structure, file.path.name))
        return self._by_name(file.structure) or 0

    def _by_name(self, name: str) -> int | None:
        index = self._labels.named(name)
        if index is None and plain(name) == "background":
            return 0
        return self._labels.any_other if index is None else index

    def _pieces(self, file: MaskFile, mask: Scan) -> Iterator[Piece]:
        if (index := self._structure(file)) is not None:
            numbers = mask.array.any(axis=0) if mask.segments else numbers_of(mask)
            ignored = np.isin(numbers, [value for value in self._ignored if value is not None])
            yield index, np.flatnonzero((numbers != 0) & ~ignored)
            yield IGNORED, np.flatnonzero(ignored)
        elif is_stack(mask):
            yield from self._segments(file.path, mask)
        else:
            label = self._label_image(file, mask)
            yield from ((index, np.flatnonzero(label == index)) for index in values_in(label))

    def _segments(self, path: Path, mask: Scan) -> Iterator[Piece]:
        self._notes.has_names = True
        found, strays = set(), []
        for segment in mask.segments:
            pixels = np.flatnonzero(mask.array[segment.layer] == segment.value)
            if (index := self._segment_class(segment, mask, path)) is not None:
                found.add(index)
                yield index, pixels
            elif len(pixels):
                strays.append(segment.name)
                self._notes.strays.append((segment.name, path.name))
        self._note_extra(found, strays)

    def _segment_class(self, segment: Segment, mask: Scan, path: Path) -> int | None:
        numbered = [each.value for each in mask.segments].count(segment.value) == 1
        by_value = segment.value in self._values or is_default_name(segment.name)
        if numbered and by_value and self._labels.named(segment.name) is None:
            index = self._value_class(segment.value, segment.name, path, alone=False)
            if index is not None:
                return index
        return self._by_name(segment.name)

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
        if 0 < value < len(self._labels.classes):
            return value
        if not (alone and len(self._labels.classes) == 2 and is_paint(value)):
            return None
        if is_colour(value):
            self._notes.colours.append((value, path.name))
        return 1
