"""Keeping what a site prints, warns and raises at the site. Ray would send it to the driver."""

import contextlib
import io
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO, cast

from secure_fl.errors import DataError, SecureFLError

LOG = "site.log"
PROBLEM = "problem.txt"


def note(home: Path, text: str) -> None:
    """Tell the site's own operator."""
    _append(home / LOG, f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {text}\n")


def note_failure(home: Path, error: Exception) -> None:
    """Log `error`, and leave its text apart as well if it cannot name a patient."""
    deliberate = isinstance(error, SecureFLError)
    note(home, str(error) if deliberate else "".join(traceback.format_exception(error)))
    with contextlib.suppress(OSError):
        (home / PROBLEM).unlink(missing_ok=True)
    if deliberate and not isinstance(error, DataError):
        _append(home / PROBLEM, str(error))


def _append(path: Path, text: str) -> None:
    # A log that cannot be written must not stop the site, nor send the text anywhere else.
    with (
        contextlib.suppress(OSError),
        open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.write(text.encode(errors="backslashreplace"))


class _Diversion(io.TextIOBase):
    """A library that is imported during a call may keep this stream, so it outlives the call."""

    log: Path | None = None

    def write(self, text: str) -> int:
        if self.log is None:
            return sys.stderr.write(text)
        _append(self.log, text)
        return len(text)


_DIVERSION = _Diversion()


@contextlib.contextmanager
def diverted(home: Path) -> Iterator[None]:
    """Send Python's standard streams, and the logging that uses them, to the site's log."""
    stream = cast(TextIO, _DIVERSION)
    handlers = [(handler, handler.stream) for handler in _console_handlers()]
    _DIVERSION.log = home / LOG
    try:
        for handler, _ in handlers:
            handler.stream = stream
        with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            yield
    finally:
        _DIVERSION.log = None
        for handler, original in handlers:
            handler.stream = original


@contextlib.contextmanager
def diverted_descriptors(home: Path) -> Iterator[None]:
    """Also catch what native libraries write. Only for a process that displays nothing."""
    try:
        log = os.open(home / LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        log = os.open(os.devnull, os.O_WRONLY)
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in originals:
            os.dup2(log, descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(log)


def _console_handlers() -> set["logging.StreamHandler[Any]"]:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return {
        handler
        for logger in (logging.root, *logging.root.manager.loggerDict.values())
        for handler in getattr(logger, "handlers", ())
        # A handler with no stream of its own looks up `sys.stderr` each time.
        if isinstance(handler, logging.StreamHandler)
        and "stream" in vars(handler)
        and handler.stream in consoles
    }
