"""Keeping structures that may overlap in as few label images as will hold them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.scan import Scan, Segment, check_size

Structure = tuple[str, Mapping[int, NDArray[np.bool_]]]
"""A name, and the structure's pixels on each slice that it touches."""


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
    for value, (name, slices) in enumerate(structures, 1):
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
        segments.append(Segment(name, value, chosen))
    return Scan(np.moveaxis(np.stack(layers), 1, axis + 1), segments=tuple(segments))
