"""Making a party's key. The gate only ever reads one."""

from pathlib import Path

from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError
from secure_fl.files.atomic import write_atomically
from secure_fl.storage.home import IDENTITY, load_identity
from secure_fl.storage.policy_file import write_policy_template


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


def set_up_home(home: Path, site: str) -> str:
    """Give a site a key and a starter policy, unless it has them. Returns the public key."""
    if not (home / IDENTITY).exists():
        create_identity(home)
    public = str(load_identity(home).public)
    write_policy_template(home, site, public)
    return public
