"""Losses, transforms and metrics as users write them."""

import itertools

import monai
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

T = monai.transforms


def loss(quirk=None):
    calls = itertools.count(1)

    def entropy(logits, target):
        return F.cross_entropy(logits, target[:, 0])

    return {
        "one_hot": monai.losses.DiceCELoss(softmax=True),
        "torch": nn.CrossEntropyLoss(),
        "remembers": lambda logits, target: next(calls) * entropy(logits, target),
        "upside_down": lambda logits, target: -entropy(logits, target),
        "number": lambda logits, target: 1.0,
        "nan": lambda logits, target: entropy(logits, target) * torch.nan,
        "learns": nn.Linear(1, 1),
    }.get(quirk, entropy)


def transforms(quirk=None):
    seen = []

    def blend(sample):
        seen.append(sample["image"])
        return {**sample, "image": sum(seen[-2:]) / 2}

    both = ["image", "label"]
    return {
        "numpy": lambda sample: {**sample, "image": sample["image"] + np.random.rand()},
        "blend": blend,
        "array": T.RandGaussianNoise(1.0),
        "image_only": T.Compose([T.RandFlipd("image", 1.0)]),
        "smooth_label": T.RandRotated(both, 0.5, prob=1.0),
        "crop": T.RandSpatialCropd(both, [8, 8]),
        "several": T.RandSpatialCropSamplesd(both, [16, 16], 2),
        "load": T.Compose([T.LoadImaged(both)]),
        "normalise": T.Compose([T.NormalizeIntensityd("image"), T.EnsureTyped(both)]),
    }.get(quirk) or T.Compose([T.RandFlipd(both, 0.5), T.RandGaussianNoised("image", 1.0)])


def agreement(fail_after=None):
    calls = itertools.count()

    def metric(predicted, truth):
        if next(calls) == fail_after:
            raise ValueError("tired")
        return (predicted == truth).float().mean()

    return metric
