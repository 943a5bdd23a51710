"""Adding ciphertexts, which needs no key."""

from collections.abc import Sequence

import numpy as np

from secure_fl.crypto.ciphertexts import (
    MOST_SEEDS,
    Piece,
    add_modulo,
    read_row,
    row_bytes,
    spans,
    squeeze,
)
from secure_fl.crypto.schemes import Scheme


class CiphertextSum:
    """A running sum of rows of fresh ciphertexts. It is hardly larger than one of them."""

    def __init__(self, scheme: Scheme, slots: int) -> None:
        self._scheme = scheme
        self._first = np.zeros(slots, np.uint64)
        self._seeds: list[list[bytes]] = [[] for _ in spans(slots)]

    def add(self, fresh: Piece) -> None:
        """`ValueError` for a malformed row, after which the sum is of no use."""
        scheme, slots = self._scheme, len(self._first)
        if len(fresh) != row_bytes(scheme, slots, 1):
            raise ValueError("its ciphertexts have the wrong length")
        for seeds, each in zip(self._seeds, read_row(scheme, slots, fresh), strict=True):
            add_modulo(self._first[each.slots], each.first, scheme.modulus)
            seeds += each.seeds

    def pieces(self) -> list[Piece]:
        """The row of the sum, for the caller to join."""
        bits, pieces = self._scheme.modulus_bits, list[Piece]()
        for span, second in zip(spans(len(self._first)), self._seconds(), strict=True):
            pieces += squeeze(self._first[span], bits), second
        return pieces

    def _seconds(self) -> Sequence[Piece]:
        if len(self._seeds[0]) <= MOST_SEEDS:
            return [b"".join(seeds) for seeds in self._seeds]
        # Imported here, since an aggregator of small cohorts never needs SEAL in its memory.
        from secure_fl.crypto.seal import Bridge

        with Bridge(self._scheme) as bridge:
            bits = self._scheme.modulus_bits
            return [squeeze(bridge.expand(seeds), bits) for seeds in self._seeds]
