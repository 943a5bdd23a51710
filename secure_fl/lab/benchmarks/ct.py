"""Made-up CT volumes of a hospital's size, and the study that reads them."""

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from secure_fl.config.study import StudyConfig

Shape = tuple[int, ...]

SHAPE = (512, 512, 200)
SPACING_MM = 1.5
PATCH = 96
WINDOW = (-160, 240)
_AFFINE = np.diag([-0.75, -0.75, 2.0, 1.0])
_NOISE_HU = 20


def _ellipsoid(shape: Shape, centre: Any, radii: Any) -> tuple[Any, NDArray[np.bool_]]:
    """Return a box, and which of its voxels are inside. The volume runs from -1 to 1."""
    axes = [(np.linspace(-1, 1, n) - c) / r for n, c, r in zip(shape, centre, radii, strict=True)]
    box = np.ix_(*(np.abs(axis) < 1 for axis in axes))
    x, y, z = (axis[own].astype(np.float32) ** 2 for axis, own in zip(axes, box, strict=True))
    return box, x + y + z < 1


def _volume(shape: Shape, classes: int, noise: int) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    """Draw a body in air, with an organ for each class but the first. Class k is k HU bright."""
    rng = np.random.default_rng(0)
    image, mask = np.full(shape, -1000, np.int16, "F"), np.zeros(shape, np.uint8, "F")
    box, inside = _ellipsoid(shape, (0, 0, 0), (0.85, 0.65, 9))
    image[box] = np.where(inside, np.int16(0), np.int16(-1000))
    for index in range(1, classes):
        box, inside = _ellipsoid(shape, rng.uniform(-0.5, 0.5, 3), rng.uniform(0.08, 0.3, 3))
        mask[box] = np.where(inside, np.uint8(index), mask[box])
    np.copyto(image, mask, where=mask > 0)
    image += rng.integers(-noise, noise + 1, shape[::-1], np.int16).T
    return image, mask


def write_volumes(
    folder: Path, count: int, classes: int, shape: Shape = SHAPE, noise: int = _NOISE_HU
) -> Path:
    """Write `images/` and `labels/` as .nii.gz. The volumes differ only in their last voxel."""
    image, mask = (
        nibabel.Nifti1Image(each, _AFFINE).to_bytes() for each in _volume(shape, classes, noise)
    )
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    # gzip files may be joined, so the bulk is compressed only once.
    bulk, label = gzip.compress(image[:-2], 1), gzip.compress(mask, 1)
    for number in range(count):
        last = gzip.compress(np.int16(-1000 - number).tobytes())
        (folder / "images" / f"ct{number}.nii.gz").write_bytes(bulk + last)
        (folder / "labels" / f"ct{number}.nii.gz").write_bytes(label)
    return folder


def ct_study(data: Path, classes: int, spacing: float | None, **settings: Any) -> StudyConfig:
    """A study of one site that trains on cubes of `PATCH` voxels a side."""
    preprocessing = {"fit": "patches", "window": WINDOW, "spacing": spacing and [spacing] * 3}
    return StudyConfig.model_validate(
        {
            "classes": ["background", *(f"organ{index}" for index in range(1, classes))],
            "image_size": [PATCH] * 3,
            "preprocessing": preprocessing,
            "model": {"backbone": "unet"},
            "sites": [{"name": "site", "data": str(data), "role": "train_only"}],
            **settings,
        }
    )
