"""PNG, JPEG and BMP files, through Pillow.

EXIF orientation is applied, and 16-bit colour is cut to 8 bits.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from secure_fl.data.formats.scan import MAX_PIXELS, Scan, Unusable, check_size, wrong_axes

_FORMATS = ("PNG", "JPEG", "BMP")
_ORIENTATION = 0x0112
_TOO_DARK_TO_SEE = 32
# For each EXIF or TIFF orientation: swap the axes, then reverse the rows, the columns.
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
TURNED = "are turned upright by their orientation tag; a mask must line up with the upright image"


def upright(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn the last two axes as a viewer would."""
    swap, rows, columns = _TURNS.get(orientation, (False, False, False))
    array = np.swapaxes(array, -1, -2) if swap else array
    return array[..., :: -1 if rows else 1, :: -1 if columns else 1]


def as_stored(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Undo `upright`."""
    return upright(array, {6: 8, 8: 6}.get(orientation, orientation))


def palette_mask(indices: NDArray[Any], palette: NDArray[np.uint8]) -> NDArray[Any]:
    """Return a palette mask's indices, or its colours if a program has reordered the palette."""
    used = np.unique(indices)
    if used[-1] >= len(palette) or len(np.unique(palette[used], axis=0)) < len(used):
        return indices[None]
    colours = palette[used]
    grey_levels = (colours == colours[:, :1]).all() and colours.max() < _TOO_DARK_TO_SEE
    black_moved = (used[~colours.any(axis=1)] != 0).any()
    return np.moveaxis(palette[indices], -1, 0) if grey_levels or black_moved else indices[None]


def without_alpha(array: NDArray[Any]) -> NDArray[Any]:
    """Drop a mask's last channel. What is transparent is background."""
    colour, alpha = array[:-1], array[-1:]
    if alpha.min() == alpha.max():
        return colour
    visible = colour * (alpha > 0)
    return visible if visible.any() else alpha


def _open(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise Unusable(f"is past the limit of {MAX_PIXELS:,} pixels. Crop it or tile it") from None
    except UnidentifiedImageError:
        raise Unusable(
            "is damaged, or is not PNG, JPEG or BMP despite its name. Copy or export it again"
        ) from None


def _channels(picture: Image.Image, mask: bool) -> NDArray[Any]:
    if picture.mode == "P" and mask:
        palette = np.array(picture.getpalette() or [], dtype=np.uint8).reshape(-1, 3)
        return palette_mask(np.asarray(picture), palette)
    if picture.mode == "1":
        picture = picture.convert("L")
    elif picture.mode in ("P", "PA", "CMYK", "YCbCr"):
        picture = picture.convert("RGBA")
    array = np.moveaxis(np.atleast_3d(np.asarray(picture)), -1, 0)
    return without_alpha(array) if mask and picture.mode in ("LA", "RGBA") else array


def _is_deep_colour(picture: Image.Image) -> bool:
    """Pillow keeps only the upper byte of 16-bit colour."""
    return picture.mode in ("RGB", "RGBA") and ";16" in str(getattr(picture, "tile", ""))


def read(path: Path, dims: int, mask: bool) -> Scan:
    with _open(path) as picture:
        check_size(picture.size, MAX_PIXELS)
        if dims != 2:
            raise wrong_axes((picture.height, picture.width), dims)
        if picture.format == "PNG" and getattr(picture, "n_frames", 1) > 1:
            raise Unusable("is an animation. Save each frame as an image")
        deep = picture.format == "PNG" and _is_deep_colour(picture)
        if deep and mask:
            raise Unusable("is a mask in 16-bit colour. Save it as 8-bit or grey")
        array = _channels(picture, mask)
        orientation = picture.getexif().get(_ORIENTATION, 1)
        lossy = picture.format in ("JPEG", "MPO")
    notes = (TURNED,) * (orientation in _TURNS)
    notes += ("are 16-bit colour, of which the upper 8 bits are read; TIFF keeps all",) * deep
    scan = Scan(
        upright(array, orientation),
        colour=len(array) == 3,
        eight_bit=array.dtype == np.uint8 and not deep,
        notes=notes,
        lossy=lossy,
    )
    return scan.with_alpha_apart() if len(array) in (2, 4) else scan


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    """Write a grey PNG, turned and tagged like its source so that it lines up in any viewer."""
    with _open(source) as picture:
        orientation = picture.getexif().get(_ORIENTATION, 1)
    exif = Image.Exif()
    exif[_ORIENTATION] = orientation
    stored = Image.fromarray(np.ascontiguousarray(as_stored(labels, orientation)))
    stored.save(target, format="PNG", exif=exif if orientation in _TURNS else None)
