"""Rows of ciphertexts as bytes, and their addition. Nothing here needs or accepts a key.

A ciphertext is two polynomials, and slot i decrypts from coefficient i of the first and all of
the second. So the last ciphertext of a row leaves out the coefficients that hold no slot.

The second polynomial of a fresh ciphertext is expanded from a public seed, and that of a sum is
the sum of its members'. So a row carries either those seeds or the polynomial itself.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_fl.crypto.schemes import DEGREE, Scheme

Words = NDArray[np.uint64]
Piece = bytes | memoryview

SLOT_MULTIPLE = 16
"""A row holds a multiple of this many slots, so that its coefficients fill whole words."""
SEED_BYTES = 64
MOST_SEEDS = 3
"""Seeds halve a sum, but every site must expand each one. So larger sums carry the polynomial."""


class Ciphertext(NamedTuple):
    slots: slice
    first: Words
    seeds: list[bytes]
    second: Words | None
    """None where the seeds stand for it."""


def row_bytes(scheme: Scheme, slots: int, members: int) -> int:
    """The size of a sum of so many fresh rows."""
    return slots * scheme.modulus_bits // 8 + len(spans(slots)) * _second_bytes(scheme, members)


def members_in(scheme: Scheme, slots: int, row: Piece) -> int:
    """Count the seeds in each ciphertext. Returns `MOST_SEEDS + 1` if it has the polynomial."""
    for members in range(1, MOST_SEEDS + 2):
        if len(row) == row_bytes(scheme, slots, members):
            return members
    raise ValueError("its ciphertexts have the wrong length")


def read_row(scheme: Scheme, slots: int, row: Piece) -> Iterator[Ciphertext]:
    """Yield a row's ciphertexts, as numbers of a fixed size. Raises `ValueError` if malformed."""
    members, rest = members_in(scheme, slots, row), memoryview(row)
    for span in spans(slots):
        middle = (span.stop - span.start) * scheme.modulus_bits // 8
        end = middle + _second_bytes(scheme, members)
        first = _polynomial(scheme, rest[:middle])
        if members > MOST_SEEDS:
            yield Ciphertext(span, first, [], _polynomial(scheme, rest[middle:end]))
        else:
            seeds = [bytes(rest[at : at + SEED_BYTES]) for at in range(middle, end, SEED_BYTES)]
            yield Ciphertext(span, first, seeds, None)
        rest = rest[end:]


def add_modulo(total: Words, words: Words, modulus: int) -> None:
    """Add in place. `total` is below the modulus, and `words` at most that."""
    total += words
    # Where the total is below the modulus, the difference wraps round to a larger number.
    np.minimum(total, total - np.uint64(modulus), out=total)


def squeeze(words: Words, bits: int) -> Piece:
    """Cut words of 56 or 60 bits into 8 or 16 rows, and keep the last in the others' top bits."""
    shifts = _shifts(bits)
    rows = words.reshape(len(shifts) + 1, -1)
    squeezed: Words = rows[-1] >> shifts
    squeezed <<= np.uint64(bits)
    squeezed |= rows[:-1]
    return squeezed.astype("<u8", copy=False).data.cast("B")


def unsqueeze(squeezed: Piece, bits: int) -> Words:
    shifts = _shifts(bits)
    words = np.empty((len(shifts) + 1, len(squeezed) // 8 // len(shifts)), "<u8")
    rows = words[:-1]
    rows.data.cast("B")[:] = squeezed
    spare = rows >> np.uint64(bits)
    spare <<= shifts
    np.bitwise_or.reduce(spare, out=words[-1])
    rows &= np.uint64(2**bits - 1)
    return words.ravel()


def spans(slots: int) -> list[slice]:
    """The slots that each ciphertext of a row holds."""
    return [slice(start, min(start + DEGREE, slots)) for start in range(0, slots, DEGREE)]


def _polynomial(scheme: Scheme, squeezed: Piece) -> Words:
    words = unsqueeze(squeezed, scheme.modulus_bits)
    if words.max() >= scheme.modulus:
        raise ValueError("a ciphertext is out of range")
    return words


def _second_bytes(scheme: Scheme, members: int) -> int:
    return members * SEED_BYTES if members <= MOST_SEEDS else DEGREE * scheme.modulus_bits // 8


@cache
def _shifts(bits: int) -> Words:
    return np.arange(0, bits, 64 - bits, dtype=np.uint64)[:, None]
