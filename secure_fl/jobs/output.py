"""Keeping what a job prints at the site. Ray would send it to the driver."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from secure_fl.federation.site_log import LOG, append


class _Diversion(io.TextIOBase):
    """A library that is imported during a call may keep this stream, so it outlives the call."""

    log: Path | None = None

    def write(self, text: str) -> int:
        if self.log is None:
            return sys.stderr.write(text)
        append(self.log, text)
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
