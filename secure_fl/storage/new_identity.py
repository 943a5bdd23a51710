"""Making a party's key. The gate only ever reads one."""

from pathlib import Path

from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError
from secure_fl.files.atomic import write_atomically
from secure_fl.storage.home import IDENTITY


def create_identity(folder: Path) -> str:
    """Make a signing key that only its owner can read, and return its public half."""
    path = folder / IDENTITY
    if path.exists():
        raise InputError(
            f"{path}: this site already has an identity, which its partners may have pinned. "
            "Keep it, or move it away first."
        )
    identity = Identity.generate()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, identity.to_pem(), mode=0o600)
    return str(identity.public)
