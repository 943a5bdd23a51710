"""From stored samples to images on the device: read in worker threads, augmented on arrival."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import Split
from secure_fl.models.devices import send
from secure_fl.training.augment import augment, crop, draw_change, repeat_grey

Key = tuple[int, int]
"""An image's position, and its view: `PLAIN`, or a number that seeds one augmentation of it."""
PLAIN = 0


@dataclass(frozen=True, eq=False, repr=False)
class Crops:
    """Some views as they were read, each with all its random draws."""

    keys: Sequence[Key]
    images: Tensor
    labels: Tensor
    changes: Tensor
    seeds: Sequence[int]
    """For the study's own transforms."""


class Cropper:
    """Makes views of samples. Each depends only on its sample, its key and `salt`."""

    def __init__(self, split: Split, config: StudyConfig, device: torch.device, salt: int) -> None:
        self._split, self._config, self._device, self._salt = split, config, device, salt

    def read(self, keys: Sequence[Key]) -> Crops:
        """Read the views and draw their augmentations. Any thread may call this."""
        found = {key: self._read_one(key) for key in set(keys)}
        images, labels, changes, seeds = zip(*(found[key] for key in keys), strict=True)
        # A site may hold both grey and colour images.
        parts = np.broadcast_arrays(*images), labels, changes
        # By NumPy, since torch would start a team of threads for each worker.
        stacked = [torch.from_numpy(np.stack(rows)) for rows in parts]
        if self._device.type == "cuda":
            stacked = [tensor.pin_memory() for tensor in stacked]
        return Crops(keys, stacked[0], stacked[1], stacked[2], seeds)

    def on_device(self, crops: Crops) -> tuple[Tensor, Tensor]:
        """Return the augmented images and their labels."""
        config, changed = self._config, [view != PLAIN for _, view in crops.keys]
        plain, plain_labels = send(crops.images, self._device), send(crops.labels, self._device)
        if not any(changed):
            return repeat_grey(plain, config.input_channels), plain_labels
        changes, gamma = send(crops.changes, self._device), config.training.augmentation.gamma > 0
        images, labels = augment(plain, plain_labels, changes, config.input_channels, gamma=gamma)
        if config.training.transforms:
            images, labels = self._transformed(images, labels, crops.seeds)
        for row in np.flatnonzero(np.logical_not(changed)).tolist():
            images[row], labels[row] = plain[row], plain_labels[row]
        return images, labels

    def _read_one(self, key: Key) -> tuple[Tensor, Tensor, Tensor, int]:
        size, rng = self._config.image_size, np.random.default_rng([self._salt, *key])
        image, label = crop(self._split.samples[key[0]], size, rng)
        spacing = self._split.origins[key[0]].grid.scaled_spacing if self._split.origins else None
        change = draw_change(size, self._config.training.augmentation, rng, spacing)
        return image, label, change, int(rng.integers(2**63))

    def _transformed(
        self, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Apply a study's own transforms. They seed global generators, so no worker may."""
        new = zip(*map(self._transforms, images.cpu(), labels.cpu(), seeds), strict=True)
        images, labels = (send(torch.stack(rows), self._device) for rows in new)
        return images, labels

    @cached_property
    def _transforms(self) -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]:
        from secure_fl.tasks.own_transforms import OwnTransforms

        return OwnTransforms(self._config)
