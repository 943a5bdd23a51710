"""Pictures of samples with their labels, for a person at the site to look over."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from secure_fl.data.samples import IGNORED, as_unit, is_foreground

TILE = 192
_GREY = (128, 128, 128)
_CAPTION = 16
_COLUMNS = 6
# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = np.array(
    [
        (230, 159, 0),
        (86, 180, 233),
        (0, 158, 115),
        (240, 228, 66),
        (213, 94, 0),
        (204, 121, 167),
        (0, 114, 178),
    ],
    dtype=np.uint8,
)


def best_slice(label: NDArray[np.uint8], depth: int) -> int:
    """The slice along the last axis that shows the most foreground, else the middle one."""
    if label.ndim != 3 or not (shown := is_foreground(label)).any():
        return depth // 2
    return int(np.count_nonzero(shown, axis=(0, 1)).argmax())


def _plane(array: NDArray[Any], index: int) -> NDArray[Any]:
    """A slice as radiologists view it. An axial one has the front at the top, right at left."""
    return np.swapaxes(array[..., ::-1, ::-1, index], -1, -2)


def _flatten(
    image: NDArray[Any], label: NDArray[np.uint8], at: int | None = None
) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Return a 2D image as it is, and of a volume one slice of its first channel."""
    if image.ndim < 4:
        return image, label
    at = best_slice(label, image.shape[-1]) if at is None else at
    return _plane(image[:1], at).copy(), _plane(label, at).copy() if label.ndim > 1 else label


def _outline(labels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    around = np.pad(labels, 1)
    sides = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
    return np.asarray((labels > 0) & np.any([side != labels for side in sides], axis=0))


def tile(
    image: NDArray[Any], label: NDArray[np.uint8], caption: str, at: int | None = None
) -> Image.Image:
    """Draw one image, or a volume's slice `at`, with each class tinted and outlined."""
    image, label = _flatten(image, label, at)
    shown = as_unit(image if len(image) == 3 else image[[0, 0, 0]])
    height, width = (max(1, size * TILE // max(shown.shape[1:])) for size in shown.shape[1:])
    picture = Image.fromarray(np.moveaxis(255 * shown, 0, -1).astype(np.uint8))
    pixels = np.array(picture.resize((width, height), Image.Resampling.BILINEAR))
    if label.ndim > 1:
        mask = Image.fromarray(np.ascontiguousarray(label))
        labels = np.asarray(mask.resize((width, height), Image.Resampling.NEAREST))
        colours = _COLOURS[(labels.astype(int) - 1) % len(_COLOURS)]
        colours[labels == IGNORED] = _GREY
        strength = np.where(_outline(labels), 1, 0.2 * (labels > 0))[..., None]
        pixels = (pixels * (1 - strength) + colours * strength).astype(np.uint8)
    result = Image.new("RGB", (TILE + 4, TILE + _CAPTION))
    result.paste(Image.fromarray(pixels), ((TILE + 4 - width) // 2, (TILE - height) // 2))
    draw = ImageDraw.Draw(result)
    text = caption.encode(errors="replace").decode()
    while draw.textlength(text) > TILE:
        text = text[: len(text) // 2 - 2] + "~" + text[len(text) // 2 + 1 :]
    draw.text((2, TILE + 1), text, fill="white")
    return result


def save_sheet(tiles: Sequence[Image.Image], legend: Sequence[str], path: Path) -> None:
    """Save tiles as one picture. It shows patients, so only its owner may read it."""
    width, height = tiles[0].size
    rows = -(-len(tiles) // _COLUMNS)
    sheet = Image.new("RGB", (width * min(len(tiles), _COLUMNS), height * rows + _CAPTION))
    for index, picture in enumerate(tiles):
        sheet.paste(picture, (index % _COLUMNS * width, _CAPTION + index // _COLUMNS * height))
    draw, left = ImageDraw.Draw(sheet), 2.0
    for index, name in enumerate(legend):
        draw.text((left, 2), name, fill=tuple(_COLOURS[index % len(_COLOURS)].tolist()))
        left += draw.textlength(name) + 12
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        sheet.save(file, format="PNG", compress_level=1)
