"""The site's own log, which may name patients and so stays at the site."""

import contextlib
import os
import traceback
from datetime import UTC, datetime
from pathlib import Path

from secure_fl.config.text import visible
from secure_fl.errors import DataError, SecureFLError

LOG = "site.log"
PROBLEM = "problem.txt"


def note(home: Path, text: str) -> None:
    """Tell the site's own operator."""
    append(home / LOG, f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {text}\n")


def note_failure(home: Path, error: Exception) -> None:
    """Log `error`, and leave its text apart as well if it cannot name a patient."""
    deliberate = isinstance(error, SecureFLError)
    note(home, str(error) if deliberate else "".join(traceback.format_exception(error)))
    with contextlib.suppress(OSError):
        (home / PROBLEM).unlink(missing_ok=True)
    if deliberate and not isinstance(error, DataError):
        append(home / PROBLEM, str(error))


def append(path: Path, text: str) -> None:
    # A log that cannot be written must not stop the site, nor send the text anywhere else.
    with (
        contextlib.suppress(OSError),
        open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(visible(text).encode())
