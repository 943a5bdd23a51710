"""The BFV key that the sites share. The aggregator's code may not import this module."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tenseal
from tenseal import sealapi

from secure_fl.crypto.ciphertexts import (
    Ciphertext,
    Piece,
    Words,
    add_modulo,
    read_row,
    spans,
    squeeze,
)
from secure_fl.crypto.field import Slots
from secure_fl.crypto.schemes import DEGREE, Scheme
from secure_fl.crypto.seal import Bridge, context, modulus_bits

MOST_KEY_BYTES = 17 * DEGREE
"""A key is two polynomials of 8-byte words, and a few fields."""


@dataclass(frozen=True, eq=False, repr=False)
class Zeros:
    """The encryptions of zero to which one row's slots were added. As secret as those slots."""

    first: Words
    seeds: list[bytes]


class SecretKey:
    """Lives in memory for one epoch. SEAL draws all its randomness from the operating system."""

    def __init__(self, scheme: Scheme, holder: Any) -> None:
        self._scheme, self._holder = scheme, holder
        # Both check that the key belongs to our parameters.
        self._encryptor = sealapi.Encryptor(context(scheme), holder.secret_key().data)
        self._decryptor = sealapi.Decryptor(context(scheme), holder.secret_key().data)

    @classmethod
    def generate(cls, scheme: Scheme) -> Self:
        return cls(
            scheme,
            tenseal.context(
                tenseal.SCHEME_TYPE.BFV,
                DEGREE,
                scheme.prime,
                modulus_bits(scheme),
                encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
                n_threads=1,
            ),
        )

    @classmethod
    def from_bytes(cls, scheme: Scheme, data: bytes) -> Self:
        try:
            return cls(scheme, tenseal.context_from(data, n_threads=1))
        except (ValueError, RuntimeError, TypeError):
            raise ValueError("not a BFV key with this protocol's parameters") from None

    def to_bytes(self) -> bytes:
        data: bytes = self._holder.serialize(
            save_public_key=False,
            save_secret_key=True,
            save_galois_keys=False,
            save_relin_keys=False,
        )
        return data

    def encrypt(self, slots: Slots) -> tuple[list[Piece], Zeros]:
        """A row of fresh ciphertexts, for the caller to join, and the zeros under them.

        These are SEAL's own two steps. Taking the second here saves a passage into SEAL.
        """
        scheme, zeros, row = self._scheme, self._zeros(len(slots)), list[Piece]()
        for span, seed in zip(spans(len(slots)), zeros.seeds, strict=True):
            first = scale(scheme, slots[span])
            add_modulo(first, zeros.first[span], scheme.modulus)
            row += squeeze(first, scheme.modulus_bits), seed
        return row, zeros

    def decrypt(self, row: Piece, count: int, own: Zeros | None = None) -> Slots:
        """BFV is malleable: nothing may depend on the result until its tag has verified.

        With the zeros of a row in the sum, the result is the same, and one seed fewer is expanded.
        """
        slots = np.empty(count, np.int64)
        with Bridge(self._scheme) as bridge:
            read = read_row(self._scheme, count, row)
            lighter = (self._without(each, own) if own else each for each in read)
            # Stage by stage: interleaved, the stages evict each other from the cache.
            ciphertexts = [bridge.ciphertext(c.first, c.second, c.seeds) for c in lighter]
            plaintexts = [sealapi.Plaintext() for _ in ciphertexts]
            for ciphertext, plaintext in zip(ciphertexts, plaintexts, strict=True):
                self._decryptor.decrypt(ciphertext, plaintext)
            for span, plaintext in zip(spans(count), plaintexts, strict=True):
                piece = slots[span]
                # What lies beyond `count` depends on the key, and goes no further.
                coefficients = bridge.slots(plaintext)[: len(piece)]
                piece[: len(coefficients)], piece[len(coefficients) :] = coefficients, 0
        return slots

    def _zeros(self, count: int) -> Zeros:
        zeros = Zeros(np.empty(count, np.uint64), [])
        fresh = [(span, self._encryptor.encrypt_zero_symmetric()) for span in spans(count)]
        with Bridge(self._scheme) as bridge:
            for span, ciphertext in fresh:
                first, seed = bridge.fresh(ciphertext)
                zeros.first[span] = first[: span.stop - span.start]
                zeros.seeds.append(seed)
        return zeros

    def _without(self, total: Ciphertext, zeros: Zeros) -> Ciphertext:
        """Subtract an encryption of zero whose seed is one of several in the sum."""
        seed, modulus = zeros.seeds[total.slots.start // DEGREE], self._scheme.modulus
        if len(total.seeds) > 1 and seed in total.seeds:
            total.seeds.remove(seed)
            add_modulo(total.first, np.uint64(modulus) - zeros.first[total.slots], modulus)
        return total


def scale(scheme: Scheme, slots: Slots) -> Words:
    """Multiply by modulus / prime and round, as BFV does. Off by at most 1/2 + 2^-20.

    Slots become coefficients as they are: only products would need an encoding.
    """
    whole = round(scheme.modulus / scheme.prime)
    rest = slots * ((scheme.modulus - whole * scheme.prime) / scheme.prime)
    scaled: Slots = np.rint(rest, out=rest).astype(np.int64)
    scaled += slots * whole
    return scaled.view(np.uint64)
