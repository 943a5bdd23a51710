"""The classes of a starting configuration, and what each site needs to read its labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from operator import itemgetter

from secure_fl.config.text import fold_id
from secure_fl.data.cases import Legend, some
from secure_fl.data.guess import Guess
from secure_fl.data.labels.classes import findings_in, is_no_finding, plain
from secure_fl.data.labels.mask_values import is_colour, is_paint, show
from secure_fl.errors import DataError

_MOST_CLASSES = 255
_MOST_UNNAMED = 128
_VOID = 255
_NUMBERED = re.compile("class-[0-9]+")
# What radiotherapy planning outlines besides anatomy.
_EQUIPMENT = re.compile(r"body|external|outercontour|couch\w*|table\w*|bolus\w*|isocent(er|re)")


@dataclass
class SiteSettings:
    label_map: dict[int | str, str] = field(default_factory=dict)
    ignore_values: list[int] = field(default_factory=list)
    annotates: list[str] = field(default_factory=list)

    def as_settings(self) -> dict[str, object]:
        """Return them as a study holds them, where a colour is text."""

        def spelt(value: int | str) -> int | str:
            return show(value).strip("'") if isinstance(value, int) and is_colour(value) else value

        return {
            "label_map": {spelt(value): name for value, name in self.label_map.items()} or None,
            "ignore_values": list(map(spelt, self.ignore_values)),
            "annotates": self.annotates or None,
        }


@dataclass
class Classes:
    names: list[str]
    sites: list[SiteSettings]
    regions: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """For the person who runs `init`. They may name files."""


def _once(names: Iterable[str]) -> list[str]:
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(plain(name) if name[-1:].isalnum() else fold_id(name), name)
    return list(first.values())


def _labels_of(found: Guess) -> list[str]:
    labels = [case.label for case in found.listing.cases]
    names = [name for label in labels for name in ([label] if isinstance(label, str) else label)]
    if found.task == "multilabel":
        cells = dict.fromkeys(label for label in labels if isinstance(label, str))
        separators = "|" if any("|" in cell for cell in cells) else "|;,"
        names = (
            [name for cell in cells for name in findings_in(cell, separators)] if cells else names
        )
        names = [name for name in names if not is_no_finding(name)]
    return list({fold_id(name): name for name in names}.values())


def label_classes(guesses: Sequence[Guess]) -> Classes:
    """Return the classes or findings as the labels spell them."""
    own = [_labels_of(found) for found in guesses]
    labels = {fold_id(name): name for names in own for name in names}
    if not 2 <= len(labels) <= _MOST_CLASSES:
        raise DataError(
            f"the labels name {len(labels)} class(es) ({some(labels.values())}), and a study takes "
            f"2 to {_MOST_CLASSES}. For masks, use the folders images and labels, or a manifest"
        )
    in_columns = [not isinstance(found.listing.cases[0].label, str) for found in guesses]
    order = (
        list(labels)
        if all(in_columns)
        else sorted(labels, key=lambda k: k.zfill(9 * k.isdecimal()))
    )
    sites = [SiteSettings() for _ in guesses]
    for site, names, columns, found in zip(sites, own, in_columns, guesses, strict=True):
        if columns and found.task == "multilabel" and len(names) < len(labels):
            site.annotates = [labels[fold_id(name)] for name in names]
    return Classes([labels[key] for key in order], sites)


def _structures(guesses: Sequence[Guess]) -> dict[str, set[object]]:
    """Return each name of a segment or a structure's file, with the patients who have it."""
    patients: dict[str, set[object]] = defaultdict(set)
    for site, found in enumerate(guesses):
        for image in found.images:
            for name in image.names:
                patients[name].add((site, image.patient))
        for case in found.listing.cases:
            for file in case.masks:
                if file.structure and not file.tentative:
                    patients[file.structure].add((site, case.patient or case.name))
    return patients


def _named_classes(guesses: Sequence[Guess], result: Classes) -> list[str]:
    """Return the segment names that several patients share. A rarer one may be a patient's."""
    structures = _structures(guesses)
    shared: dict[str, set[object]] = defaultdict(set)
    for name, patients in structures.items():
        shared[plain(name)] |= patients
    names = [name for name in _once(structures) if plain(name) != "background"]
    if rare := [name for name in names if len(shared[plain(name)]) < 2]:
        result.notes.append(
            f"the segments {some(map(repr, rare), 10)} were seen in one patient only, and are left "
            "out of `classes`. Add those that are classes"
        )
    names = [name for name in names if name not in rare]
    equipment = [name for name in names if _EQUIPMENT.fullmatch(plain(name))]
    if len(equipment) == len(names):
        return names
    for site, found in zip(result.sites, guesses, strict=True):
        seen = set(map(plain, _structures([found])))
        site.label_map |= {name: "background" for name in equipment if plain(name) in seen}
    return [name for name in names if name not in equipment]


def _values_of(found: Guess, site: SiteSettings, result: Classes) -> set[int]:
    """Return the values that mark a structure, and ignore those that mean 'not annotated'."""
    legend = found.listing.legend
    values = {value for image in found.images for value in image.values}
    values |= {value for value in legend.names if value and not is_colour(value)}
    values = values.union(*legend.regions.values()) - {0}
    site.ignore_values = list(legend.ignored)
    gaps = {value for value in values if value < 0}
    numbered = values - gaps - {_VOID}
    beside = any(_VOID in image.values and image.values & numbered for image in found.images)
    if beside and numbered >= {1, 2} and max(numbered) < 100:
        gaps.add(_VOID)
    elif beside and numbered == {1} and _VOID not in legend.names:
        result.notes.append(
            "if the mask value 255 means 'not annotated', move it to `ignore_values`"
        )
    if gaps := gaps - set(legend.ignored) - set(legend.names):
        site.ignore_values += sorted(gaps)
        result.notes.append(
            f"the mask value {some(sorted(gaps))} is taken to mean 'not annotated'. If it is a "
            "structure, move it from `ignore_values` to a `label_map`"
        )
    return values - set(site.ignore_values)


def _region_names(legend: Legend) -> dict[int, str]:
    """Name each value that only regions mention after the smallest of them."""
    names: dict[int, str] = {}
    for name, values in sorted(legend.regions.items(), key=lambda each: -len(each[1])):
        names |= dict.fromkeys(values - {0, *legend.names}, name)
    several = {name for name in names.values() if list(names.values()).count(name) > 1}
    return {v: f"{name} ({v})" if name in several else f"{name} only" for v, name in names.items()}


def _is_binary(guesses: Sequence[Guess], values: Sequence[set[int]]) -> bool:
    one_each = all(len(image.values) < 2 for found in guesses for image in found.images)
    painted = all(value == 1 or is_paint(value) for own in values for value in own)
    named = {plain(n) for g in guesses for v, n in g.listing.legend.names.items() if v}
    return (
        one_each and painted and len(named) < 2 and all(sum(map(is_colour, v)) < 2 for v in values)
    )


def _name_values(guesses: Sequence[Guess], values: Sequence[set[int]]) -> list[dict[int, str]]:
    """For each site, the class of each value: by its own description, else by another site's."""
    own = [{**_region_names(g.listing.legend), **g.listing.legend.names} for g in guesses]
    known = {value: name for names in reversed(own) for value, name in names.items() if value}
    everything = sorted(set().union(*values))
    if _is_binary(guesses, values):
        titles = {file.structure for g in guesses for c in g.listing.cases for file in c.masks}
        title = titles.pop() if len(titles) == 1 else None
        name = next(iter(known.values()), title or "foreground")
        return [dict.fromkeys(each, name) for each in values]
    if len(set(everything) - set(known)) > _MOST_UNNAMED:
        raise DataError(
            f"the masks hold {len(everything)} different values. Save them without JPEG or "
            "smoothing, and with one value for each class, not for each object"
        )
    known = {value: f"class-{i}" for i, value in enumerate(everything, 1)} | known
    return [
        {v: names.get(v, known[v]) for v in sorted(each)}
        for each, names in zip(values, own, strict=True)
    ]


def _note_different_values(by_value: Sequence[Mapping[int, str]], result: Classes) -> None:
    """Say if sites may number one structure differently. A `label_map` hides it from `check`."""
    unnamed = [{name for name in own.values() if _NUMBERED.fullmatch(name)} for own in by_value]
    if any(one - other and other - one for one, other in combinations(unnamed, 2)):
        result.notes.append(
            "the sites' masks hold different values, and each is taken for a class of its own. If "
            "some mark the same structure, give them one class in each site's `label_map`"
        )


def _regions(legend: Legend, names: Mapping[int, str]) -> dict[str, list[str]]:
    if not legend.regions:
        return {}
    unions = {**legend.regions, **{name: {value} for value, name in legend.names.items() if value}}
    return {name: [names[v] for v in sorted(own) if v in names] for name, own in unions.items()}


def mask_classes(guesses: Sequence[Guess]) -> Classes:
    """Return the classes that the masks' names and values suggest."""
    result = Classes([], [SiteSettings() for _ in guesses])
    named = _named_classes(guesses, result)
    values = [_values_of(g, site, result) for g, site in zip(guesses, result.sites, strict=True)]
    by_value = _name_values(guesses, values)
    if named and _is_binary(guesses, values) and len(named) == 1:
        by_value = [dict.fromkeys(own, named[0]) for own in values]
    _note_different_values(by_value, result)
    ordered = sorted((each for names in by_value for each in names.items()), key=itemgetter(0))
    result.names = _once(["background", *(name for _, name in ordered), *named])
    if len(result.names) > _MOST_CLASSES:
        raise DataError(f"the masks name {len(result.names)} structures. Keep at most 254")
    result.names += ["foreground"] * (len(result.names) == 1)
    spelt = {plain(name): name for name in result.names}
    for found, site, names in zip(guesses, result.sites, by_value, strict=True):
        names = {value: spelt.get(plain(name), name) for value, name in names.items()}
        # A manifest that `init` writes takes the data set's own description out of play.
        described = () if found.listing.inferred else found.listing.legend.names
        placed = all(v in described or result.names[v:][:1] == [n] for v, n in names.items())
        painted = len(result.names) == 2 and all(v == 1 or is_paint(v) for v in names)
        if not (placed or painted):
            site.label_map = dict([(0, "background"), *names.items(), *site.label_map.items()])
        result.regions = result.regions or _regions(found.listing.legend, names)
    return result
