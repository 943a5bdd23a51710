"""Simulated differences between scanners, applied to an image in [0, 1].

Only simulations use a shift, but it is part of preprocessing: it acts between resizing and padding,
and a model that was trained with one applies it again in `predict`.
"""

import hashlib
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.prepare.resample import blur

Shift = Literal["invert", "blur", "low_contrast", "noise"]

BLUR_PIXELS = 1.5
CONTRAST = 0.3
NOISE = 0.1


def _noise(image: NDArray[np.float32]) -> NDArray[np.float32]:
    # Seeded by a coarse copy of the image, so that training, testing and `predict` see the same.
    coarse = np.rint(image * 15).astype(np.uint8)
    seed = int.from_bytes(hashlib.sha256(coarse.tobytes()).digest()[:8])
    noise = np.random.default_rng(seed).standard_normal(image.shape, dtype=np.float32)
    return np.clip(image + NOISE * noise, 0, 1)


def apply_shift(image: NDArray[np.float32], shift: Shift | None) -> NDArray[np.float32]:
    match shift:
        case "invert":
            return 1 - image
        case "blur":
            return blur(image, BLUR_PIXELS)
        case "low_contrast":
            return np.asarray(0.5 + CONTRAST * (image - 0.5), dtype=np.float32)
        case "noise":
            return _noise(image)
        case None:
            return image
