"""The canary audit: the real DP training path, run on synthetic patients and attacked.

Each canary joins the training set on the toss of a coin. Its images yield the model's real
gradient plus a spike, far beyond the clipping bound, on a weight that belongs to it alone. The
attacker adds up what the optimiser is handed for that weight, and guesses who joined. No real
image is read, and the ledger is a temporary one.

Under joint steps the attacker is a colluding site. It reads the sums, and takes out all that it and
its accomplices put in. It knows the other sites' patients too, so only their noise is left. Guesses
could not show that one share among many is missing, so that noise is also measured.

A second, short training repeats this with gradients so small that their squares are 0 in single
precision, and a clipping norm that is smaller still. It tests the arithmetic, not the study's
settings, so it always claims an epsilon of 1, which its canaries are enough to contradict.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.config.dp import DpConfig
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation.noise import with_noise
from secure_fl.leakage.one_run import CanaryResult, judge
from secure_fl.models.build import build_network
from secure_fl.models.network import Features, Network
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import Ledger
from secure_fl.privacy.plan import Plan, make_plan
from secure_fl.privacy.randomness import draw, uniform
from secure_fl.privacy.rounding import StepCode
from secure_fl.privacy.spending import Budget
from secure_fl.protocol.joint_step import step_quantities
from secure_fl.tasks.base import Task
from secure_fl.tasks.table import task_of
from secure_fl.training.optimiser import Optimiser
from secure_fl.training.private import SitePrivacy
from secure_fl.training.private_step import PrivateStep, random_batch

_FEWEST_CANARIES = 20
_SPIKE = 1e4
# Honest noise is measured this many standard errors too low less than once in a million audits.
_UNLIKELY = 5
# So many values for each squared share put one missing share twice as far out as that.
_NOISE_SAMPLES = 400
_FAINT_CANARIES = 200
_FAINT_SPIKE = 1e-24
_FAINT_DP = DpConfig(epsilon=1, sample_rate=1, steps=1, clip_norm=1e-32, moments_share=0)


def canary_audit(
    config: StudyConfig, site: str, *, canaries: int = 200, device: str = "cpu"
) -> CanaryResult:
    """Train as `site` would under its DP settings, and bound epsilon from below."""
    dp = config.dp_at(site)
    if dp is None:
        raise ConfigError(f"dp: {site} trains without DP, so it has no claim to audit. Set `dp`")
    if canaries < _FEWEST_CANARIES:
        raise ConfigError(f"{canaries} canaries can show nothing. Use {_FEWEST_CANARIES} or more")
    task = task_of(config)
    network = _Probed(build_network(config, device=device), task, canaries).to(device)
    result = _attack(config, site, network, _SPIKE * max(dp.clip_norm, 1.0))
    faint = _FAINT_DP.model_copy(update={"method": dp.method})
    alone = config.site(site).model_copy(update={"dp": faint})
    short = config.model_copy(update={"sites": (alone,), "rounds": 1, "dp": None})
    bare = _Probed(_Nothing(), None, _FAINT_CANARIES).to(device)
    return result.model_copy(update={"faint": _attack(short, site, bare, _FAINT_SPIKE)})


def _attack(config: StudyConfig, site: str, network: "_Probed", spike: float) -> CanaryResult:
    plan, weights = make_plan(config, site), network.probe.weight
    if plan is None:
        raise ValueError("A canary audit needs `dp`")
    included = uniform(network.probe.in_features) < 0.5
    images = _Images(config, network, included, spike)
    if plan.joint:
        return _attack_sums(config, plan, network, images, included)
    optimiser = Optimiser(network, config.training.model_copy(update={"proximal": 0}), plan.rounds)
    seen = torch.zeros_like(weights[0]).detach()

    def watch(*_: object) -> None:
        if weights.grad is not None:
            seen.add_(weights.grad[0])

    optimiser.torch.register_step_pre_hook(watch)
    with TemporaryDirectory() as folder:
        ledger = Ledger(Path(folder), site)
        try:
            privacy = SitePrivacy(
                config, images.patients, Budget(plan, ledger, "canary", plan.epsilon, plan.delta)
            )
            privacy.bind(network, network.loss)
            for round_ in range(1, plan.rounds + 1):
                optimiser.begin(round_)
                privacy.train_round(round_, optimiser.torch, images.fetch)
            return judge(seen.cpu().numpy(), included, privacy.epsilon(), plan.delta)
        finally:
            ledger.close()


def _attack_sums(
    config: StudyConfig,
    plan: Plan,
    network: "_Probed",
    images: "_Images",
    included: NDArray[np.bool_],
) -> CanaryResult:
    step = PrivateStep(config, plan, images.patients, network, network.loss)
    size, steps = sum(each.numel() for each in step.parameters), plan.rounds * plan.steps
    whole = step_quantities(config, size)[0]
    code = StepCode(size, plan.clip_norm, whole.sensitivity, whole.bound)
    # The probe's weights come last. The other entries only serve to measure the noise.
    length = len(included) + math.ceil(_NOISE_SAMPLES * plan.shares**2 / steps)
    quantity, seen, squares = replace(whole, length=length), np.zeros(len(included)), 0.0
    for _ in range(steps):
        drawn = draw(images.patients, plan.sample_rate, plan.images_per_patient)
        encoded = code.encode(step.clipped_sum(drawn, images.fetch), len(drawn))
        exact = np.pad(encoded[size - len(included) : size], (0, length - len(included)))
        total = np.zeros(length)
        for values in (exact, *[0 * exact] * (plan.shares - 1)):
            secret, noise = secrets.token_bytes(32), plan.gradients.own_noise
            total += with_noise([quantity], {whole.name: values}, secret, noise)[whole.name]
        seen += total[: len(included)]
        squares += float(np.square(total[len(included) :]).mean())
    found = math.sqrt(squares / steps) / (plan.noise_multiplier * whole.sensitivity)
    lacking = found < 1 - _UNLIKELY / math.sqrt(2 * steps * (length - len(included)))
    claimed = epsilon([plan.gradients] * plan.rounds, plan.delta)
    result = judge(seen, included, claimed, plan.delta)
    return result.model_copy(update={"noise_found": found, "lacks_noise": lacking})


class _Nothing(Network):
    """A network with no weights and no output, so that the spike is all of a gradient."""

    @property
    def head(self) -> nn.Module:
        return self

    def encode(self, images: Tensor) -> Features:
        return (images.flatten(1)[:, :0],)

    def decode(self, features: Features) -> Tensor:
        return features[0]


class _Probed(Network):
    """The study's network, with one more weight for each canary."""

    def __init__(self, inner: Network, task: Task | None, canaries: int) -> None:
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
        if self._task is None:
            return outputs[:, -1]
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
