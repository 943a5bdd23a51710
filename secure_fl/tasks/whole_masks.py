"""Predicting the masks of whole images, without ever holding a score for each pixel and class.

A large image's mask is filled in tile by tile, each from the blended windows just around it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, product

import numpy as np
from torch import nn

from secure_fl.data.prepare.pipeline import restoring_matrices
from secure_fl.data.samples import Grid, Sample
from secure_fl.liveness import note_progress
from secure_fl.models.inference import Inferer, windows_of
from secure_fl.models.windows import Blend, Box
from secure_fl.tasks.base import Floats, Label
from secure_fl.tasks.segmentation import MaskTask

_TILES = {2: (64, 512), 3: (16, 64, 64)}
COLUMN_LIMITS = ((2**29, 3), (3 * 2**30, 1))
"""A column is narrowed while it holds more than these bytes and is wider than these windows.

The windows between two columns run twice, so narrow ones are a last resort.
"""
_ROUNDING = 1e-4


@dataclass(frozen=True)
class _Span:
    """A tile along one axis."""

    target: slice
    """Its pixels in the mask."""
    source: slice
    """The pixels of the network's output that they are interpolated from."""
    weights: Floats | None
    """(target, source), or None if those are the same."""


def predict_masks(
    task: MaskTask,
    network: nn.Module,
    images: Iterable[tuple[Sample, Grid]],
    inferer: Inferer | None = None,
) -> Iterator[Label]:
    """Yield each image's classes on its grid. An `inferer` gets the whole image at once."""
    for is_large, group in groupby(images, lambda image: image[0].shape != task.image_size):
        samples, grids = zip(*group, strict=True)
        if is_large and not inferer:
            yield from (
                _by_tiles(task, network, *each) for each in zip(samples, grids, strict=True)
            )
        else:
            outputs = task.probabilities(network, (sample.image for sample in samples), inferer)
            yield from map(task.decide, outputs, grids)


def _by_tiles(task: MaskTask, network: nn.Module, sample: Sample, grid: Grid) -> Label:
    def read(box: Box) -> Floats:
        part = sample.read(box)
        return np.broadcast_to(part, (sample.channels, *part.shape[1:]))

    shape = (sample.channels, *sample.shape)
    windows = windows_of(network, read, shape, task.image_size, len(task.outputs))
    matrices, mask = restoring_matrices(grid, sample.shape), np.zeros(grid.shape, np.uint8)
    counts = _column_counts(sample.shape, task.image_size, len(task.outputs))
    for column in product(*map(_columns, matrices, counts, _TILES[mask.ndim])):
        reach = tuple(slice(spans[0].source.start, spans[-1].source.stop) for spans in column)
        depth = max(span.source.stop - span.source.start for span in column[0])
        blend = Blend(windows, reach, depth)
        for tile in product(*column):
            logits = blend.part(tuple(span.source for span in tile))
            scores = task.class_scores(task.activate(logits[None])[0].cpu().numpy())
            mask[tuple(span.target for span in tile)] = _strongest(scores, tile)
            note_progress()
    return mask


def _column_counts(shape: Sequence[int], window: Sequence[int], outputs: int) -> list[int]:
    """Return into how many parts to cut each axis. The first is swept, and never cut."""
    counts, rows = np.ones(len(shape), int), min(shape[0], window[0] + _TILES[len(shape)][0])
    for most_bytes, least_windows in COLUMN_LIMITS:
        while True:
            widths = (shape / counts)[1:]
            widest = int((widths / window[1:]).argmax())
            fits = 4 * outputs * rows * widths.prod() <= most_bytes
            if fits or widths[widest] <= least_windows * window[1 + widest]:
                break
            counts[1 + widest] += 1
    return [int(count) for count in counts]


def _columns(matrix: Floats, count: int, tile: int) -> list[list[_Span]]:
    """Cut one axis into columns, and those into tiles of at most about `tile` on either grid."""
    size = len(matrix)
    step = max(1, min(tile, tile * size // matrix.shape[1]))
    edges = sorted({math.ceil(size * part / count) for part in range(count + 1)})
    return [
        [_span(matrix, slice(start, min(start + step, last))) for start in range(first, last, step)]
        for first, last in pairwise(edges)
    ]


def _span(matrix: Floats, target: slice) -> _Span:
    used = np.flatnonzero(matrix[target].any(axis=0))
    source = slice(int(used[0]), int(used[-1]) + 1)
    weights = matrix[target, source]
    return _Span(target, source, None if np.array_equal(weights, np.eye(len(weights))) else weights)


def _strongest(scores: Floats, tile: Sequence[_Span]) -> Label:
    """Interpolate (classes, *source) to a tile, and pick the highest at each pixel."""
    # The winner is nowhere below the mean, nor below any class's lowest. Few classes get so high.
    flat = scores.reshape(len(scores), -1)
    floor = max(flat.min(axis=1).max(), flat.mean(axis=0).min()) - _ROUNDING
    rivals = np.flatnonzero(flat.max(axis=1) >= floor).astype(np.uint8)
    if len(rivals) == 1:
        return rivals
    scores = scores[rivals]
    for axis, span in enumerate(tile, start=1):
        if span.weights is not None:
            scores = np.moveaxis(np.tensordot(span.weights, scores, (1, axis)), 0, axis)
    return np.asarray(rivals[scores.argmax(axis=0)])
