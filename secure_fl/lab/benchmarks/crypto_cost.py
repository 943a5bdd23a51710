"""What one secure sum costs, and the means of measuring it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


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
