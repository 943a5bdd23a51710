"""A plan in the making, and what follows from the choices so far."""

import math
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.planning.complete import SECTIONS, completed, stated_in
from secure_fl.planning.costs import Network, Size
from secure_fl.planning.fingerprint import Fingerprint
from secure_fl.planning.recipe import TIERS
from secure_fl.planning.scales import is_private
from secure_fl.planning.sizes import Limits, Spacing

_CUT_ACROSS = {"sagittal": 0, "coronal": 1, "axial": 2}
_TAILORING_PASSES = 2.5
"""A site that is unlike its peers tailors for up to this many times `tailoring_rounds`."""


def stated(config: StudyConfig) -> dict[str, Any]:
    return stated_in(config, config.planning.noting(config).stated)


def key_of(name: str) -> str:
    """Return the key in a study of one of `Plan`'s fields."""
    return f"{SECTIONS[name]}.{name}" if name in SECTIONS else name


@dataclass
class Draft:
    """The choices so far. Each later one sees the study as the earlier ones complete it."""

    config: StudyConfig
    data: Fingerprint
    dims: int
    chosen: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tier, self._stated = TIERS[self.config.planning.device], stated(self.config)
        self.on_cpu, self.private = self.config.planning.device == "cpu", is_private(self.config)

    def is_open(self, *names: str) -> bool:
        """Whether the study states none of these fields of `Plan`."""
        return all(n not in self._stated.get(SECTIONS.get(n, ""), self._stated) for n in names)

    def choose(self, name: str, value: object, reason: str) -> None:
        if self.is_open(name):
            self.chosen[name] = value
            self.reasons[key_of(name)] = reason

    @property
    def plan(self) -> Plan:
        return Plan.model_validate({"image_size": (16,) * self.dims} | self.chosen)

    @property
    def study(self) -> StudyConfig:
        try:
            return completed(self.config, self.plan)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ConfigError(f"no plan suits what the study states: {cause}.") from None

    @property
    def axes(self) -> tuple[int, ...]:
        """The fingerprint's axes that the network sees, in its order."""
        if self.dims == 3:
            return 0, 1, 2
        preprocessing, spacing = self.config.preprocessing, self.data.spacing
        cut = _CUT_ACROSS.get(preprocessing.slices, 2) if self.data.volumes else 2
        if preprocessing.slices == "auto" and self.data.thick and spacing:
            cut = spacing.index(max(spacing))
        return tuple(axis for axis in (2, 1, 0) if axis != cut)

    @property
    def slices(self) -> int:
        """How many inputs of the network a typical image is cut into."""
        return math.prod(n for axis, n in enumerate(self.data.sides) if axis not in self.axes)

    @property
    def inputs_a_site(self) -> int:
        trainers = sum(site.trains for site in self.config.sites)
        return max(1, self.data.images * self.slices // trainers)

    @property
    def grid(self) -> tuple[Size, Spacing]:
        return self.plan.image_size, self.study.preprocessing.spacing or ()

    @property
    def limits(self) -> Limits:
        study = self.study
        outputs, training = len(study.outputs) * study.outputs.per_pixel, study.training
        model, cache = study.model, 2 * 2**20 * training.cache_megabytes
        network = Network(model.backbone, model.width, study.input_channels, outputs, cache)
        steps = training.steps or max(self.tier.fewest_steps, training.fewest_steps or 0)
        if training.epochs:
            steps = math.ceil(training.epochs * self.inputs_a_site / training.batch_size)
        operations = math.inf if self.private else self._operations_a_round / steps
        return Limits(network, training.batch_size, study.planning.gigabytes * 1e9, operations)

    @property
    def affordable_steps(self) -> int:
        limits = self.limits
        a_step = limits.batch * limits.network.cost(*self.grid).operations
        return int(self._operations_a_round // a_step)

    @property
    def _operations_a_round(self) -> float:
        study = self.study
        rounds = max(study.rounds, 1) + math.ceil(_TAILORING_PASSES * study.tailoring_rounds)
        return 3600 * (study.planning.hours or self.tier.hours) * self.tier.operations / rounds
