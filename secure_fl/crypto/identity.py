"""A site's long-lived Ed25519 identity: the only key that is ever stored."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secure_fl.crypto.derive import frame
from secure_fl.errors import InputError, SecureFLError

SIGNATURE_BYTES = 64
_PUBLIC_KEY_BYTES = 32


class BadSignature(SecureFLError):
    """The signature is not this key's, over these bytes, for this use."""


@dataclass(frozen=True)
class PublicKey:
    """Verifies a site's signatures. Its text form is the site's entry in a roster."""

    raw: bytes

    def __post_init__(self) -> None:
        if len(self.raw) != _PUBLIC_KEY_BYTES:
            raise ValueError(f"a public key has {_PUBLIC_KEY_BYTES} bytes")

    @classmethod
    def parse(cls, text: str) -> Self:
        # The text is never quoted back: it may be a secret key, pasted by mistake.
        if not (match := re.fullmatch(r"ed25519:([0-9a-fA-F]{64})", text.strip())):
            raise ValueError(
                "not a public key. Use the line that `secure-fl keygen` prints: "
                "`ed25519:` and 64 hexadecimal digits"
            )
        return cls(bytes.fromhex(match[1]))

    def __str__(self) -> str:
        return f"ed25519:{self.raw.hex()}"

    def verify(self, label: str, data: bytes | memoryview, signature: bytes) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.raw).verify(signature, _signed(label, data))
        except InvalidSignature:
            raise BadSignature("the signature does not verify") from None


class Identity:
    """Signs for a site. Cannot be pickled, so it never travels by accident."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public = PublicKey(key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        try:
            key = serialization.load_pem_private_key(pem, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                "not an identity: expected an Ed25519 private key in PEM form, without a "
                "password. Make one with `secure-fl keygen`"
            )
        return cls(key)

    def to_pem(self) -> bytes:
        return self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def sign(self, label: str, data: bytes | memoryview) -> bytes:
        """A signature made under one label never verifies under another."""
        return self._key.sign(_signed(label, data))

    def __repr__(self) -> str:
        return f"Identity({self.public})"


def _signed(label: str, data: bytes | memoryview) -> bytes:
    # Hashed first: Ed25519 would make two slower passes over a message of megabytes.
    return frame("signature/v1", label, hashlib.sha256(data).digest())
