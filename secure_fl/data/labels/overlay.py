"""Laying the structures of one image over each other, to make one mask."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.scan import Segment, Unusable
from secure_fl.data.labels.classes import plain
from secure_fl.data.samples import IGNORED


class Piece(NamedTuple):
    """One outline of a class."""

    label: int
    pixels: NDArray[np.intp]
    """Flat positions."""
    segment: Segment


def _by_class(pieces: Sequence[Piece]) -> dict[int, list[Piece]]:
    found = defaultdict(list)
    for piece in pieces:
        if piece.label:
            found[piece.label].append(piece)
    return found


def paint(pieces: Sequence[Piece], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Merge structures into one mask. The smaller lies on top, as a tumour on its organ."""
    pixels = {i: np.concatenate([p.pixels for p in own]) for i, own in _by_class(pieces).items()}
    label = np.zeros(shape, np.uint8)
    for index in sorted(pixels, key=lambda i: (i == IGNORED, -len(pixels[i]), i)):
        label.flat[pixels[index]] = index
    return label


def _overlaps(pieces: Sequence[Piece]) -> Iterator[tuple[Segment, Segment, float]]:
    """Yield the pairs that overlap, and the share of the larger one that they have in common."""
    owners = np.zeros(max(piece.pixels.max(initial=0) for piece in pieces) + 1, np.uint16)
    for number, piece in enumerate(pieces, 1):
        shared = np.bincount(owners[piece.pixels])[1:]
        for other, count in ((pieces[i], shared[i]) for i in np.flatnonzero(shared).tolist()):
            yield other.segment, piece.segment, count / max(len(piece.pixels), len(other.pixels))
        owners[piece.pixels] = number


def drawn_twice(pieces: Sequence[Piece]) -> Iterator[int]:
    """Yield the classes that seem to have a second version, and not only several parts.

    Raises `Unusable` for two files whose headers name different readers.
    """
    for index, own in _by_class(pieces).items():
        if index == IGNORED or len(own) == 1:
            continue
        origins = {(plain(p.segment.name), p.segment.source, p.segment.author) for p in own}
        twice = len(origins) > len({name for name, *_ in origins})
        for one, other, share in _overlaps(own):
            namesakes = plain(one.name) == plain(other.name)
            two_readers = len({one.author, other.author} - {""}) == 2
            if namesakes and two_readers and one.source != other.source:
                raise Unusable(
                    f"holds {one.name!r} as drawn by two readers. Keep one reader's file, or name "
                    "it in a manifest"
                )
            twice |= namesakes or two_readers or share > 0.25
        yield from [index] * bool(twice)
