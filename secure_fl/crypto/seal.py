"""The passage of arrays into and out of SEAL.

SEAL's Python bindings move bulk data only through files in SEAL's own format. That format stays
inside this module: peers send bare coefficients of fixed size, which are wrapped here, so their
bytes never reach a decompressor or steer SEAL's parser.
"""

import os
import struct
import tempfile
from functools import cache
from typing import Any, Self

import numpy as np
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi

from secure_fl.crypto.field import Slots
from secure_fl.crypto.schemes import DEGREE, Scheme
from secure_fl.errors import RunError

Words = NDArray[np.uint64]

SEED_BYTES = 64

_HEADER = struct.Struct("<HBBBBHQ")
_PLAINTEXT_FIELDS = struct.Struct("<32sQd")
_CIPHERTEXT_FIELDS = struct.Struct("<4Q?QQQdQ")
_ARRAY_PREFIX_BYTES = _HEADER.size + 8
_BLAKE2XB = b"\x01"
_LARGEST_SAVED_BYTES = 1 << 18


def modulus_bits(scheme: Scheme) -> list[int]:
    """Ciphertexts use the first modulus only. TenSEAL needs a second, for keys we never use."""
    return [scheme.modulus_bits, 49]


@cache
def context(scheme: Scheme) -> Any:
    """Built from public parameters alone. SEAL refuses any below 128-bit security."""
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(DEGREE, modulus_bits(scheme)))
    parameters.set_plain_modulus(scheme.prime)
    return sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)


class Bridge:
    """Converts through one nameless file. Not to be shared between threads.

    Where the system has no memory files, the file may reach a disk, so only ciphertexts use it.
    """

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._in_memory = hasattr(os, "memfd_create")
        self._decompressor = zstandard.ZstdDecompressor()
        if self._in_memory:
            self._descriptor = os.memfd_create("secure-fl")
            self._path = f"/proc/self/fd/{self._descriptor}"
        else:
            self._descriptor, self._path = tempfile.mkstemp(prefix="secure-fl-")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        if not self._in_memory:
            os.unlink(self._path)  # noqa: PTH108

    def plaintext(self, slots: Slots) -> Any:
        """Slots become coefficients as they are: only products would need an encoding."""
        if not self._in_memory:
            terms = [f"{slot:X}x^{power}" for power, slot in enumerate(slots.tolist())]
            return sealapi.Plaintext(" + ".join(reversed(terms)).removesuffix("x^0"))
        fields = _PLAINTEXT_FIELDS.pack(bytes(32), len(slots), 1.0)
        return self._load(sealapi.Plaintext(), fields, slots)

    def slots(self, plaintext: Any) -> Slots:
        """The coefficients, without the zeros that SEAL drops from the end."""
        if not self._in_memory:
            return np.fromiter(map(plaintext.data, range(plaintext.coeff_count())), np.int64)
        start = _PLAINTEXT_FIELDS.size + _ARRAY_PREFIX_BYTES
        return np.frombuffer(self._save(plaintext), "<i8", plaintext.coeff_count(), start)

    def ciphertext(self, words: Words, seed: bytes) -> Any:
        """From two polynomials, or the first and the seed of the second. May be a peer's."""
        tail = _seed_record(seed)
        try:
            return self._load(sealapi.Ciphertext(), _ciphertext_fields(self.scheme), words, tail)
        except RuntimeError:
            raise ValueError("a ciphertext is out of range") from None

    def words(self, ciphertext: Any, *, seeded: bool) -> tuple[Words, bytes]:
        """The inverse of `ciphertext`."""
        saved = self._save(ciphertext)
        start = _CIPHERTEXT_FIELDS.size + _ARRAY_PREFIX_BYTES
        end = start + 8 * DEGREE * (1 if seeded else 2)
        seed = saved[-SEED_BYTES:] if seeded else b""
        tail = _seed_record(seed)
        if not saved.startswith(_ciphertext_fields(self.scheme)) or saved[end:] != tail:
            raise RunError("TenSEAL saves ciphertexts in an unknown form. Install tenseal 0.3.18")
        return np.frombuffer(saved, "<u8", (end - start) // 8, start), seed

    def _load(self, target: Any, fields: bytes, array: Words | Slots, tail: bytes = b"") -> Any:
        counted = _header(8 + array.nbytes) + len(array).to_bytes(8, "little")
        header = _header(len(fields) + len(counted) + array.nbytes + len(tail))
        data = b"".join([header, fields, counted, array.data, tail])
        if os.pwrite(self._descriptor, data, 0) != len(data):
            raise RunError("there is no room for a temporary file. Free some memory or disk")
        target.load(context(self.scheme), self._path)
        return target

    def _save(self, source: Any) -> bytes:
        source.save(self._path)
        compressed = os.pread(self._descriptor, _LARGEST_SAVED_BYTES, _HEADER.size)
        return self._decompressor.decompress(compressed, max_output_size=_LARGEST_SAVED_BYTES)


@cache
def _ciphertext_fields(scheme: Scheme) -> bytes:
    return _CIPHERTEXT_FIELDS.pack(*context(scheme).first_parms_id(), False, 2, DEGREE, 1, 1.0, 1)


@cache
def _header(following: int) -> bytes:
    """SEAL's header for so many uncompressed bytes."""
    ours = sealapi.Serialization.SEALHeader()
    version = ours.version_major, ours.version_minor
    return _HEADER.pack(ours.magic, _HEADER.size, *version, 0, 0, _HEADER.size + following)


def _seed_record(seed: bytes) -> bytes:
    return _header(1 + len(seed)) + _BLAKE2XB + seed if seed else b""
