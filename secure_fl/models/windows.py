"""A sliding window over a large image, whose blended logits are read part by part.

The windows and their weights are those of MONAI's `sliding_window_inference` in Gaussian mode.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.liveness import note_progress
from secure_fl.models.window_layout import gaussian, spans

Box = tuple[slice, ...]


def _shared(one: slice, other: slice) -> slice:
    return slice(max(one.start, other.start), min(one.stop, other.stop))


def _within(part: Box, whole: Box) -> Box:
    pairs = zip(part, whole, strict=True)
    return tuple(slice(p.start - w.start, p.stop - w.start) for p, w in pairs)


class Windows:
    """How one image is run through a network, window by window."""

    def __init__(
        self,
        run: Callable[[Sequence[NDArray[np.float32]]], Tensor],
        read: Callable[[Box], NDArray[np.float32]],
        shape: Sequence[int],
        window: Sequence[int],
        at_once: int,
    ) -> None:
        """`read` gives a part of the image, and `run` the logits of several."""
        self._run, self._read, self._at_once = run, read, at_once
        self.shape, self.window = shape, window
        self._weights = torch.from_numpy(gaussian(window))

    def touching(self, column: Box) -> list[list[slice]]:
        return list(map(spans, self.shape, self.window, column))

    def run(self, boxes: Sequence[Box]) -> Iterator[tuple[Box, Tensor, Tensor]]:
        """Yield each window with its logits and their weights."""
        for first in range(0, len(boxes), self._at_once):
            batch = boxes[first : first + self._at_once]
            logits = self._run([self._read(box) for box in batch])
            self._weights = self._weights.to(logits.device)
            yield from ((box, own, self._weights) for box, own in zip(batch, logits, strict=True))
            del logits
            note_progress()


class Blend:
    """The logits of one column of an image. They are read in order along its first axis.

    Only the rows that some window has yet to add to are held, and `depth` rows before them, in a
    ring on the network's device.
    """

    def __init__(self, windows: Windows, column: Box, depth: int) -> None:
        self._windows, self._column = windows, column
        self._bands, *self._across = windows.touching(column)
        self._rows = min(windows.window[0] + depth, column[0].stop - column[0].start)
        self._opened = column[0].start
        self._sums = self._totals = torch.empty(0)

    def part(self, box: Box) -> Tensor:
        """Return (outputs, *box). It has at most `depth` rows, none before the last part's."""
        while self._bands and self._bands[0].start < box[0].stop:
            self._add_band(self._bands.pop(0))
        across = _within(box[1:], self._column[1:])
        places = [(ring, *across) for _, ring in self._in_ring(box[0])]
        return torch.cat([self._sums[:, *at] / self._totals[at] for at in places], dim=1)

    def _in_ring(self, rows: slice) -> Iterator[tuple[slice, slice]]:
        """Cut rows where the ring wraps round. Yields each piece, and where it lies in the ring."""
        for turn in range(rows.start // self._rows, math.ceil(rows.stop / self._rows)):
            first = turn * self._rows
            piece = _shared(rows, slice(first, first + self._rows))
            yield piece, slice(piece.start - first, piece.stop - first)

    def _add_band(self, band: slice) -> None:
        rows = _shared(band, self._column[0])
        for _, ring in self._in_ring(slice(self._opened, rows.stop)) if len(self._sums) else ():
            self._sums[:, ring] = self._totals[ring] = 0
        self._opened = rows.stop
        for window, logits, weights in self._windows.run(list(product([band], *self._across))):
            self._add(window, logits, weights)
            del logits  # Or the next batch would be computed while this one is held.

    def _add(self, window: Box, logits: Tensor, weights: Tensor) -> None:
        rows, *across = map(_shared, window, self._column)
        if not len(self._sums):
            shape = (self._rows, *(span.stop - span.start for span in self._column[1:]))
            self._sums = weights.new_zeros(len(logits), *shape)
            self._totals = weights.new_zeros(shape)
        for piece, ring in self._in_ring(rows):
            source = _within((piece, *across), window)
            target = (ring, *_within(tuple(across), self._column[1:]))
            self._sums[:, *target].addcmul_(logits[:, *source], weights[source])
            self._totals[target].add_(weights[source])
