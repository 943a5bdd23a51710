"""Rows of ciphertexts as bytes, and their addition. Nothing here needs or accepts a key.

A ciphertext is two polynomials, and slot i decrypts from coefficient i of the first and all of
the second. So the last ciphertext of a row leaves out the coefficients that hold no slot.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tenseal import sealapi

from secure_fl.crypto.schemes import DEGREE, Scheme
from secure_fl.crypto.seal import SEED_BYTES, Bridge, Words, context

SLOT_MULTIPLE = 16
"""A row holds a multiple of this many slots, so that its coefficients fill whole words."""


def row_bytes(scheme: Scheme, slots: int, *, seeded: bool) -> int:
    """A fresh ciphertext is seeded: it carries a seed in place of its second polynomial."""
    return slots * scheme.modulus_bits // 8 + -(-slots // DEGREE) * _second_bytes(scheme, seeded)


class CiphertextSum:
    """A running sum of rows of fresh ciphertexts."""

    def __init__(self, scheme: Scheme, slots: int) -> None:
        self._scheme, self._slots = scheme, slots
        self._totals: list[Any] = []

    def add(self, fresh: bytes | memoryview) -> None:
        """`ValueError` for a malformed row, after which the sum is of no use."""
        evaluator = sealapi.Evaluator(context(self._scheme))
        with Bridge(self._scheme) as bridge:
            row = read_row(bridge, fresh, self._slots, seeded=True)
            if not self._totals:
                self._totals = list(row)
                return
            for total, ciphertext in zip(self._totals, row, strict=True):
                evaluator.add_inplace(total, ciphertext)

    def to_bytes(self) -> bytes:
        with Bridge(self._scheme) as bridge:
            return write_row(bridge, self._totals, self._slots, seeded=False)


def write_row(bridge: Bridge, ciphertexts: Iterable[Any], slots: int, *, seeded: bool) -> bytes:
    bits = bridge.scheme.modulus_bits
    pieces: list[bytes | memoryview] = []
    for ciphertext, used in zip(ciphertexts, _slots_in_each(slots), strict=True):
        words, seed = bridge.words(ciphertext, seeded=seeded)
        pieces.append(squeeze(words[:used], bits).data)
        pieces.append(seed if seeded else squeeze(words[DEGREE:], bits).data)
    return b"".join(pieces)


def read_row(bridge: Bridge, row: bytes | memoryview, slots: int, *, seeded: bool) -> Iterator[Any]:
    if len(row) != row_bytes(bridge.scheme, slots, seeded=seeded):
        raise ValueError("its ciphertexts have the wrong length")
    bits, start = bridge.scheme.modulus_bits, 0
    for used in _slots_in_each(slots):
        middle = start + used * bits // 8
        end = middle + _second_bytes(bridge.scheme, seeded)
        words = np.zeros(DEGREE if seeded else 2 * DEGREE, np.uint64)
        expand(bytes(row[start:middle]), bits, out=words[:used])
        if not seeded:
            expand(bytes(row[middle:end]), bits, out=words[DEGREE:])
        yield bridge.ciphertext(words, seed=bytes(row[middle:end]) if seeded else b"")
        start = end


def squeeze(words: Words, bits: int) -> Words:
    """Cut words of 56 or 60 bits into 8 or 16 rows, and keep the last in the others' top bits."""
    shifts = _shifts(bits)
    rows = words.reshape(len(shifts) + 1, -1)
    squeezed: Words = rows[-1] >> shifts
    squeezed <<= np.uint64(bits)
    squeezed |= rows[:-1]
    return squeezed.ravel()


def expand(squeezed: bytes, bits: int, out: Words) -> None:
    shifts = _shifts(bits)
    rows = np.frombuffer(squeezed, "<u8").reshape(len(shifts), -1)
    words = out.reshape(len(shifts) + 1, -1)
    np.bitwise_and(rows, np.uint64(2**bits - 1), out=words[:-1])
    pieces = rows >> np.uint64(bits)
    pieces <<= shifts
    np.bitwise_or.reduce(pieces, out=words[-1])


def _slots_in_each(slots: int) -> list[int]:
    return [min(DEGREE, slots - start) for start in range(0, slots, DEGREE)]


def _second_bytes(scheme: Scheme, seeded: bool) -> int:
    return SEED_BYTES if seeded else DEGREE * scheme.modulus_bits // 8


def _shifts(bits: int) -> Words:
    return np.arange(0, bits, 64 - bits, dtype=np.uint64)[:, None]
