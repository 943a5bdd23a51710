"""Matching images with masks by the words that their paths share.

A word that occurs among both the images and the masks, such as `case07` or `slice3`, says which
case a file belongs to. A word that occurs on one side only, such as `flair` or `liver`, says what
the file is within its case.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

from secure_fl.data.cases import SIDE_NAMES
from secure_fl.data.formats.files import channel_of
from secure_fl.data.layouts.walk import Item
from secure_fl.data.layouts.words import IMAGE, MASK, tokens, words

UNNAMED_CHANNEL = "channelx"
Words = tuple[str, ...]
_NUMBERED_MASK = re.compile(rf"(?<![a-z])({MASK.pattern})[-_ ]?[0-9]{{1,2}}$", re.IGNORECASE)


@dataclass(frozen=True)
class Pair:
    """The files of one case, each with what its path calls it."""

    images: Sequence[tuple[str, Item]]
    masks: Sequence[tuple[str, Item]]


Names = Callable[[Item], Sequence[str]]
"""Gives the names in a file's path, outermost first, with whatever could mislead taken out."""


def _within(part: Words, later: Sequence[Words]) -> bool:
    return any(each[at : at + len(part)] == part for each in later for at in range(len(each)))


class _PathWords:
    """The words in the paths of all images, or of all masks."""

    def __init__(
        self, items: Sequence[Item], split: Callable[[str], list[str]], names: Names
    ) -> None:
        self.parts = {item: [split(name) for name in names(item)] for item in items}
        self.words = {item: list(chain(*parts)) for item, parts in self.parts.items()}
        self.stem_counts = Counter(item.stem for item in items)
        self.counts = Counter(word for own in self.words.values() for word in set(own))
        self.constant = {word for word, count in self.counts.items() if count == len(items)}

    def by_key(self, shared: set[str], once: bool) -> dict[Words, list[Item]]:
        """Group files by their shared words. With `once`, `p1/p1_ct` has the key of `p1/ct`."""
        groups = defaultdict(list)
        for item, parts in self.parts.items():
            keys = [tuple(word for word in part if word in shared) for part in parts]
            kept = (
                key for at, key in enumerate(keys) if not (once and _within(key, keys[at + 1 :]))
            )
            groups[tuple(chain(*kept))].append(item)
        return groups

    def is_numbered_alone(self, item: Item, shared: set[str]) -> bool:
        """Whether a file has a number that few others have, and the other side lacks."""
        own = (word for word in self.words[item] if word not in shared and not word.isalpha())
        return any(2 * self.counts[word] < len(self.words) for word in own)


def _channel(item: Item, images: _PathWords, shared: set[str]) -> str:
    other = images.constant | set(SIDE_NAMES)
    own = [word for word in images.words[item] if word not in shared and word not in other]
    return "_".join(dict.fromkeys(word for word in own if not IMAGE.fullmatch(word)))


def _structure(item: Item, masks: _PathWords, images: _PathWords) -> str:
    """Name a mask by the words of its path that neither say `mask` nor belong to the case."""
    stem = masks.parts[item][-1]
    own = [word for word in tokens(item.stem) if not MASK.fullmatch(word)]
    # `rib_left_1` keeps its number, though some patient may have it too.
    stands_alone = own and own[0].isalpha() and own[0] not in images.counts
    if not (stands_alone and masks.stem_counts[item.stem] > 1 and masks.constant.isdisjoint(own)):
        other = SIDE_NAMES.keys() | (masks.constant - set(stem))
        own = [w for w in masks.words[item] if w not in images.counts and w not in other]
        own = [word for word in own if not MASK.fullmatch(word)]
    return "_".join(dict.fromkeys(own))


def _pairs(images: _PathWords, masks: _PathWords, once: bool) -> Iterator[Pair]:
    shared = (images.counts.keys() & masks.counts.keys()) - images.constant - masks.constant
    own_images, own_masks = images.by_key(shared, once), masks.by_key(shared, once)
    keys = [key for key in own_images if key in own_masks]
    prefixes = {key[:length] for key in keys for length in range(len(key))}
    for key in keys:
        found, outlines = own_images[key], own_masks[key]
        if key in prefixes or not key:
            # `p1/slice9` has no mask, and `p1/slice8_mask` no image. They are not a pair.
            found = [item for item in found if not images.is_numbered_alone(item, shared)]
            outlines = [item for item in outlines if not masks.is_numbered_alone(item, shared)]
        channels = [_channel(item, images, shared) for item in found]
        if found and outlines and len(set(channels)) == len(found):
            yield Pair(
                sorted(zip(channels, found, strict=True), key=lambda each: each[0]),
                [(_structure(item, masks, images), item) for item in outlines],
            )


def _finely(text: str) -> list[str]:
    """Part `img007` into `img` and `7`, but keep MR's `t1` and `t2` whole."""
    parts = ([each] if re.match("t[12](?![0-9])", each) else words(each) for each in tokens(text))
    return [word for part in parts for word in part]


def _as_they_are(item: Item) -> Sequence[str]:
    return *item.folders, item.stem


def _without_channel(item: Item) -> Sequence[str]:
    """Keep nnU-Net's `_0001` from being taken for the number of a case."""
    case, channel = channel_of(item.stem)
    return *item.folders, case + ("" if channel is None else f" {UNNAMED_CHANNEL}{'x' * channel}")


def _without_mask_number(item: Item) -> Sequence[str]:
    return [_NUMBERED_MASK.sub(r"\1", name) for name in _as_they_are(item)]


def _folders_alone(item: Item) -> Sequence[str]:
    """Keep the 2 in `rib_left_2` from being taken for the number of a case."""
    return *item.folders, ""


def pair_by_words(images: Sequence[Item], masks: Sequence[Item]) -> list[Pair]:
    """Try several ways to cut paths into words, and keep the one that finds the most cases."""
    best: list[Pair] = []
    of_images, of_masks = (
        (_as_they_are, _without_channel),
        (_as_they_are, _without_mask_number, _folders_alone),
    )
    for split, image_names, mask_names in product((tokens, _finely), of_images, of_masks):
        sides = _PathWords(images, split, image_names), _PathWords(masks, split, mask_names)
        for once in (False, True):
            best = max(best, list(_pairs(*sides, once)), key=_score)
        if _score(best) == (min(len(images), len(masks)), len(images) + len(masks)):
            break
    return best


def _score(pairs: Sequence[Pair]) -> tuple[int, int]:
    return len(pairs), sum(len(pair.images) + len(pair.masks) for pair in pairs)


def pair_by_reference(images: Sequence[Item], outlines: Sequence[Item]) -> list[Pair]:
    """Match DICOM outlines with the series that their headers refer to."""
    if not outlines:
        return []
    from secure_fl.data.formats.dicom import outlined_series, series_uid

    series = defaultdict(list)
    for item in images:
        series[series_uid(item.path)].append(item)
    claims = defaultdict(list)
    for outline in outlines:
        found = [item for uid in outlined_series(outline.path) if uid for item in series[uid]]
        if len(found) == 1:
            claims[found[0]].append(("", outline))
    return [Pair([("", image)], own) for image, own in claims.items()]
