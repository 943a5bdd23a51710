"""The site's own log, which may name patients and so stays at the site."""

import contextlib
import os
from datetime import UTC, datetime
from pathlib import Path

from secure_fl.config.text import visible

LOG = "site.log"


def note(home: Path, text: str) -> None:
    """Tell the site's own operator."""
    append(home / LOG, f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {text}\n")


def append(path: Path, text: str) -> None:
    # A log that cannot be written must not stop the site, nor send the text anywhere else.
    with (
        contextlib.suppress(OSError),
        open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(visible(text).encode())
