"""The transforms that `training.transforms` names: built, tried, and run on single samples."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import monai
import numpy as np
import torch
from torch import Tensor

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.factory import FactoryKind, build
from secure_fl.tasks.table import task_of

_KIND = FactoryKind(
    "training.transforms", "a transform", monai.transforms.Transform, "monai.transforms.Transform"
)
_TRIALS = 8


class OwnTransforms:
    """Raises `ConfigError` if they cannot be used. They see one sample, never a batch."""

    def __init__(self, config: StudyConfig) -> None:
        self._masks = config.outputs.per_pixel
        self._transforms = [
            (setting.factory, build(_KIND, setting, config))
            for setting in config.training.transforms
        ]
        generator = torch.Generator().manual_seed(0)
        images = 0.1 + 0.8 * torch.rand(
            3, config.input_channels, *config.image_size, generator=generator
        )
        self._trials = list(zip(images, task_of(config).random_labels(generator), strict=True))
        for name, step in self._steps():
            self._vet_step(name, step)
        self._vet(private=any(map(config.dp_at, config.site_names)))

    def __call__(self, image: Tensor, label: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        with _seeded(seed) as rng:
            for name, transform in self._transforms:
                if isinstance(transform, monai.transforms.Randomizable):
                    transform.set_random_state(int(rng.integers(2**32)))
                image, label = self._apply(name, transform, image, label)
        return image, label

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each of MONAI's steps that changes every image in the same way."""
        image, label = self._trials[0]
        for name, step in self._steps():
            intensity = type(step).__module__.startswith("monai.transforms.intensity")
            fixed = intensity and not isinstance(step, monai.transforms.RandomizableTrait)
            if fixed and not torch.equal(self._apply(name, step, image, label)[0], image):
                yield (
                    f"{_KIND.key}: {type(step).__name__} is not random, and transforms run only "
                    "in training. Validation, the test and `predict` will see other values than "
                    "the model learnt from. Use `preprocessing`, or put it in the model"
                )

    def _apply(
        self, name: str, transform: Callable[[Any], Any], image: Tensor, label: Tensor
    ) -> tuple[Tensor, Tensor]:
        given = {
            "image": image.clone(),
            "label": label[None].clone() if self._masks else label.clone(),
        }
        try:
            result = transform(given)
        except Exception as error:
            cause = error
            while isinstance(cause.__cause__, Exception):  # MONAI's `Compose` wraps the real one.
                cause = cause.__cause__
            raise _KIND.refusal(
                name,
                f"raised {type(cause).__name__}: {cause}",
                'Correct it. It is given a dictionary with "image" and "label", as are those of '
                "MONAI's transforms whose names end in `d`",
            ) from error
        if not isinstance(result, Mapping) or not given.keys() <= result.keys():
            raise _KIND.refusal(
                name,
                f"returned a {type(result).__name__}",
                'Return one dictionary with "image" and "label"',
            )
        new_image, new_label = (
            Tensor.as_subclass(torch.as_tensor(result[key]), Tensor) for key in given
        )
        if new_image.shape != image.shape or new_label.numel() != label.numel():
            raise _KIND.refusal(
                name,
                f"changed the shapes to {list(new_image.shape)} and {list(new_label.shape)}",
                "Keep them: `preprocessing.fit` crops, and the loss makes one-hot targets",
            )
        if not torch.isin(
            new_label.float(), torch.cat([label.unique().float(), torch.zeros(1)])
        ).all():
            raise _KIND.refusal(
                name,
                "made up new values in the label",
                'Resample it with `mode="nearest"`, and change only the image\'s intensity',
            )
        return new_image.float().contiguous(), new_label.reshape(label.shape).to(label.dtype)

    def _steps(self) -> Iterator[tuple[str, Any]]:
        """Each transform that is not a mere list of others, with the factory that built it."""
        waiting = list(self._transforms)
        while waiting:
            name, step = waiting.pop(0)
            if isinstance(step, monai.transforms.Compose):
                waiting += [(name, inner) for inner in step.transforms]
            else:
                yield name, step

    def _vet_step(self, name: str, step: object) -> None:
        family, kind = type(step).__module__, type(step).__name__
        if family.startswith("monai.transforms.io"):
            raise _KIND.refusal(name, f"uses {kind}", "Remove it: secure-fl reads the files itself")
        moves = family.startswith(("monai.transforms.spatial", "monai.transforms.croppad"))
        keys = set(getattr(step, "keys", ()))
        if moves and self._masks and len(keys & {"image", "label"}) == 1:
            raise _KIND.refusal(
                name, f"lets {kind} move the image apart from its mask", "Give it both as `keys`"
            )

    def _vet(self, private: bool) -> None:
        first = [self(*self._trials[0], seed) for seed in range(_TRIALS)]
        if not all(image.isfinite().all() for image, _ in first):
            raise ConfigError(f"{_KIND.key}: they give values that are not finite. Correct them")
        for seed, before in enumerate(first) if private else ():
            self(*self._trials[1], seed)
            if not all(map(torch.equal, self(*self._trials[0], seed), before)):
                raise ConfigError(
                    f"{_KIND.key}: the same image and seed gave two results, so one patient's "
                    "image could carry another's, which would break the guarantee of `dp`. Keep "
                    "no state, and draw from MONAI's, torch's or NumPy's own generator"
                )


@contextmanager
def _seeded(seed: int) -> Iterator[np.random.Generator]:
    """Seed the global generators that a transform may draw from, and put them back after."""
    rng = np.random.default_rng(seed)
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            np.random.seed(rng.integers(2**32, size=4))
            random.seed(int(rng.integers(2**63)))
            yield rng
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
