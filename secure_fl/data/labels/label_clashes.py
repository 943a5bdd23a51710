"""Finding where the names that masks carry disagree with each other, or with the study."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from secure_fl.data.cases import Concerns, Legend, some
from secure_fl.data.labels.classes import Labels, plain
from secure_fl.data.labels.mask_values import show

_PLACEHOLDER = re.compile(r"foreground|class[0-9]+")


def _alike(one: str, other: str) -> bool:
    """Whether two names are spellings of one word, as `tumor` and `tumour` are."""
    one, other = plain(one), plain(other)
    close = difflib.SequenceMatcher(None, one, other).ratio() >= 0.9
    return close and abs(len(one) - len(other)) <= 1 and not re.search("[0-9]", one + other)


def may_mean(name: str, class_name: str) -> bool:
    """Whether a name is a spelling of a class, or the class has no real name."""
    return _alike(name, class_name) or bool(_PLACEHOLDER.fullmatch(plain(class_name)))


def _differ(names: Iterable[str]) -> bool:
    return any(plain(a) != plain(b) and not _alike(a, b) for a, b in combinations(names, 2))


@dataclass(frozen=True)
class NamedValue:
    """A named mask value whose class was taken from the value, and not from the name."""

    index: int
    name: str
    value: int
    mapped: bool
    """`label_map` gives the value's class."""
    contradicts: bool
    """The name is that of another class."""


@dataclass(repr=False)
class MaskNotes:
    """What one case's masks show that can be judged only over all of a site's.

    Unless said otherwise, the last string of each pair is the name of the file.
    """

    has_names: bool = False
    by_name: list[tuple[int, int, str]] = field(default_factory=list)
    """A class, with a value and the name by which that was given the class."""
    by_value: list[tuple[NamedValue, str]] = field(default_factory=list)
    by_position: list[tuple[int, str]] = field(default_factory=list)
    """Values that have no name, and were taken as positions in `classes`."""
    strays: list[tuple[str, str]] = field(default_factory=list)
    """Structures that are no class, and were left as background."""
    absent: list[str] = field(default_factory=list)
    """The classes that the site outlines, but that no named structure of this case shows."""
    doubts: list[tuple[str, str]] = field(default_factory=list)
    """A remark on how a structure was read, and the structure's name."""
    unknown: list[tuple[list[int], str]] = field(default_factory=list)
    """All values of a file in which some have no class."""
    paints: list[tuple[int, str]] = field(default_factory=list)
    """Values and colours that were taken for the study's only structure."""


class NameRecord:
    """How the names in one site's masks were turned into classes."""

    def __init__(self, labels: Labels) -> None:
        self._classes, self._wildcard = labels.classes, labels.any_other is not None
        self._by_name: dict[int, dict[int, str]] = defaultdict(dict)
        self._by_value: dict[NamedValue, str] = {}
        self._by_position: dict[int, str] = {}
        self._strays: dict[str, str] = {}
        self._extra: set[str] = set()

    def add(self, notes: MaskNotes) -> None:
        for index, value, name in notes.by_name:
            self._by_name[index][value] = name
        for named, file in notes.by_value:
            self._by_value.setdefault(named, file)
        for index, file in notes.by_position:
            self._by_position.setdefault(index, file)
        for name, file in notes.strays:
            self._strays.setdefault(name, file)
        # Beside every one of the classes, a stray cannot be another spelling of one.
        self._extra.update(name for name, _ in notes.strays if not notes.absent)

    def unconfirmed(self) -> dict[int, str]:
        """For each class that was read by position, what the masks themselves call it."""
        return {each.index: each.name for each in self._by_value if not each.mapped}

    @property
    def positional(self) -> frozenset[int]:
        return frozenset(self._by_position)

    def conclude(self, concerns: Concerns) -> None:
        """Report names and values that contradict each other, or `classes`."""
        self._judge_strays(concerns)
        if clashes := list(self._clashes()):
            concerns.problems.append(
                f"the masks' segments and values disagree: {some(clashes, 3)}. Give this site a "
                "`label_map` from each name to its class, in place of one by value"
            )
            return
        doubts = [each for each in self._by_value if self._is_doubtful(each)]
        if not doubts:
            return
        read = some(
            f"{each.name!r} (value {show(each.value)}) as {self._classes[each.index]!r}"
            for each in doubts
        )
        text = (
            f"the masks' own names for their segments differ from `classes`, and their values "
            f"would read {read}. Give this site a `label_map` from each name to its class"
        )
        if any(not _alike(each.name, self._classes[each.index]) for each in doubts):
            concerns.problems.append(text)
        else:
            concerns.warn(text.replace("would read", "read"), "label_meaning")

    def _is_doubtful(self, named: NamedValue) -> bool:
        placeholder = _PLACEHOLDER.fullmatch(plain(self._classes[named.index]))
        return named.contradicts or not (named.mapped or placeholder)

    def _clashes(self) -> Iterator[str]:
        for (one, here), (other, there) in combinations(self._by_value.items(), 2):
            renamed = one.value == other.value and _differ([one.name, other.name])
            if renamed or (plain(one.name) == plain(other.name) and one.index != other.index):
                yield (
                    f"{one.name!r} is {show(one.value)} in {here}, and {other.name!r} is "
                    f"{show(other.value)} in {there}"
                )
        for each, file in self._by_value.items():
            for name in set(self._by_name.get(each.index, {}).values()):
                if not each.mapped and _differ([each.name, name]):
                    yield f"{each.name!r} in {file} has the value of {name!r}"
        for index, file in self._by_position.items():
            if moved := [n for v, n in self._by_name.get(index, {}).items() if v != index]:
                yield f"{index} has no name in {file}, and {moved[0]!r} has another value"

    def _judge_strays(self, concerns: Concerns) -> None:
        def resembles_a_class(name: str) -> bool:
            return any(plain(each) in plain(name) for each in self._classes[1:])

        extra = [n for n in self._strays if n in self._extra and not resembles_a_class(n)]
        unknown = [name for name in self._strays if name not in extra]
        where = some((f"{name!r} in {self._strays[name]}" for name in unknown), 8)
        if unknown and self._wildcard:
            concerns.warn(
                f"`'*'` in `label_map` leaves out segments that may be a class by another name: "
                f"{where}. List each in `label_map`, with its class or as {self._classes[0]}",
                "label_meaning",
            )
        elif unknown:
            concerns.problems.append(
                f"the masks hold segments that are not in `classes`: {where}. Give this site a "
                f"`label_map` from each name to its class; `'*': {self._classes[0]}` in it leaves "
                "out all that it does not list"
            )
        if extra and not self._wildcard:
            concerns.warn(
                f"the segments {some(map(repr, extra))} are not in `classes`, and are left out",
                "label_meaning",
            )


def judge_legend(
    legend: Legend, labels: Labels, regions: Mapping[str, Sequence[str]] | None, concerns: Concerns
) -> None:
    """Compare the regions and the ignored value of a data set's description with the study."""
    mapped = labels.mapped_values
    if set(legend.ignored) - set(mapped) and "ignore" in map(plain, labels.classes):
        concerns.problems.append(
            "dataset.json's `ignore` marks what nobody annotated, and is no class to learn. "
            "Remove it from `classes`"
        )

    def class_of(value: int) -> int:
        named = labels.named(legend.names[value]) if value in legend.names else None
        return mapped.get(value, value if named is None else named)

    ours = {plain(name): set(map(labels.named, parts)) for name, parts in (regions or {}).items()}
    unused = []
    for name, values in legend.regions.items():
        theirs, single = set(map(class_of, values)), labels.named(name)
        stated = ours.get(plain(name), None if single is None else {single})
        if stated is None:
            unused.append(name)
        elif stated != theirs:
            concerns.problems.append(
                f"dataset.json's region {name!r} is the union of the values "
                f"{some(sorted(values), 20)}, but the study gives that name to something else. "
                "List a class for each value, and the union under `regions`, as `init` does"
            )
    if unused and not regions:
        concerns.warn(
            f"dataset.json's regions {some(map(repr, unused))} are not learnt or scored. "
            "To have them, list them under `regions`",
            None,
        )


@dataclass(frozen=True, repr=False)
class ValueUse:
    """How one site's mask values became classes, where no name or `label_map` said how."""

    names: Mapping[int, str] = field(default_factory=dict)
    """What the site's masks call each such class."""
    unnamed: frozenset[int] = frozenset()
    """The classes whose values have no name at all."""


def between_sites(uses: Mapping[str, ValueUse], classes: Sequence[str], concerns: Concerns) -> None:
    """Report sites that seem to number their masks differently."""
    remedy = "Give each a `label_map`"
    for (a, one), (b, other) in combinations(uses.items(), 2):
        for index in sorted(one.names.keys() & other.names.keys()):
            if _differ(names := [one.names[index], other.names[index]]):
                concerns.problems.append(
                    f"the class {classes[index]!r} would be {names[0]!r} at {a}, but "
                    f"{names[1]!r} at {b}. {remedy}"
                )
        own = [sorted(one.unnamed - other.unnamed), sorted(other.unnamed - one.unnamed)]
        if all(own):
            concerns.problems.append(
                f"only {a}'s masks hold {some(own[0])} and only {b}'s hold {some(own[1])}, so they "
                f"may number one structure differently. {remedy}, or say with `annotates` which "
                "classes each outlines"
            )
