"""An epoch's X25519 keys, and sealing under the secrets agreed with them."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

SEAL_OVERHEAD = 16
# Each sealing key is derived for one message, so a constant nonce is never repeated under it.
_NONCE = bytes(12)


class ExchangeKey:
    """Made afresh for each epoch, and never stored."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, peer: bytes) -> bytes:
        """The secret shared with a peer, to derive keys from. `ValueError` for a weak point."""
        return self._key.exchange(X25519PublicKey.from_public_bytes(peer))


def seal(single_use_key: bytes, secret: bytes) -> bytes:
    return ChaCha20Poly1305(single_use_key).encrypt(_NONCE, secret, None)


def unseal(single_use_key: bytes, sealed: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(single_use_key).decrypt(_NONCE, sealed, None)
    except InvalidTag:
        raise ValueError("a sealed key does not open") from None
