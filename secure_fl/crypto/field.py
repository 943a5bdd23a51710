"""Vectors modulo a plaintext prime, in which masks and tags live."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Slots = NDArray[np.int64]

_LIMB_BITS = 27
_BLOCK = 1 << 14


def uniform(key: bytes, count: int, prime: int) -> Slots:
    """Residues from AES-256 in counter mode. Rejection keeps them free of bias."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def draw(wanted: int) -> Slots:
        words = np.frombuffer(stream.update(bytes(8 * wanted)), "<u8")
        drawn: Slots = (words // np.uint64(2**64 // prime)).view(np.int64)
        return drawn if drawn.max(initial=0) < prime else drawn[drawn < prime]

    residues = draw(count)
    while len(residues) < count:
        residues = np.concatenate([residues, draw(count - len(residues))])
    return residues


def reduce(integers: Slots, prime: int) -> Slots:
    """`integers % prime`, which NumPy computes several times more slowly."""
    multiples = integers // prime
    multiples *= prime
    return np.subtract(integers, multiples, out=multiples)


def dot(left: Slots, right: Slots, prime: int) -> int:
    """The exact inner product of two vectors of residues, each under 2^54."""
    total = 0
    for start in range(0, len(left), _BLOCK):
        a, b = left[start : start + _BLOCK], right[start : start + _BLOCK]
        rounded = a.astype(np.float64)
        total += _exact_dot(a, rounded, b & (2**_LIMB_BITS - 1))
        total += _exact_dot(a, rounded, b >> _LIMB_BITS) << _LIMB_BITS
    return total % prime


def _exact_dot(residues: Slots, rounded: NDArray[np.float64], limbs: Slots) -> int:
    """Unsigned arithmetic gives the result modulo 2^64, and floating point the bits above.

    The result is under 2^(54 + 27 + 14), so in any order of addition the estimate is off by less
    than 2^(95 + 15 - 53): far less than the 2^63 that would make the answer ambiguous.
    """
    low = int(np.dot(residues.view(np.uint64), limbs.view(np.uint64)))
    estimate = int(np.einsum("i,i", rounded, limbs.astype(np.float64)))
    return low + ((estimate - low + 2**63) >> 64 << 64)
