"""A job in a process of its own, which the gate talks to over a socket and ends if it hangs."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from secure_fl.federation import work
from secure_fl.federation.codes import Refusal
from secure_fl.liveness import note_progress

Launcher = Callable[[], AbstractContextManager[socket.socket]]
"""Starts a job's process, and gives the socket to it. Leaving the context ends the process."""


class JobProcess:
    """`seconds` is how long the job may go without progress."""

    def __init__(self, launch: Launcher, seconds: float) -> None:
        self._stack = contextlib.ExitStack()
        self._link = self._stack.enter_context(launch())
        self._link.settimeout(seconds)
        self.close = self._stack.close

    def call(self, request: work.Work, answer: work.Ask) -> work.Work:
        message = self._exchange(request)
        while isinstance(message, work.ASKS):
            message = self._exchange(answer(message))
        return message

    def _exchange(self, message: work.Work) -> work.Work:
        try:
            work.send(self._link, message)
            while isinstance(message := work.receive(self._link), work.Progress):
                note_progress()
        except TimeoutError:
            raise Refusal("late", "The job made no progress, and was ended.") from None
        except (EOFError, OSError):
            raise Refusal("died", "The job's process ended in the middle of its work.") from None
        return message


@contextlib.contextmanager
def child(threads: int | None = None, downloads: bool = True) -> Iterator[socket.socket]:
    """A `Launcher` for a fresh interpreter, which inherits none of this process's memory."""
    # A core dump would leave the gate's keys, or the job's images, on the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A proxy's address may hold a password, which a job that downloads nothing has no use for.
    kept = {k: v for k, v in os.environ.items() if downloads or not k.lower().endswith("_proxy")}
    kept["PYTHONPATH"] = os.pathsep.join(sys.path)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "secure_fl.jobs",
                str(theirs.fileno()),
                *["downloads"] * downloads,
            ],
            stdin=subprocess.DEVNULL,
            env=kept | ({"OMP_NUM_THREADS": str(threads)} if threads else {}),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        try:
            yield ours
        finally:
            process.kill()
            process.wait()
