"""A plain MONAI training loop, set up as its guides to fast training advise."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import monai
import torch

from secure_fl.config.study import StudyConfig
from secure_fl.models.build import build_network
from secure_fl.models.devices import mixed_precision

_KEYS = ("images", "labels")
_GPU_WORKERS = 4


def _cached_transforms(config: StudyConfig) -> list[Any]:
    """What `PersistentDataset` stores: no metadata, a mask of bytes, and where to crop."""
    t, settings = monai.transforms, config.preprocessing
    low, high = settings.window or (0, 255)
    steps = [t.LoadImaged(_KEYS, ensure_channel_first=True)]
    if settings.spacing:
        steps.append(t.Spacingd(_KEYS, settings.spacing, mode=("bilinear", "nearest")))
    steps.append(t.ScaleIntensityRanged("images", low, high, 0, 1, clip=True))
    steps.append(t.EnsureTyped(_KEYS, dtype=(torch.float32, torch.uint8), track_meta=False))
    if settings.patches:
        classes = len(config.classes)
        steps.append(
            t.ClassesToIndicesd("labels", num_classes=classes, max_samples_per_class=10**4)
        )
    return steps


def _random_transforms(config: StudyConfig) -> list[Any]:
    t, settings, size = monai.transforms, config.training.augmentation, config.image_size
    steps = []
    if config.preprocessing.patches:
        organs = len(config.classes) - 1
        # A whole batch comes from one read of one volume, which is to MONAI's advantage.
        crop = t.RandCropByLabelClassesd(
            _KEYS,
            "labels",
            size,
            ratios=[organs, *[1] * organs],
            num_samples=config.training.batch_size,
            indices_key="labels_cls_indices",
            warn=False,
        )
        steps += [crop, t.SelectItemsd(_KEYS)]
    affine = t.RandAffined(
        _KEYS,
        spatial_size=size,
        prob=1,
        rotate_range=[math.radians(settings.rotation)],
        translate_range=[settings.translation * length for length in size],
        scale_range=[settings.zoom] * len(size),
        mode=("bilinear", "nearest"),
        padding_mode="border",
        cache_grid=True,
    )
    steps.append(affine)
    if settings.gamma:
        gammas = 1 / (1 + settings.gamma), 1 + settings.gamma
        steps.append(t.RandAdjustContrastd("images", prob=1, gamma=gammas))
    steps.append(t.RandScaleIntensityd("images", 2 * settings.intensity, prob=1))
    steps.append(t.RandShiftIntensityd("images", settings.intensity, prob=1))
    return steps


def _loader(config: StudyConfig, cache: Path, on_gpu: bool) -> Any:
    """Each pass yields the batches of one round."""
    data, settings = Path(config.sites[0].data), config.training
    names = sorted(path.name for path in (data / "images").iterdir())
    dataset = monai.data.PersistentDataset(
        [{key: str(data / key / name) for key in _KEYS} for name in names],
        monai.transforms.Compose([*_cached_transforms(config), *_random_transforms(config)]),
        cache,
    )
    for _ in dataset:  # Fills the cache.
        pass
    items = 1 if config.preprocessing.patches else settings.batch_size
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=items * (settings.steps or 1))
    # On a CPU the measure is CPU time, to which worker processes could only add.
    workers = {"num_workers": _GPU_WORKERS, "persistent_workers": True, "pin_memory": True}
    return monai.data.DataLoader(
        dataset, batch_size=items, sampler=sampler, **(workers if on_gpu else {})
    )


def monai_round(config: StudyConfig, cache: Path, device: torch.device) -> Callable[[], float]:
    """Return a function that trains the study's network for a round, and gives the mean loss."""
    loader = _loader(config, cache, device.type == "cuda")
    network, settings = build_network(config, device=device).train(), config.training
    if len(config.image_size) == 3:
        # As MONAI builds it. Putting the channels last is part of what is being measured.
        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.trainable().values(), settings.learning_rate, fused=True)
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)

    def step(batch: dict[str, Any]) -> torch.Tensor:
        plain = (torch.Tensor.as_subclass(batch[key], torch.Tensor) for key in _KEYS)
        images, labels = (tensor.to(device, non_blocking=True) for tensor in plain)
        with mixed_precision(device, settings.mixed_precision):
            logits = network(images.expand(-1, config.input_channels, *config.image_size))
        loss: torch.Tensor = criterion(logits.float(), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return lambda: float(torch.stack([step(batch) for batch in loader]).mean())
