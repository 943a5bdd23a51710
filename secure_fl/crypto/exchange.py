"""An epoch's X25519 and ML-KEM-768 keys, and sealing under the secrets agreed with them."""

from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from secure_fl.crypto.derive import Field, derive

ENCAPSULATION_BYTES = 1088
SEAL_OVERHEAD = 16
_X25519_BYTES = 32
# Each sealing key is derived for one message, so a constant nonce is never repeated under it.
_NONCE = bytes(12)


class ExchangeKey:
    """Made afresh for each epoch, and never stored. A weak peer's key raises `ValueError`."""

    def __init__(self) -> None:
        self._curve, self._lattice = X25519PrivateKey.generate(), MLKEM768PrivateKey.generate()
        self.public = self._curve.public_key().public_bytes_raw()
        self.public += self._lattice.public_key().public_bytes_raw()

    def encapsulate(self, peer: bytes, context: Sequence[Field]) -> tuple[bytes, bytes]:
        """A new secret to share with the peer, and the encapsulation that the peer needs for it."""
        secret, sent = MLKEM768PublicKey.from_public_bytes(peer[_X25519_BYTES:]).encapsulate()
        return self._combine(peer, secret, sent, context), sent

    def decapsulate(self, peer: bytes, sent: bytes, context: Sequence[Field]) -> bytes:
        """An altered encapsulation raises nothing, and gives another secret."""
        return self._combine(peer, self._lattice.decapsulate(sent), sent, context)

    def _combine(self, peer: bytes, lattice: bytes, sent: bytes, context: Sequence[Field]) -> bytes:
        """Secret while either X25519 or ML-KEM holds, if the context covers both public keys."""
        curve = self._curve.exchange(X25519PublicKey.from_public_bytes(peer[:_X25519_BYTES]))
        return derive(lattice + curve, "pair/v1", *context, sent)


def seal(single_use_key: bytes, secret: bytes) -> bytes:
    return ChaCha20Poly1305(single_use_key).encrypt(_NONCE, secret, None)


def unseal(single_use_key: bytes, sealed: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(single_use_key).decrypt(_NONCE, sealed, None)
    except InvalidTag:
        raise ValueError("a sealed key does not open") from None
