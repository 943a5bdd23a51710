"""What the names of an image's files, or a data set's description, say of its channels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from secure_fl.config.data import channel_key
from secure_fl.data.formats.files import channel_of, stem_of
from secure_fl.data.formats.scan import Unusable

# By `channel_key`: well-known channels, and the `Modality` that DICOM gives each.
MODALITIES = {
    "ct": "CT",
    "pet": "PT",
    **dict.fromkeys(("mr", "t1", "t1ce", "t2", "flair", "adc", "dwi"), "MR"),
}
# nnU-Net also uses a channel's name to choose its normalisation. These name no channel.
_NO_NAMES = ("", "zscore", "nonct", "nonorm", "rescaleto01", "rgbto01")
_FOLDERS_SEARCHED = 2
_MOST_WORDS_IN_A_NAME = 4


class _Mention(NamedTuple):
    """Where a path names a channel."""

    folders_up: int
    words: slice
    key: str


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _parts(path: Path) -> list[list[str]]:
    """Return the words of a file's name, and of each folder above it, nearest first."""
    return [_words(stem_of(path)), *(_words(folder.name) for folder in path.parents)]


def _find(path: Path, keys: Sequence[str]) -> _Mention | None:
    """Find a channel's name in a path. The last and longest wins: `t1_ce` is not `t1`."""
    for level, words in enumerate(_parts(path)[: 1 + _FOLDERS_SEARCHED]):
        for stop in range(len(words), 0, -1):
            for start in range(max(0, stop - _MOST_WORDS_IN_A_NAME), stop):
                if (key := channel_key("".join(words[start:stop]))) in (*keys, *MODALITIES):
                    return _Mention(level, slice(start, stop), key)
    return None


def _keys_found(paths: Sequence[Path], keys: Sequence[str]) -> list[str]:
    """Return the channel that each path names, of `keys` and the well-known ones, or else ""."""
    return [found.key if (found := _find(path, keys)) else "" for path in paths]


def named_channel(path: Path, names: Sequence[str]) -> tuple[int, object] | None:
    """Return which of `names` a path shows, and the rest of it, which an image's files share."""
    keys = [channel_key(name) for name in names]
    if not (found := _find(path, keys)) or found.key not in keys:
        return None
    parts = _parts(path)
    del parts[found.folders_up][found.words]
    return keys.index(found.key), tuple(map(tuple, parts))


def is_numbered(paths: Sequence[Path]) -> bool:
    """Whether these are `case_0000`, `case_0001` and so on, in order."""
    named = [channel_of(stem_of(path)) for path in paths]
    return named == [(named[0][0], number) for number in range(len(paths))]


def channel_tags(paths: Sequence[Path]) -> tuple[str, ...]:
    """Return the words in which the files of one image differ, as `("t2", "flair")`, or nothing.

    They may hold part of a patient's id, so use them only if every image gives the same.
    """
    if len(paths) < 2 or is_numbered(paths):
        return ()
    known = _keys_found(paths, ())
    if all(known) and len(set(known)) == len(paths):
        return tuple(known)
    for level in range(min(1 + _FOLDERS_SEARCHED, *(len(path.parts) for path in paths))):
        words = [_parts(path)[level] for path in paths]
        common = set.intersection(*map(set, words))
        tags = ["_".join(word for word in own if word not in common) for own in words]
        # `t1` beside `t1_late` has no word of its own.
        tags = [tag or key for tag, key in zip(tags, known, strict=True)]
        if all(tags) and len(set(map(channel_key, tags))) == len(paths):
            return tuple(tags)
    return ()


def are_names(stated: Sequence[str]) -> bool:
    keys = {channel_key(name) for name in stated}
    return len(keys) == len(stated) > 0 and keys.isdisjoint(_NO_NAMES)


def order_by_names(own: Sequence[str], wanted: Sequence[str]) -> list[int]:
    keys = [channel_key(name) for name in own]
    if any(channel_key(name) not in keys for name in wanted):
        raise Unusable(
            f"has the channel{'s' * (len(own) > 1)} {', '.join(own)}, but `channel_names` is "
            f"{', '.join(wanted)}. Supply those channels, under those names"
        )
    return [keys.index(channel_key(name)) for name in wanted]


def order_by_paths(paths: Sequence[Path], wanted: Sequence[str]) -> list[int] | None:
    """Return which file holds each wanted channel, or None if their names do not settle it.

    Raises `Unusable` where the names contradict `wanted`.
    """
    if len(paths) < 2 or is_numbered(paths):
        return None
    keys = [channel_key(name) for name in wanted]
    found = _keys_found(paths, keys)
    if all(found.count(key) == 1 for key in keys):
        return [found.index(key) for key in keys]
    if len(set(found)) == 1:  # A word that all share, such as the name of their folder.
        return None
    known = all(key in MODALITIES for key in keys)
    for path, own, key in zip(paths, found, keys, strict=False):
        if own != key and (own in keys or (known and own not in ("", "mr"))):
            raise Unusable(
                f"its file {path.name} is named like the channel {own}, where {key} is expected. "
                f"Give one file for each of {', '.join(wanted)}, with that name in its own"
            )
    return None


def own_order(
    paths: Sequence[Path], stated: Sequence[str], wanted: Sequence[str]
) -> tuple[str, ...]:
    """Return the channels in the order in which a site lists them, where `predict` needs that.

    It does if the study names none, or if the site's files do not show their channels' names.
    """
    stated = tuple(stated) if are_names(stated) and len(stated) > 1 else ()
    if not wanted:
        return stated or channel_tags(paths)
    return stated if len(paths) == 1 or is_numbered(paths) else ()


def order_clashes(orders: Mapping[tuple[str, ...], str]) -> Iterator[str]:
    """Yield a problem for the same channels in two orders. Each order comes with who has it."""
    first: dict[frozenset[str], tuple[str, ...]] = {}
    for order, owner in orders.items():
        keys = list(map(channel_key, order))
        other = first.setdefault(frozenset(keys), order)
        # Bare numbers, such as those of series, say nothing of what a channel shows.
        if keys != list(map(channel_key, other)) and not any(map(str.isdecimal, keys)):
            yield (
                f"{owner}: has its channels as {', '.join(order)}, but {orders[other]} as "
                f"{', '.join(other)}. List them in one order, or set `channel_names`"
            )
