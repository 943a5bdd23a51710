"""An invitation's secret is a signing key, so that it never has to travel to the coordinator."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fl.crypto.derive import derive
from secure_fl.crypto.identity import Identity


def invitation_key(secret: bytes) -> Identity:
    return Identity(Ed25519PrivateKey.from_private_bytes(derive(secret, "invitation/v1")))
