"""Scaling each channel of one image to the range from 0 to 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.data import PreprocessingConfig, Window
from secure_fl.data.formats.scan import CT_NOTE, Scan, Unusable

PERCENTILES = (0.5, 99.5)
DEVIATIONS = 5
"""A z-score is cut off at this, either side."""
OUTSIDE_WINDOW = (
    "lie mostly outside their `preprocessing.window`, or fill almost none of it. Check its units; "
    "DICOM PET is read as SUV where its header allows that"
)
SHARED_WINDOW = (
    "have CT and another channel under one `preprocessing.window`. Give each its own, as "
    "`[[-160, 240], [0, 15]]`, or `null`"
)
_LEAST_INSIDE = 0.01
_FAR_ABOVE = 30
"""In widths of a window. No tissue is that much brighter than what a window is set for."""

Floats = NDArray[np.float32]


def _stretch(values: Floats, low: float, high: float) -> Floats:
    if high <= low:
        return np.zeros_like(values)
    stretched = values - np.float32(low)
    stretched /= np.float32(high - low)
    return np.clip(stretched, 0, 1, out=stretched)


def _by_percentiles(values: Floats, padding: NDArray[np.bool_] | None) -> Floats:
    counted = values if padding is None or padding.all() else values[~padding]
    low, high = np.percentile(counted, PERCENTILES)
    return _stretch(values, *((low, high) if low < high else (counted.min(), counted.max())))


def _around_the_mean(values: NDArray[Any], padding: NDArray[np.bool_] | None) -> Window:
    counted = values if padding is None or padding.all() else values[~padding]
    with np.errstate(invalid="ignore", over="ignore"):  # `to_unit` refuses such values.
        mean, reach = counted.mean(dtype=np.float64), DEVIATIONS * counted.std(dtype=np.float64)
    return float(mean - reach), float(mean + reach)


def with_own_windows(scan: Scan, preprocessing: PreprocessingConfig) -> PreprocessingConfig:
    """Turn `zscore` into this scan's windows, which then hold for every slice of it."""
    if preprocessing.intensity != "zscore" or all(preprocessing.windows):
        return preprocessing
    if scan.colour and not preprocessing.window:
        windows = [_around_the_mean(scan.array, None)]
    else:
        windows = [
            window or _around_the_mean(scan.array[c], _padding(scan, c, preprocessing))
            for c, window in _windows(scan, preprocessing)
        ]
    return preprocessing.model_copy(update={"window": tuple(windows)})


def _padding(
    scan: Scan, channel: int, preprocessing: PreprocessingConfig
) -> NDArray[np.bool_] | None:
    kept = preprocessing.dicom_padding == "kept"
    return None if scan.padding is None or kept else scan.padding[channel]


def _windows(scan: Scan, preprocessing: PreprocessingConfig) -> list[tuple[int, Window | None]]:
    """Pair each channel with its window. A single channel may be seen through several."""
    count, windows = len(scan.array), preprocessing.windows
    if len(windows) not in (1, count) and count > 1:
        raise Unusable(
            f"has {count} channels, but `preprocessing.window` lists {len(windows)}. "
            "Give every image the same channels"
        )
    return [(i % count, windows[i % len(windows)]) for i in range(max(count, len(windows)))]


def to_unit(scan: Scan, preprocessing: PreprocessingConfig) -> Floats:
    """Return (channels, *axes) from 0 to 1."""
    with np.errstate(over="ignore"):
        values = scan.array.astype(np.float32)
    if scan.array.dtype.kind == "f" and not np.isfinite(values).all():
        raise Unusable("holds NaN or infinite values. Replace them, with 0 for example")
    preprocessing = with_own_windows(scan, preprocessing)
    as_shown = scan.eight_bit and preprocessing.intensity == "auto"
    if scan.colour and not (preprocessing.window or as_shown):
        return _by_percentiles(values, None)

    def scaled(channel: int, window: Window | None) -> Floats:
        padding = _padding(scan, channel, preprocessing)
        if window:
            result = _stretch(values[channel], *window)
        elif as_shown:
            result = values[channel] / np.float32(255)
        else:
            result = _by_percentiles(values[channel], padding)
        return result if padding is None else result * ~padding

    channels = [scaled(*pair) for pair in _windows(scan, preprocessing)]
    return np.stack(channels) if channels[1:] else channels[0][None]


def _misses(values: NDArray[Any], window: Window, ct: bool) -> bool:
    """Whether a window seems meant for other units. Noise in the air may well lie inside it."""
    some = values[
        (slice(None, None, 1 + int(values.size ** (1 / values.ndim)) // 64),) * values.ndim
    ]
    shown = some[some > some.min()]
    if not shown.size:
        return False
    (low, high), width = window, window[1] - window[0]
    least, usual, bright, top = np.percentile(shown.astype(np.float32), (0, 90, 98, 99.9))
    outside = np.mean((shown >= low) & (shown <= high)) < _LEAST_INSIDE
    black = 0 < top - least < _LEAST_INSIDE * width
    white = not ct and bright > high + _FAR_ABOVE * width
    # A CT that has lost its intercept has air near 0, and tissue near 1000.
    shifted = low < 0 <= some.min() and usual > max(high, 900)
    return bool(outside or black or white or shifted)


def notes_on(scan: Scan, preprocessing: PreprocessingConfig) -> list[str]:
    """Return the scan's notes that still hold under these settings, and any doubt about them."""
    pairs = _windows(scan, preprocessing)
    bare_ct = any(scan.ct[channel] and not window for channel, window in pairs if scan.ct)
    notes = [note for note in scan.notes if note != CT_NOTE or bare_ct]
    if preprocessing.window and len(preprocessing.windows) == 1 and len(set(scan.ct)) > 1:
        return [*notes, SHARED_WINDOW]
    ct = scan.ct or (False,) * len(scan.array)
    if any(_misses(scan.array[c], window, ct[c]) for c, window in pairs if window):
        notes.append(OUTSIDE_WINDOW)
    return notes
