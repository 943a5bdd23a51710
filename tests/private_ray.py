"""What the tests that start Ray have in common."""

import contextlib
import ctypes
import functools
import os
import subprocess
import time

import psutil

CLONE_NEWNET = 0x40000000
PATIENCE = 600


@functools.cache
def _namespace():
    """One for the whole session: threads that Ray starts in this process stay in it for good."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "unshare"):
        return None
    outer = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    if libc.unshare(CLONE_NEWNET) != 0:
        return None
    inner = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    finally:
        libc.setns(outer, CLONE_NEWNET)
    return libc, inner, outer


@contextlib.contextmanager
def loopback_only():
    """Put this thread, and what it starts, where there is no other network. Yields whether it did.

    That takes privileges. Without them, Ray's switches alone keep it on loopback.
    """
    if _namespace() is None:
        yield False
        return
    libc, inner, outer = _namespace()
    assert libc.setns(inner, CLONE_NEWNET) == 0
    try:
        yield True
    finally:
        libc.setns(outer, CLONE_NEWNET)


def until(condition, patience=PATIENCE, pause=0.25):
    """Wait for `condition()` to give something true, and return that."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living
