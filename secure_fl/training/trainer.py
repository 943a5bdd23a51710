"""A round of steps on a site's training images, and the way back if it goes wrong."""

import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.config.job_limits import require_round_length
from secure_fl.config.study import SiteConfig
from secure_fl.files.arrays import LARGE_BYTES
from secure_fl.memory import return_freed_memory
from secure_fl.models.network import Network
from secure_fl.privacy.spending import BudgetSpent
from secure_fl.tasks.base import Task
from secure_fl.training.optimiser import Optimiser, steps_a_round
from secure_fl.training.parameters import Parameters
from secure_fl.training.sampling import Odds, batches, drawing_odds
from secure_fl.training.seeds import seeded
from secure_fl.training.step import Step
from secure_fl.training.views import Views
from secure_fl.update import Vector

if TYPE_CHECKING:
    from secure_fl.training.private import SitePrivacy

Snapshot = dict[str, Tensor]


class Trainer:
    """Holds the optimiser, and takes the steps."""

    def __init__(
        self,
        task: Task,
        site: SiteConfig,
        network: Network,
        parameters: Parameters,
        views: Views,
        privacy: "SitePrivacy | None",
        salt: int,
    ) -> None:
        self._config, self._task, self._site = task.config, task, site
        self._network, self.views, self._privacy, self._salt = network, views, privacy, salt
        self._device = next(network.parameters()).device
        self.parameters = parameters
        settings = self._config.training
        # A site that only tests follows the joint steps of those that train.
        follows = not site.trains and self._config.joint_steps
        if dp := self._config.dp_at(self._config.summed_cohorts[0][0] if follows else site.name):
            settings = settings.model_copy(update={"learning_rate": dp.learning_rate})
        else:
            require_round_length(settings, len(views.split.samples))
        self.optimiser = Optimiser(network, settings, self._config.rounds)
        self.step = Step(network, task, self.optimiser.torch)
        """May be replaced. DP takes its own steps, and never this one."""
        self.anchor: Vector | None = None
        """What the FedProx term pulls towards. By default, the weights before each round."""

    def fit(self, round_: int) -> float | None:
        """Train one round, and return its mean loss. None under DP, which must not reveal it."""
        rng = seeded(self._config, self._site, round_, "training", self._salt)
        if self._privacy:
            rng = np.random.default_rng(secrets.randbits(128))
        self.optimiser.begin(round_)
        if self._config.training.proximal:
            anchor = self.parameters.read() if self.anchor is None else self.anchor
            self.optimiser.anchor = list(self.parameters.unflatten(anchor))
        self._network.train()
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            # `torch.manual_seed` spends milliseconds on each kind of GPU that is absent.
            generators = torch.default_generator if self._device.type == "cpu" else torch
            generators.manual_seed(int(rng.integers(2**63)))
            loss = None if self._privacy else self._take_steps(rng)
            if self._privacy:
                with suppress(BudgetSpent):
                    fetch = partial(self.views.augmented, rng=rng)
                    self._privacy.train_round(round_, self.optimiser.torch, fetch)
        self.optimiser.end()
        self._return_memory()
        return loss

    def tensors(self) -> Snapshot:
        """All that training changes, not copied."""
        return _joined(model=self.parameters.changing, optimiser=self.optimiser.state())

    def snapshot(self) -> Snapshot:
        """A copy of all that training changes."""
        kept = _joined(model=self.parameters.copy(), optimiser=self.optimiser.state())
        # The optimiser takes the copy, since its present state may be mapped from a file.
        self.optimiser.restore(self.optimiser.state())
        return kept

    def use_memory_mapped(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Free memory by pointing the optimiser's CPU state at arrays mapped from files."""
        for name, tensor in self.optimiser.state().items():
            stored = state.get(f"optimiser/{name}")
            if stored is not None and tensor.device.type == "cpu" and tensor.is_contiguous():
                tensor.data = torch.from_numpy(stored)
        self._return_memory()

    def load(self, snapshot: Snapshot) -> None:
        self.parameters.load(_part(snapshot, "model"))
        self.optimiser.restore(_part(snapshot, "optimiser"))

    def _return_memory(self) -> None:
        if self.parameters.initial.nbytes > LARGE_BYTES:
            return_freed_memory()

    def _take_steps(self, rng: np.random.Generator) -> float | None:
        settings, images = self._config.training, len(self.views.split.samples)
        steps = steps_a_round(settings, images, self._network)
        drawn = batches(images, self._odds, settings.batch_size, steps * self.step.batches, rng)
        fetched = self.views.stream(drawn, rng)
        loss = float(torch.stack([self.step(fetched) for _ in range(steps)]).mean())
        return loss if math.isfinite(loss) else None

    @cached_property
    def _odds(self) -> Odds | None:
        return drawing_odds(self._task, self.views.split, self._config.training)


def _joined(**parts: Mapping[str, Tensor]) -> Snapshot:
    return {f"{part}/{name}": t.detach() for part in parts for name, t in parts[part].items()}


def _part(snapshot: Snapshot, part: str) -> Snapshot:
    prefix = f"{part}/"
    return {key.removeprefix(prefix): t for key, t in snapshot.items() if key.startswith(prefix)}
