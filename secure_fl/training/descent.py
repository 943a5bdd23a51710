"""The model's side of a joint step: the sum of clipped gradients, and the move that follows."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.dp import DpConfig
from secure_fl.config.study import StudyConfig
from secure_fl.errors import RunError
from secure_fl.privacy.step import Patients
from secure_fl.training.private_step import PrivateStep
from secure_fl.training.trainer import Trainer


class Descent:
    """`step` is None at a site that only tests, which applies the means and gives no gradient."""

    def __init__(
        self, trainer: Trainer, step: PrivateStep | None, config: StudyConfig, dp: DpConfig
    ) -> None:
        self._trainer, self._step, self._dp = trainer, step, dp

    def part(self, drawn: Patients, step: int) -> NDArray[np.float64]:
        """This site's part in a step's sum: for each patient, a vector within `dp.clip_norm`."""
        return self.clipped_sum(drawn)

    def clipped_sum(self, drawn: Patients) -> NDArray[np.float64]:
        """The sum over patients of a gradient whose norm is at most `dp.clip_norm`."""
        if self._step is None:
            raise RunError("A site that only tests has no gradient to give")
        rng = np.random.default_rng(secrets.randbits(128))
        return self._step.clipped_sum(drawn, partial(self._trainer.views.augmented, rng=rng))

    def apply(self, mean: NDArray[np.float64], deviation: float, step: int) -> None:
        """Move the weights, in the same way at every site. `deviation` is that of the noise."""
        optimiser = self._trainer.optimiser
        optimiser.begin(step // self._dp.steps + 1)
        weights = list(self._trainer.parameters.shared.values())
        parts = torch.from_numpy(mean).float().split([weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            # In the parameter's own layout: a fused optimiser pairs the two by memory address.
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))
        optimiser.torch.step()
        optimiser.end()

    def state(self) -> dict[str, NDArray[Any]]:
        """What must be stored beside the trainer's own tensors."""
        return {}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Go on from what `state` gave."""
