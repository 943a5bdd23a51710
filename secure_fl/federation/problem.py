"""The text of a site's last failure, kept where the site's own console can show it."""

import contextlib
import traceback
from pathlib import Path

from secure_fl.errors import DataError, SecureFLError
from secure_fl.federation.site_log import append, note

PROBLEM = "problem.txt"


def note_failure(home: Path, error: Exception) -> None:
    """Log `error`, and leave its text apart as well if it cannot name a patient."""
    deliberate = isinstance(error, SecureFLError)
    note(home, str(error) if deliberate else "".join(traceback.format_exception(error)))
    with contextlib.suppress(OSError):
        (home / PROBLEM).unlink(missing_ok=True)
    if deliberate and not isinstance(error, DataError):
        append(home / PROBLEM, str(error))
