"""Images a second in training, beside a plain MONAI loop on the same files and network."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from secure_fl.config.study import StudyConfig
from secure_fl.data.site import load_site
from secure_fl.files.cache_claims import FOLDER_VARIABLE
from secure_fl.lab.benchmarks.ct import SPACING_MM, ct_study, write_volumes
from secure_fl.lab.benchmarks.monai_loop import monai_round
from secure_fl.training.learner import Learner

_IMAGES, _VOLUMES, _CLASSES = 16, 3, 4
# With fresh views the feature cache has no part in the result.
_TRAINING = {"batch_size": 2, "augmentation": {"views": None}}


def write_images(folder: Path, count: int, side: int) -> Path:
    """Write `images/` and `labels/` as grey PNG files: a bright disc in noise."""
    rng = np.random.default_rng(0)
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    for number in range(count):
        mask = np.hypot(y - rng.uniform(-0.5, 0.5), x - rng.uniform(-0.5, 0.5)) < 0.3
        arrays = {"images": 80 * mask + rng.integers(150, size=mask.shape), "labels": mask}
        for name, array in arrays.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def image_study(data: Path, side: int, **settings: Any) -> StudyConfig:
    site = {"name": "site", "data": str(data), "role": "train_only"}
    usual = {"classes": ["background", "lesion"], "image_size": [side, side]}
    return StudyConfig.model_validate({**usual, "sites": [site], **settings})


def _study(case: str, data: Path, steps: int) -> StudyConfig:
    training = {**_TRAINING, "steps": steps}
    if case.startswith("ct"):
        spacing = SPACING_MM if case == "ct-resampled" else None
        return ct_study(
            write_volumes(data, _VOLUMES, _CLASSES), _CLASSES, spacing, training=training
        )
    model = {"backbone": case.removeprefix("512-")}
    return image_study(write_images(data, _IMAGES, 512), 512, model=model, training=training)


def bench_training(case: str, device: str, steps: int, repeats: int) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        config = _study(case, Path(folder, "data"), steps)
        return throughput(config, Path(folder), torch.device(device), repeats)


def throughput(
    config: StudyConfig, scratch: Path, device: torch.device, repeats: int
) -> dict[str, float]:
    """Median rates of rounds that take turns, once each loop's cache is full and it has run once.

    A CPU uses one thread, and a second is a CPU second. On a GPU it is wall time.
    """
    site, settings = config.sites[0], config.training
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {FOLDER_VARIABLE: str(scratch / "ours")}))
        if device.type == "cpu":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        trainer = Learner(config, site, load_site(config, site), device=str(device)).trainer
        loops = lambda: trainer.fit(1), monai_round(config, scratch / "monai", device)
        clock = time.process_time if device.type == "cpu" else time.perf_counter
        rounds = [[_seconds(loop, clock) for loop in loops] for _ in range(1 + repeats)][1:]
    images = (settings.steps or 1) * settings.batch_size
    ours, theirs = (images / statistics.median(each) for each in zip(*rounds, strict=True))
    return {"images_a_second": ours, "monai_images_a_second": theirs, "ratio": ours / theirs}


def _seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    began = clock()
    work()
    return clock() - began
