"""Telling a folder's masks from its images, by their names and by a look at a few of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from secure_fl.data.formats.files import read_scan, suffix_of
from secure_fl.data.formats.scan import Scan, Unusable
from secure_fl.data.labels.mask_values import numbers_of
from secure_fl.data.layouts.walk import Item, is_outline
from secure_fl.data.layouts.words import MASK, tokens, words

_MOST_TAGS = 24
_MOST_VALUES = 255
_FLAT_SHARE = 0.6
"""In a mask, at least this share of the marked pixels equals the next one."""


def _is_flat(scan: Scan, named: bool) -> bool:
    """Whether a file consists of areas of one value. `named` says that it is called a mask."""
    if scan.segments:
        return True
    if named:
        # A smoothed mask is still a mask, and reading it will say what is wrong with it.
        low, high = float(scan.array.min()), float(scan.array.max())
        middle = np.abs(scan.array - (low + high) / 2) < 0.4 * (high - low)
        if middle.mean() < 0.1:
            return True
    try:
        numbers = numbers_of(scan)
    except Unusable:
        return False
    values, counts = np.unique(numbers, return_counts=True)
    marked = numbers != values[counts.argmax()]
    same = [(np.roll(numbers, 1, axis) == numbers)[marked].sum() for axis in range(2)]
    few = named or len(values) <= _MOST_VALUES
    return bool(few and max(same) >= _FLAT_SHARE * marked.sum())


class _Looks:
    """Reads each file at most once."""

    def __init__(self, dims: int) -> None:
        self._dims = dims
        self._seen: dict[tuple[Path, bool], bool | None] = {}

    def _is_mask(self, path: Path, named: bool) -> bool | None:
        """Returns None for a file that cannot be read."""
        if path.is_dir() and not named:
            return False  # A whole series is slow to read, and hardly ever a mask.
        if (path, named) not in self._seen:
            self._seen[path, named] = None
            for dims in (self._dims, 5 - self._dims):
                with suppress(Unusable):
                    self._seen[path, named] = _is_flat(read_scan(path, dims, mask=True), named)
                    break
        return self._seen[path, named]

    def are_masks(self, items: Sequence[Item], named: bool = False) -> bool:
        """Look at the largest file, which is the likeliest to be an image, and at three more."""
        largest = max(items, key=_size)
        sample = dict.fromkeys((largest, items[0], items[len(items) // 2], items[-1]))
        found = False
        for item in sample:
            if (is_mask := self._is_mask(item.path, named)) is False:
                return False
            found |= bool(is_mask)
        return found


def _size(item: Item) -> float:
    with suppress(OSError):
        return float("inf") if item.path.is_dir() else item.path.stat().st_size
    return 0


def _by_tag(items: Iterable[Item], skip: int = 0) -> dict[str, list[Item]]:
    """Group items under each word of their paths, and under their extension."""
    tagged = defaultdict(list)
    for item in items:
        text = " ".join((*item.folders[skip:], item.stem))
        tags = {tag for tag in (*tokens(text), *words(text)) if not tag.isdecimal()}
        for tag in sorted(tags | {suffix_of(item.path)}):
            tagged[tag].append(item)
    return tagged


def _named(items: Sequence[Item], looks: _Looks, skip: int = 0) -> set[Item]:
    groups = [own for tag, own in _by_tag(items, skip).items() if MASK.fullmatch(tag)]
    found: set[Item] = set()
    for group in sorted(groups, key=len, reverse=True):
        if len(group) < len(items) and not found >= set(group) and looks.are_masks(group, True):
            found.update(group)
    return found


def named_masks(items: Sequence[Item], dims: int) -> set[Item]:
    """Among the images in classes' folders, find those that are called masks and look like it."""
    return _named(items, _Looks(dims), skip=1) | {item for item in items if is_outline(item.path)}


def find_masks(items: Sequence[Item], dims: int) -> tuple[set[Item], bool]:
    """Return the masks among a folder's files, and whether any are known as such by name."""
    looks = _Looks(dims)
    outlines = {item for item in items if is_outline(item.path)}
    rest = [item for item in items if item not in outlines]
    masks = outlines | _named(rest, looks)
    named = bool(masks)
    rest = [item for item in rest if item not in masks]
    if outlines or not rest or (not named and looks.are_masks(rest)):
        return masks, named
    groups = sorted(_by_tag(rest).values(), key=len, reverse=True)
    for group in groups[:_MOST_TAGS] + _same_stems(rest):
        left = [item for item in group if item not in masks]
        if 1 < len(left) < len(items) - len(masks) and looks.are_masks(left):
            masks.update(left)
    return masks, named


def _same_stems(items: Sequence[Item]) -> list[list[Item]]:
    """Group files such as every case's `liver.nii.gz`, unless they are numbered slices."""
    stems = defaultdict(list)
    for item in items:
        stems[item.stem].append(item)
    return [own for stem, own in stems.items() if not stem[-2:].isdecimal()][: 8 * _MOST_TAGS]
