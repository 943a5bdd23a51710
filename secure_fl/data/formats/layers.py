"""Keeping structures that may overlap in as few label images as will hold them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from secure_fl.data.formats.scan import Scan, Segment, check_size

Structure = tuple[Segment, Mapping[int, NDArray[np.bool_]]]
"""A segment, and its pixels on each slice that it touches."""
SKIPS = "skip slices, which are read as background. Unless the parts are separate, interpolate them"


def layered(structures: Iterable[Structure], shape: tuple[int, ...], axis: int) -> Scan:
    """Number the structures from 1, and put each in the first layer where it overlaps no other.

    Their slices are those of `shape` along `axis`.
    """
    layers: list[NDArray[Any]] = []
    segments = []

    def add_layer() -> int:
        check_size((len(layers) + 1, *shape))
        layers.append(np.zeros((shape[axis], *np.delete(shape, axis)), dtype=np.uint8))
        return len(layers) - 1

    add_layer()
    for value, (segment, slices) in enumerate(structures, 1):
        if value == 256:
            layers[:] = [layer.astype(np.uint16) for layer in layers]
        free = (
            number
            for number, layer in enumerate(layers)
            if not any(layer[index][pixels].any() for index, pixels in slices.items())
        )
        chosen = next(free, None)
        chosen = add_layer() if chosen is None else chosen
        layers[chosen] = layers[chosen].astype(layers[0].dtype, copy=False)
        for index, pixels in slices.items():
            layers[chosen][index][pixels] = value
        segments.append(replace(segment, value=value, layer=chosen))
    return Scan(np.moveaxis(np.stack(layers), 1, axis + 1), segments=tuple(segments))


def _skips_slices(slices: NDArray[np.bool_]) -> bool:
    """Whether a structure goes on in the same place after a gap, or has a gap after every slice."""
    drawn = np.flatnonzero(slices.any(axis=(1, 2)))
    gaps = np.flatnonzero(np.diff(drawn) > 1)
    ends = (slices[drawn[gap : gap + 2]] for gap in gaps)
    goes_on = any(2 * (one & other).sum() > min(one.sum(), other.sum()) for one, other in ends)
    return goes_on or len(gaps) == len(drawn) - 1 > 1


def with_gaps_noted(mask: Scan, axis: int) -> Scan:
    """Note which segments seem to be drawn on only some of their slices along `axis`."""
    layers = np.moveaxis(mask.array, axis + 1, 1)
    boxes = [ndimage.find_objects(layer, len(mask.segments)) for layer in layers]

    def noted(segment: Segment) -> Segment:
        box = boxes[segment.layer][segment.value - 1]
        skips = bool(box) and _skips_slices(layers[segment.layer][box] == segment.value)
        return replace(segment, notes=(*segment.notes, *[SKIPS] * skips))

    return replace(mask, segments=tuple(map(noted, mask.segments)))
