"""What one secure sum costs, and the means of measuring it."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from secure_fl.update import Vector


@dataclass
class Cost:
    """The cost of one sum. Every member sends the same values, so their mean is known."""

    bytes_up: int = 0
    bytes_down: int = 0
    error: float = 0.0
    nanoseconds: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.process_time_ns()
        yield
        self.nanoseconds[step] += time.process_time_ns() - start

    def compare(self, mean: Vector, values: Vector) -> None:
        self.error = float(np.abs(mean - values).max())


def peak_memory() -> int:
    """The most bytes that this process has held resident."""
    status = Path("/proc/self/status")
    if status.exists():
        # Linux's `ru_maxrss` would start from the size of the parent process.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
