"""How the probe learns from joint steps. Its rate follows from the noise, not from any data set."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.config.dp import DpConfig
from secure_fl.config.study import StudyConfig
from secure_fl.models.devices import without_tf32
from secure_fl.models.probe import LOGITS_A_WEIGHT, Probe
from secure_fl.privacy.step import Patients, clipped_sum
from secure_fl.training.descent import Descent
from secure_fl.training.private_step import PrivateStep
from secure_fl.training.trainer import Trainer


@dataclass(frozen=True)
class _Recipe:
    logit_noise: float
    """The rate is such that all the steps' noise adds up to about this deviation in a logit."""
    centring: float
    """The share of the steps that estimate the centre."""
    centre: float
    """The squared length that the centre is expected to have."""
    scatter: float
    """The squared distance of a patient's mean token from it."""


_FOR_MASKS = _Recipe(logit_noise=1.5, centring=0.075, centre=0.2, scatter=0.04)
_FOR_CLASSES = _Recipe(logit_noise=2.5, centring=0.15, centre=0.65, scatter=0.15)
_LONGEST_STEP = 60.0
"""In logits, where there is no noise. Longer steps overshoot."""
_USUAL_RATE: float = DpConfig.model_fields["learning_rate"].default
"""Another `dp.learning_rate` scales the rate in proportion."""
_MOMENTUM = 0.8
_OVERSHOT = -0.5
"""Below this cosine between the gradient and the velocity, the velocity is dropped."""


class ProbeDescent(Descent):
    """The first steps estimate the centre of the features. The rest descend with momentum.

    The rate falls steadily to nothing, which averages out the noise of the last steps.
    """

    def __init__(
        self,
        probe: Probe,
        trainer: Trainer,
        step: PrivateStep | None,
        config: StudyConfig,
        dp: DpConfig,
    ) -> None:
        super().__init__(trainer, step, config, dp)
        self._probe, self._steps = probe, config.rounds * dp.steps
        self._recipe = recipe = _FOR_MASKS if config.outputs.per_pixel else _FOR_CLASSES
        self._is_centre = trainer.parameters.positions_of(probe.centre)
        # A model that an earlier study exported has its centre, and its readout depends on that.
        learns = self._is_centre.any() and not probe.centre.weight.any()
        self._centring = math.floor(recipe.centring * self._steps + 1e-9) if learns else 0
        self._doubt = recipe.centre
        """The squared distance that is expected between `centre` and the true one."""
        self._velocity = np.zeros(len(self._is_centre))

    def part(self, drawn: Patients, step: int) -> NDArray[np.float64]:
        if step >= self._centring:
            return self.clipped_sum(drawn)
        total, zero = np.zeros(len(self._is_centre)), torch.zeros(self._probe.width)
        # One image at a time, so that not even its rounding depends on another.
        with without_tf32():
            offsets = clipped_sum(drawn, self._offsets, self._dp.clip_norm, zero, chunk=1)
        total[self._is_centre] = offsets.numpy()
        return total

    def apply(self, mean: NDArray[np.float64], deviation: float, step: int) -> None:
        mean, deviation = mean / self._dp.clip_norm, deviation / self._dp.clip_norm
        if step < self._centring:
            change = self._is_centre * mean * self._centre_step(deviation)
        else:
            # With little noise the steps are long, and momentum would carry them ever further out.
            overshot = _cosine(mean[~self._is_centre], self._velocity[~self._is_centre]) < _OVERSHOT
            self._velocity = (not overshot) * _MOMENTUM * self._velocity + (1 - _MOMENTUM) * mean
            change = ~self._is_centre * self._velocity * -self._rate(deviation, step)
        parameters = self._trainer.parameters
        parameters.write((parameters.read() + change).astype(np.float32))

    def state(self) -> dict[str, NDArray[Any]]:
        centring = np.array([self._centring, self._doubt])
        return {"velocity": self._velocity, "centring": centring}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._velocity = arrays["velocity"]
        self._centring, self._doubt = int(arrays["centring"][0]), float(arrays["centring"][1])

    @property
    def _radius(self) -> float:
        """A patient's offset from the centre is clipped to this."""
        return math.sqrt(self._doubt + self._recipe.scatter)

    @torch.no_grad()
    def _offsets(self, positions: Sequence[int]) -> Tensor:
        features, _ = next(self._trainer.views.plain(positions))
        offsets = self._probe.mean_token(features) - self._probe.centre.weight
        return offsets.cpu() * (self._dp.clip_norm / self._radius)

    def _centre_step(self, deviation: float) -> float:
        """A Kalman filter: the more noise there is, the less the centre moves."""
        radius = self._radius
        gain = self._doubt / (self._doubt + self._probe.width * (radius * deviation) ** 2)
        self._doubt *= 1 - gain
        return gain * radius

    def _rate(self, deviation: float, step: int) -> float:
        steps = self._steps - self._centring
        noisy = deviation * math.sqrt(steps) / self._recipe.logit_noise
        mean_rate = 1 / (noisy + 1 / _LONGEST_STEP)
        falling = 2 * (self._steps - step) / (steps + 1)
        return self._dp.learning_rate / _USUAL_RATE * mean_rate * falling / LOGITS_A_WEIGHT


def _cosine(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """The sums are exact, so that sites on different processors decide alike."""
    lengths = math.sqrt(math.fsum(a * a) * math.fsum(b * b))
    return math.fsum(a * b) / lengths if lengths else 0.0
