"""The plain, timestamped log of `coordinate` and `join`."""

import contextlib
import sys
from datetime import datetime

from secure_fl.federation.lines import Lines
from secure_fl.federation.progress import Listener


def plain_log() -> Listener:
    """A listener that prints a line with the time for each event that an operator needs."""
    # Bound now, because a site in this process diverts `sys.stdout` while it works.
    stream = sys.stdout

    def show(text: str) -> None:
        # A closed terminal must not end a study.
        with contextlib.suppress(OSError):
            stream.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}\n")
            stream.flush()

    return Lines(show)
