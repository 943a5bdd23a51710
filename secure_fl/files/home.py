"""Where a machine keeps what outlives a study."""

import os
from pathlib import Path


def homes_folder() -> Path:
    """By default it is outside the working folder, which Ray uploads."""
    return Path(os.environ.get("SECURE_FL_HOME") or "~/.secure-fl").expanduser().absolute()
