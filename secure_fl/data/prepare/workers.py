"""Working through a site's cases on several threads, and showing how far that has come."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from secure_fl.liveness import note_progress

T = TypeVar("T")

_MOST_THREADS = 8
_SECONDS_A_LINE = 30


def available_memory() -> int:
    """The bytes that this process can still take: of the machine's, or of its container's."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(free, limit - int(psutil.Process().memory_info().rss))
    return free


def thread_count(bytes_each: int = 1) -> int:
    """Allow a thread for each of the site's cores, as far as half of the free memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Ray and `deploy-local` tell a site its share in this way.
    granted = os.environ.get("OMP_NUM_THREADS", "")
    cores = int(granted) if granted.isdecimal() else cores or 1
    return max(1, min(cores, _MOST_THREADS, available_memory() // (2 * bytes_each)))


def in_parallel(
    work: Callable[[T], None], items: Sequence[T], threads: int, advance: Callable[[], None]
) -> None:
    """Call `work` on each item. Threads suffice: decoders, hashes and NumPy release the GIL."""
    with ExitStack() as stack:
        # The readers' own `catch_warnings` restore each other's filters across threads.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        done: Iterator[None] = map(work, items)
        if threads > 1:
            pool = ThreadPoolExecutor(threads)
            stack.callback(pool.shutdown, cancel_futures=True)
            done = pool.map(work, items)
        for _ in done:
            note_progress()
            advance()


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield what to call after each step. Off a terminal, as in a site's log, it prints lines."""
    if total and sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        console = Console(file=sys.stderr)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda: bar.advance(task)
        return
    done, shown = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, shown
        done += 1
        if time.monotonic() > shown + _SECONDS_A_LINE:
            shown = time.monotonic()
            print(f"{title}: {done} of {total}", file=sys.stderr, flush=True)

    yield advance
