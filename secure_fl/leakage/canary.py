"""The canary audit: the real DP training path, run on synthetic patients and attacked.

Each canary joins the training set on the toss of a coin. Its images yield the model's real
gradient plus a spike, far beyond the clipping bound, on a weight that belongs to it alone. The
attacker adds up what the optimiser is handed for that weight, and guesses who joined. No real
image is read, and the ledger is a temporary one.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.leakage.one_run import CanaryResult, judge
from secure_fl.models.build import build_network
from secure_fl.models.network import Features, Network
from secure_fl.privacy.ledger import Ledger
from secure_fl.privacy.plan import make_plan
from secure_fl.privacy.randomness import uniform
from secure_fl.tasks.base import Task
from secure_fl.tasks.table import task_of
from secure_fl.training.optimiser import Optimiser
from secure_fl.training.private import Cap, SitePrivacy, random_batch

_FEWEST_CANARIES = 20
_SPIKE = 1e4


def canary_audit(
    config: StudyConfig, site: str, *, canaries: int = 200, device: str = "cpu"
) -> CanaryResult:
    """Train as `site` would under its DP settings, and bound epsilon from below."""
    plan = make_plan(config, site)
    if plan is None:
        raise ConfigError(f"dp: {site} trains without DP, so it has no claim to audit. Set `dp`")
    if canaries < _FEWEST_CANARIES:
        raise ConfigError(f"{canaries} canaries can show nothing. Use {_FEWEST_CANARIES} or more")
    included = uniform(canaries) < 0.5
    network = _Probed(build_network(config), task_of(config), canaries).to(device)
    images = _Images(config, network, included, _SPIKE * max(plan.clip_norm, 1.0))
    optimiser = Optimiser(network, config.training.model_copy(update={"proximal": 0}), plan.rounds)
    seen = torch.zeros(canaries, device=device)

    def watch(*_: object) -> None:
        if network.probe.weight.grad is not None:
            seen.add_(network.probe.weight.grad[0])

    optimiser.torch.register_step_pre_hook(watch)
    with TemporaryDirectory() as folder:
        ledger, cap = Ledger(Path(folder), site), Cap(plan.epsilon, plan.delta)
        try:
            privacy = SitePrivacy(config, plan, images.patients, ledger, cap, "canary")
            privacy.bind(network, network.loss)
            for round_ in range(1, plan.rounds + 1):
                optimiser.begin(round_)
                privacy.train_round(round_, optimiser.torch, images.fetch)
            return judge(seen.cpu().numpy(), included, privacy.epsilon(), plan.delta)
        finally:
            ledger.close()


class _Probed(Network):
    """The study's network, with one more weight for each canary."""

    def __init__(self, inner: Network, task: Task, canaries: int) -> None:
        super().__init__()
        self._task = task
        self.inner = inner
        self.probe = nn.utils.skip_init(nn.Linear, canaries, 1, bias=False)
        nn.init.zeros_(self.probe.weight)

    @property
    def head(self) -> nn.Module:
        return self.inner.head

    def encode(self, images: Tensor) -> Features:
        return (*self.inner.encode(images), images.new_zeros(len(images), self.probe.in_features))

    def decode(self, features: Features) -> Tensor:
        """Each image's flattened logits, then its probe's output."""
        logits = self.inner.decode(features[:-1])
        return torch.cat([logits.flatten(1), self.probe(features[-1])], dim=1)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = outputs[:, :-1].reshape(
            len(labels), -1, *self._task.outputs.shape(self._task.image_size)
        )
        return self._task.losses(logits, labels) + outputs[:, -1]


class _Images:
    """The included canaries' images. Every fourth has two, to put the grouping to the test."""

    def __init__(
        self, config: StudyConfig, network: _Probed, included: NDArray[np.bool_], spike: float
    ) -> None:
        device = network.probe.weight.device
        images, labels = random_batch(config)
        with torch.no_grad():
            self._features = network.inner.eval().encode(images.to(device))
        self._labels, self._canaries, self._spike = labels.to(device), len(included), spike
        members = np.flatnonzero(included).tolist()
        self.patients = [(2 * i,) if i % 4 else (2 * i, 2 * i + 1) for i in members]

    def fetch(self, positions: Sequence[int]) -> tuple[Features, Tensor]:
        at = torch.tensor(positions, device=self._labels.device)
        picks = at % len(self._labels)
        spikes = self._spike * nn.functional.one_hot(at // 2, self._canaries).float()
        return (*(level[picks] for level in self._features), spikes), self._labels[picks]
