"""The cases that a site's manifest or folder lists, and what is wrong with them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from secure_fl.caveat_sentences import SENTENCES
from secure_fl.caveats import Caveat
from secure_fl.config.text import visible
from secure_fl.data.formats.scan import Unusable

Side = Literal["train", "val", "test"]
SIDES: tuple[Side, ...] = ("train", "val", "test")
SIDE_NAMES: dict[str, Side] = {
    **dict.fromkeys(("train", "training"), SIDES[0]),
    **dict.fromkeys(("val", "valid", "validate", "validation"), SIDES[1]),
    **dict.fromkeys(("test", "testing"), SIDES[2]),
}
MAX_CASES = 1_000_000
_EXAMPLES = 5

Marks = Mapping[str, str]
"""One row's cells in a table that has a column for each class, by heading."""


class NoLabels(Unusable):
    """Data holds no labels of the kind that was sought, though it may hold another kind."""


class UnclearMasks(Unusable):
    """Data holds masks, but which image each belongs to, or which to use, is not clear."""


@dataclass(frozen=True, repr=False)
class MaskFile:
    """A file, or a DICOM folder, that outlines something in an image."""

    path: Path
    structure: str | None = None
    """What the file's name or column calls its content, where each structure has a file."""
    tentative: bool = False
    """All of the site's masks have this name, so it may be a mere title, such as `manual`."""


@dataclass(frozen=True, repr=False)
class Case:
    """One image with its label, not yet read."""

    name: str
    """The image's path from the manifest or the folder."""
    images: tuple[Path, ...]
    """One file or DICOM folder, or one for each channel."""
    masks: tuple[MaskFile, ...] = ()
    label: str | Marks = ""
    """Where there are no masks: the class or findings, as the site spells them."""
    patient: str | None = None
    side: Side | None = None
    channels: tuple[str, ...] = ()
    """What the data calls each channel, if it says."""
    row: Sequence[str] = field(default=(), compare=False)
    """Its cells in a manifest."""


@dataclass(frozen=True, repr=False)
class Legend:
    """What a data set's own description says of its mask values."""

    names: Mapping[int, str] = field(default_factory=dict)
    regions: Mapping[str, frozenset[int]] = field(default_factory=dict)
    """Structures that are unions of values, and may overlap."""
    ignored: tuple[int, ...] = ()
    """Values that mark what nobody annotated."""


@dataclass(frozen=True, repr=False)
class Listing:
    """The cases that a site's manifest or folder lists."""

    layout: str
    cases: tuple[Case, ...]
    identified: bool = False
    """The patients come from real ids, not from file or folder names."""
    legend: Legend = Legend()
    listed: bool = False
    """A table or a datalist names the files, which therefore need not exist."""
    inferred: bool = False
    """The layout is none of the fixed ones, but was worked out from the files."""
    inferred_ids: str = ""
    """Where the patient ids were found, if they were guessed: "the folders", for example."""
    possible_ids: tuple[str, ...] = ()
    """Columns that are not read, but look as if they held patient ids."""
    headings: tuple[str, ...] = ()
    """Of a manifest."""


@dataclass(repr=False)
class Concerns:
    """Problems and warnings about a site's data. They name files, so they stay at the site."""

    problems: list[str] = field(default_factory=list)
    """Each one stops a study."""
    warnings: list[str] = field(default_factory=list)
    _caveats: dict[str, Caveat | None] = field(default_factory=dict)

    def warn(self, text: str, caveat: Caveat | None) -> None:
        """Add a warning. `caveat` is None if it does not bear on the model or its scores."""
        self.warnings.append(text := visible(text))
        self._caveats[text] = caveat

    def add(self, other: "Concerns") -> None:
        self.problems += other.problems
        self.warnings += other.warnings
        self._caveats |= other._caveats

    def shorten(self) -> None:
        """Keep a few examples of each kind of problem, and count the rest. The remedy tells it."""
        kinds = defaultdict(list)
        for text in map(visible, self.problems):
            kinds["its mask" in text, re.sub("[0-9]", "", text.rpartition(". ")[2])].append(text)
        self.problems = []
        for texts in kinds.values():
            self.problems += texts if len(texts) <= 2 * _EXAMPLES else texts[:_EXAMPLES]
            if len(texts) > 2 * _EXAMPLES:
                self.problems[-1] += f". There are {len(texts):,} such problems in all"

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        found = {self._caveats.get(text, "other") for text in self.warnings}
        return tuple(caveat for caveat in SENTENCES if caveat in found)


def shared_note(names: Sequence[str], note: str) -> str:
    return f"{len(names)} of the images ({some(names, 2)}) {note}"


def some(items: Iterable[object], most: int = 5) -> str:
    """Join the first few items for a message, and count the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")
