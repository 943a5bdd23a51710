"""The BFV key that the sites share. The aggregator's code may not import this module."""

from typing import Any, Self

import numpy as np
import tenseal
from tenseal import sealapi

from secure_fl.crypto.ciphertexts import read_row, write_row
from secure_fl.crypto.field import Slots
from secure_fl.crypto.schemes import DEGREE, Scheme
from secure_fl.crypto.seal import Bridge, context, modulus_bits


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

    def encrypt(self, slots: Slots) -> bytes:
        """A row of fresh ciphertexts, one for every `DEGREE` slots."""
        pieces = (slots[start : start + DEGREE] for start in range(0, len(slots), DEGREE))
        with Bridge(self._scheme) as bridge:
            # Stage by stage: interleaved, the stages evict each other from the cache.
            plaintexts = [bridge.plaintext(piece) for piece in pieces]
            ciphertexts = [self._encryptor.encrypt_symmetric(p) for p in plaintexts]
            return write_row(bridge, ciphertexts, len(slots), seeded=True)

    def decrypt(self, summed: bytes | memoryview, count: int) -> Slots:
        """BFV is malleable: nothing may depend on the result until its tag has verified."""
        slots = np.zeros(count, np.int64)
        with Bridge(self._scheme) as bridge:
            ciphertexts = list(read_row(bridge, summed, count, seeded=False))
            plaintexts = [sealapi.Plaintext() for _ in ciphertexts]
            for ciphertext, plaintext in zip(ciphertexts, plaintexts, strict=True):
                self._decryptor.decrypt(ciphertext, plaintext)
            for index, plaintext in enumerate(plaintexts):
                # What lies beyond `count` depends on the key, and goes no further.
                coefficients = bridge.slots(plaintext)[: count - index * DEGREE]
                slots[index * DEGREE :][: len(coefficients)] = coefficients
        return slots
