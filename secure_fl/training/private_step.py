"""A model bound to DP-SGD: checked, tried on made-up images, and ready to take steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.config.study import StudyConfig
from secure_fl.models.devices import without_tf32
from secure_fl.models.network import Features, Network
from secure_fl.privacy.plan import Plan
from secure_fl.privacy.step import AddNoise, Patients, clipped_sum, noised_gradient, unseeded_torch
from secure_fl.tasks.base import Loss
from secure_fl.tasks.table import task_of

Fetch = Callable[[Sequence[int]], tuple[Features, Tensor]]


def patients_go_alone(config: StudyConfig) -> bool:
    """Whether each patient passes through the network in a batch with no other patient.

    A study that shapes its own network could make one that passes the checks and yet mixes a batch
    on real images, or one whose gradient is all rounding error, which depends on the batch.
    """
    model, loss = config.model, config.training.loss
    shaped = model.arguments or model.frozen or (loss and loss.arguments)
    return bool(shaped) or config.training.batch_size == 1


class PrivateStep:
    """Raises `ConfigError` if the model would break the guarantee."""

    def __init__(
        self, config: StudyConfig, plan: Plan, patients: Patients, network: Network, loss: Loss
    ) -> None:
        # Imported here: Opacus takes seconds to load, which a study without DP should not pay.
        from secure_fl.privacy.validation import on_trial, validated_gradients

        self._plan, self._patients, self._network, self._loss = plan, patients, network, loss
        self._chunk, self._alone = config.training.batch_size, patients_go_alone(config)
        self._device = next(network.parameters()).device
        images, labels = (tensor.to(self._device) for tensor in random_batch(config))
        with _full_precision(self._device):
            self._gradients = validated_gradients(network, loss, images, labels)
        self.parameters = list(self._gradients.parameters.values())
        with on_trial(network):
            self._try_out(images, labels)

    def set_gradients(self, fetch: Fetch, add_noise: AddNoise) -> None:
        """Put one step's noised gradient in each parameter's `grad`."""
        self._network.train()
        noised = self._noised(self._plan, self._patients, fetch, add_noise)
        for weight, part in zip(self.parameters, noised.split(self._gradients.sizes), strict=True):
            # In the parameter's own layout: a fused optimiser pairs the two by memory address.
            weight.grad = torch.empty_like(weight).copy_(part.view_as(weight))

    def clipped_sum(self, drawn: Patients, fetch: Fetch) -> NDArray[np.float64]:
        """The sum of these patients' clipped gradients. It has no noise, and is for the gate."""
        self._network.train()
        of, zero = partial(self._gradients_of, fetch), self._gradients.zeros()
        with unseeded_torch(self._device), _full_precision(self._device):
            total = clipped_sum(
                drawn, of, self._plan.clip_norm, zero, self._chunk, alone=self._alone
            )
        return total.cpu().numpy()

    def _gradients_of(self, fetch: Fetch, positions: Sequence[int]) -> Tensor:
        features, targets = fetch(positions)
        return self._gradients(lambda: self._loss(self._network.decode(features), targets))

    def _noised(self, plan: Plan, patients: Patients, fetch: Fetch, add_noise: AddNoise) -> Tensor:
        of, zero = partial(self._gradients_of, fetch), self._gradients.zeros()
        with unseeded_torch(self._device), _full_precision(self._device):
            return noised_gradient(
                plan, patients, of, zero, self._chunk, add_noise, alone=self._alone
            )

    def _try_out(self, images: Tensor, labels: Tensor) -> None:
        """Take a step as large as a real one, so that a lack of memory shows before any charge."""
        with torch.no_grad():
            features = self._network.encode(images[:1])

        def fetch(positions: Sequence[int]) -> tuple[Features, Tensor]:
            first = [0] * len(positions)
            return tuple(level[first] for level in features), labels[first]

        # Room for `grad`, and for the optimiser's two moving averages.
        reserved = self._gradients.zeros(3)
        self._noised(replace(self._plan, sample_rate=1.0), self._largest_batch(), fetch, np.copy)
        del reserved

    def _largest_batch(self) -> Patients:
        """Make up the patients of the largest batch that training is likely to meet."""
        each = min(self._plan.images_per_patient, max(map(len, self._patients), default=1))
        expected = self._plan.sample_rate * len(self._patients)
        drawn = min(len(self._patients), math.ceil(expected + 4 * math.sqrt(expected)))
        if self._alone:
            return [range(min(each, self._chunk))]
        return [[image] for image in range(max(1, min(drawn * each, self._chunk)))]


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Turn off mixed precision and TF32, whose rounding depends visibly on the rest of a batch."""
    with without_tf32(), torch.autocast(device.type, enabled=False):
        yield


def random_batch(config: StudyConfig) -> tuple[Tensor, Tensor]:
    """Make three random images that differ enough to show if a model mixes a batch."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(3, config.input_channels, *config.image_size, generator=generator)
    images = torch.stack([noise[0], 0.5 * noise[1], 2 * noise[2] - 0.5])
    return images, task_of(config).random_labels(generator)
