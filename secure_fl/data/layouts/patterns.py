"""A folder's layout as a user states it, such as `{patient}/ct.nii.gz`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.layout import LayoutConfig
from secure_fl.config.text import fold, fold_id
from secure_fl.data.cases import SIDE_NAMES, Case, Concerns, Listing, MaskFile, some
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.classes import plain
from secure_fl.data.layouts.walk import Item, find_items, leave_out
from secure_fl.data.layouts.words import side_in

_PIECE = re.compile(r"(\{[A-Za-z]\w*\}|\*\*/|\*)")
_WITHIN_A_CASE = {"channel", "class"}
_MOST_WILDCARDS = 8

Fields = Mapping[str, str]
Key = tuple[str, ...]


class _Pattern:
    """`{name}` and `*` match within one name, `**/` any folders. The extension may be left out."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = _PIECE.split(text.replace("\\", "/").removeprefix("./").rstrip("/"))
        if any("{" in piece or "}" in piece for piece in pieces[::2]):
            raise Unusable(f"the pattern {text!r} has a stray brace. Write one as `{{patient}}`")
        if len(set(pieces[1::2])) + text.count("*") > _MOST_WILDCARDS:
            raise Unusable(f"the pattern {text!r} has too many wildcards. Use a manifest")
        self.names: list[str] = []
        expression = "".join(
            self._wildcard(piece) if at % 2 else re.escape(piece) for at, piece in enumerate(pieces)
        )
        self._expressions = [
            re.compile(expression.replace("\0", lazy), re.IGNORECASE) for lazy in ("", "?")
        ]

    def _wildcard(self, piece: str) -> str:
        if piece == "**/":
            return "(?:[^/]+/)*"
        name = f"_{len(self.stars)}" if piece == "*" else piece[1:-1].lower()
        if name in self.names:
            return f"(?P={name})"
        self.names.append(name)
        return f"(?P<{name}>[^/]{'*' if piece == '*' else '+'}\0)"

    @property
    def stars(self) -> list[str]:
        return [name for name in self.names if name.startswith("_")]

    def readings(self, item: Item) -> list[Fields]:
        """Return the ways to match a path: `a_b_c` is `{x}_{y}` in two."""
        paths = ("/".join((*item.folders, item.stem)), item.name)
        matches = (each.fullmatch(path) for path in paths for each in self._expressions)
        return [match.groupdict() for match in matches if match]


@dataclass(frozen=True)
class _Match:
    item: Item
    position: int
    """The place in its list of the pattern that matched."""
    readings: Sequence[Fields]


def _matches(patterns: Sequence[_Pattern], items: Sequence[Item], key: str) -> list[_Match]:
    found: dict[Item, _Match] = {}
    for position, pattern in enumerate(patterns):
        own = [_Match(i, position, readings) for i in items if (readings := pattern.readings(i))]
        if not own:
            raise Unusable(
                f"nothing matches the `{key}` pattern {pattern.text!r}. It holds paths such as "
                f"{some((item.name for item in items), 3) or '(no images)'}. Correct the pattern"
            )
        found = {match.item: match for match in own} | found
    return list(found.values())


def _key(fields: Fields, names: Sequence[str]) -> Key:
    return tuple(fold_id(fields[name]) for name in names)


def _key_names(patterns: Sequence[_Pattern], images: Sequence[_Match]) -> list[str]:
    """Choose the wildcards that tie a case's files together: `*` only if the named ones do not."""
    common = [name for name in patterns[0].names if all(name in p.names for p in patterns)]
    names = [name for name in common if name not in _WITHIN_A_CASE]
    named = [name for name in names if name not in patterns[0].stars]
    slots = {(_key(m.readings[0], named), m.position, m.readings[0].get("channel")) for m in images}
    return named if len(slots) == len(images) else names


def _case(images: Sequence[_Match], masks: tuple[MaskFile, ...]) -> Case:
    ordered = sorted(images, key=lambda m: (m.position, fold(m.readings[0].get("channel", ""))))
    channels = tuple(match.readings[0].get("channel", "") for match in ordered)
    fields = ordered[0].readings[0]
    slots = {(match.position, name) for match, name in zip(ordered, channels, strict=True)}
    if len(slots) < len(ordered):
        raise Unusable(
            "are not told apart by the patterns. Put what differs between them in braces, in both "
            "patterns, or as `{channel}`"
        )
    side = None
    if "split" in fields:
        side = SIDE_NAMES.get(fold(fields["split"])) or side_in(fields["split"])
        if side is None:
            raise Unusable(f"has the split {fields['split']!r}. Name it train, val or test")
    named = channels if all(name and not name.isdecimal() for name in channels) else ()
    paths = tuple(match.item.path for match in ordered)
    label = "" if masks else fields["class"]
    return Case(ordered[0].item.name, paths, masks, label, fields.get("patient"), side, named)


def _mask_files(
    masks: Sequence[_Match], patterns: Sequence[_Pattern], names: Sequence[str], keys: set[Key]
) -> Iterator[tuple[Key | None, _Match, MaskFile]]:
    for match in masks:
        fields = next((each for each in match.readings if _key(each, names) in keys), None)
        structure = (fields or {}).get("class")
        if structure is None and len(patterns) > 1:
            raise Unusable("a list of `label` patterns needs `{class}` in each. Or give just one")
        yield (_key(fields, names) if fields else None), match, MaskFile(match.item.path, structure)


def _check(layout: LayoutConfig, images: Sequence[_Pattern], masks: bool) -> None:
    if layout.patient or layout.split:
        raise Unusable(
            "`layout.patient` and `layout.split` name a table's columns. For a folder, write "
            "`{patient}` and `{split}` in the `image` pattern"
        )
    if not images or masks != bool(layout.labels):
        needs = "an `image` and a `label` pattern" if masks else "only an `image` pattern"
        raise Unusable(f"is a folder, so its layout for this task takes {needs}. Correct it")
    if not masks and not all("class" in pattern.names for pattern in images):
        raise Unusable("the `image` pattern must say where the class is. Put `{class}` in it")
    for name in (name for pattern in images for name in pattern.names):
        if name != "patient" and plain(name) in ("patientid", "subject", "participant", "pid"):
            raise Unusable(f"is `{{{name}}}` the patient? Write `{{patient}}`, or another name")


def read_patterns(
    root: Path, layout: LayoutConfig, masks: bool, dims: int, concerns: Concerns
) -> Listing:
    """List the cases under `root` whose paths match a layout's patterns."""
    of_images, of_masks = ([_Pattern(t) for t in each] for each in (layout.images, layout.labels))
    _check(layout, of_images, masks)
    items = find_items(root, dims, Concerns(), outlines=masks)
    outlines = _matches(of_masks, items, "label")
    taken = {match.item for match in outlines}
    images = _matches(of_images, [item for item in items if item not in taken], "image")
    taken |= {match.item for match in images}
    leave_out([item for item in items if item not in taken], "as no pattern matches", concerns)
    names = _key_names([*of_images, *of_masks], images)
    groups: dict[Key, list[_Match]] = defaultdict(list)
    for match in images:
        single = not masks and len(of_images) == 1 and "channel" not in of_images[0].names
        groups[(match.item.name,) if single else _key(match.readings[0], names)].append(match)
    files = defaultdict(list)
    for key, match, file in _mask_files(outlines, of_masks, names, set(groups)):
        files[key].append(file)
        if key is None:
            concerns.problems.append(f"{match.item.name}: has no image. Add one, or move it out")
    cases = []
    for key, own in groups.items():
        try:
            if masks and not files[key]:
                raise Unusable("has no mask. Add one, or move the image out")
            cases.append(_case(own, tuple(files[key])))
        except Unusable as error:
            concerns.problems.append(f"{some((m.item.name for m in own), 3)}: {error}")
    if merged := [c.name for c in cases if c.masks[1:] and not c.masks[0].structure]:
        text = f"{len(merged)} image(s) have several masks, which are merged: {some(merged, 2)}"
        concerns.warn(text, "other")
    return Listing("patterns", tuple(cases), identified=all(case.patient for case in cases))
