"""A site's long-lived folder, and the identity that it keeps there."""

import os
import stat
from pathlib import Path

from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError
from secure_fl.files.home import homes_folder

IDENTITY = "identity.key"
LEDGER_FOLDER = "ledger"
LEDGER_WITNESS = "ledger.mark"
RUNS = "runs"
REHEARSALS = "rehearsals"


def site_home(name: str) -> Path:
    return homes_folder() / name


def load_identity(folder: Path) -> Identity:
    path = folder / IDENTITY
    try:
        mode, pem = stat.S_IMODE(path.stat().st_mode), path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Make one with `secure-fl keygen`.") from None
    if os.name == "posix" and mode & 0o077:
        raise InputError(f"{path}: other users have access to this key. Run `chmod 600` on it.")
    try:
        return Identity.from_pem(pem)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
