"""Small sites on disk whose masks can be got wrong, and a study that learns them in a few steps."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from tests.studies import site_name, tiny_study

SIDE = 16
SWAPPED = np.array([0, 2, 1], np.uint8)


def scene(rng, side=SIDE):
    """A mask of one box of each class, anywhere in its own half of the image."""
    mask = np.zeros((side, side), np.uint8)
    for value, first in ((1, 1), (2, side // 2)):
        top, left = rng.integers(1, side - 6), first + rng.integers(0, side // 2 - 4)
        mask[top : top + rng.integers(3, 6), left : left + 4] = value
    return mask


def write_site(folder, seed, change=lambda mask, number: mask, patients=14):
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), ["image,label,patient,split"]
    for number in range(patients):
        mask = scene(rng)
        image = np.array([110, 230, 0], np.uint8)[mask] + rng.integers(0, 25, mask.shape, np.uint8)
        Image.fromarray(image).save(folder / f"scan{number}.png")
        Image.fromarray(change(mask, number)).save(folder / f"scan{number}-mask.png")
        split = ("test", "test", "val", "val", "val", "val")[number] if number < 6 else "train"
        rows.append(f"scan{number}.png,scan{number}-mask.png,patient{number},{split}")
    (folder / "manifest.csv").write_text("\n".join(rows))
    return str(folder / "manifest.csv")


def swap(mask, number):
    return SWAPPED[mask]


def boxes_study(folder, sites=4, swapped=(0,), at=None, **settings):
    at = {
        i: {"data": write_site(folder / site_name(i), i, *[swap] * (i in swapped))}
        | (at or {}).get(i, {})
        for i in range(sites)
    }
    still = {"rotation": 0, "zoom": 0, "translation": 0, "intensity": 0, "views": 1}
    defaults = {
        "classes": ["background", "bright", "dark"],
        "model": {"backbone": "tests.screening.scenes:Pixelwise"},
        "training": {"steps": 12, "learning_rate": 0.06, "augmentation": still},
        "fca": {"tailoring": 0},
        "merge": "average",
        "rounds": 4,
    }
    return tiny_study(sites, at=at, **defaults | settings)


class Pixelwise(nn.Module):
    """Tells the boxes by their brightness alone."""

    def __init__(self, out_channels):
        super().__init__()
        self.head = nn.Conv2d(2, out_channels, 1)

    def forward(self, images):
        centred = 12 * (images - 0.47)
        return self.head(torch.cat([centred.relu(), (-centred).relu()], 1))
