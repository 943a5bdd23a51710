"""A mask's pixels as whole numbers, whether its file holds numbers, colours or JPEG."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.text import fold
from secure_fl.data.formats.scan import Scan, Unusable

# A colour is kept as one number, above any grey level.
_COLOUR = 1 << 40
_WHITES = (255, 65535)
_JPEG_NOISE = 40
"""How far JPEG moves a value away from an edge, even at a low quality."""
_SAVE_AS_PNG = "Save the masks as PNG, without JPEG or smoothing"


def is_colour(value: int) -> bool:
    return value >= _COLOUR


def is_paint(value: int) -> bool:
    """Whether a value is white or a colour, which says "here" and not which class."""
    return value in _WHITES or is_colour(value)


def show(value: int) -> str:
    """Spell a mask value as `label_map` does."""
    return f"'#{value - _COLOUR:06x}'" if is_colour(value) else str(value)


def parse_value(key: int | str) -> int | None:
    """Read a number or a colour such as `#ff0000`. Returns None for any other text."""
    text = fold(str(key))
    if re.fullmatch(r"-?[0-9]{1,12}", text):
        return int(text)
    if not re.fullmatch(r"#[0-9a-f]{6}", text):
        return None
    red, green, blue = bytes.fromhex(text[1:])
    return red if red == green == blue else _COLOUR + int(text[1:], 16)


def _solid(region: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
    """Mark where a square of `width` pixels, in the first two axes, fits inside a region."""
    for _ in range(width - 1):
        region = region[1:] & region[:-1]
        region = region[:, 1:] & region[:, :-1]
    return region


def _without_noise(array: NDArray[Any]) -> NDArray[Any]:
    """Recover a mask of one paint on black from JPEG. More paints cannot be told from noise."""
    pixels = array.astype(np.float32)
    brightness = pixels.max(axis=0)
    if not brightness.any():
        return array
    if brightness.max() < 2 * _JPEG_NOISE:
        raise Unusable(f"is a JPEG of values so low that its noise hides them. {_SAVE_AS_PNG}")
    paint = np.median(pixels[:, brightness > 0.75 * brightness.max()], axis=1)
    share = np.tensordot(paint, pixels, axes=1) / (paint @ paint)
    off_paint = np.abs(pixels - paint.reshape(-1, *[1] * brightness.ndim)).max(axis=0)
    if _solid(np.minimum(brightness, off_paint) > _JPEG_NOISE, 4).any():
        raise Unusable(f"is a JPEG of several shades, which its noise mixes up. {_SAVE_AS_PNG}")
    nearest = np.array([0, 128, 255], np.uint8)[np.rint(paint / 127.5).astype(int)]
    return np.asarray(np.multiply.outer(nearest, share > 0.5))


def numbers_of(mask: Scan) -> NDArray[Any]:
    """Return a mask of one layer as one integer for each pixel."""
    array = _without_noise(mask.array) if mask.lossy else mask.array
    if mask.colour:
        red, green, blue = array.astype(np.int64)
        grey = (red == green) & (green == blue)
        return np.asarray(np.where(grey, red, _COLOUR + (red << 16 | green << 8 | blue)))
    if len(array) != 1:
        raise Unusable(
            f"has {len(array)} channels, but a mask holds one class number a pixel. "
            "Merge them into one"
        )
    values: NDArray[Any] = array[0]
    if values.dtype.kind != "f":
        return values.astype(np.uint8) if values.dtype.kind == "b" else values
    rounded: NDArray[Any] = np.rint(values)
    if not (np.abs(values).max() < 2**31 and np.abs(values - rounded).max() < 1e-2):
        raise Unusable(
            "holds fractions or NaN, as after smooth resampling. Save it with whole class numbers"
        )
    return rounded.astype(np.int32)


def solid_values(numbers: NDArray[Any]) -> list[int]:
    """Return the values that fill a square of four pixels somewhere, as those of edges do not."""
    corner = numbers[1:, 1:]
    others = (numbers[:-1, 1:], numbers[1:, :-1], numbers[:-1, :-1])
    return values_in(corner[np.all([corner == other for other in others], axis=0)])


def values_in(numbers: NDArray[Any]) -> list[int]:
    # A mask is long runs of one value, so their ends are much less to sort.
    flat = numbers.ravel(order="K")
    ends = np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])
    return [int(value) for value in np.unique(ends)]
