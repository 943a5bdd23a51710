"""Hashes and key derivation. Every use has its own versioned label."""

import hashlib

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

Field = bytes | str | int

KEY_BYTES = 32
DIGEST_BYTES = 32


def frame(label: str, *fields: Field) -> bytes:
    """Join fields, each behind its length, so that no two lists under one label collide."""
    encoded = [_encode(field) for field in (f"secure-fl/{label}", *fields)]
    return b"".join(len(field).to_bytes(4, "big") + field for field in encoded)


def digest(label: str, *fields: Field) -> bytes:
    return hashlib.sha256(frame(label, *fields)).digest()


def derive(secret: bytes, label: str, *fields: Field) -> bytes:
    """A key that is independent of those for any other label or fields."""
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=frame(label, *fields)).derive(secret)


def _encode(field: Field) -> bytes:
    if isinstance(field, bytes):
        return field
    return field.encode() if isinstance(field, str) else int(field).to_bytes(8, "big", signed=True)
