"""A site's training under differential privacy. The charges and the noise come from its budget."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.errors import ConfigError, RunError
from secure_fl.liveness import note_progress
from secure_fl.models.devices import without_tf32
from secure_fl.models.network import Network
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.moments import NoisedMoments, noised_moments
from secure_fl.privacy.plan import Plan
from secure_fl.privacy.spending import BudgetSpent, open_budget
from secure_fl.privacy.step import Patients
from secure_fl.tasks.base import Loss
from secure_fl.training.private_step import Fetch, PrivateStep, patients_go_alone


class NoiseSource(Protocol):
    """What training needs of a `Budget`, which at a real site is in another process."""

    plan: Plan

    def charge(self, kind: ReleaseKind, round_: int) -> bool: ...

    def noised(self, kind: ReleaseKind, values: NDArray[np.floating]) -> NDArray[np.float64]: ...

    def epsilon(self) -> float: ...


class SitePrivacy:
    """Every use of a site's training patients that may shape an upload goes through here."""

    def __init__(self, config: StudyConfig, patients: Patients, budget: NoiseSource) -> None:
        self._config, self._patients, self.budget, self.plan = config, patients, budget, budget.plan
        self.step: PrivateStep | None = None

    def epsilon(self) -> float:
        return self.budget.epsilon()

    def bind(self, network: Network, loss: Loss) -> None:
        """Adopt the model to train, and take a step on made-up images, which costs no budget.

        Raises `ConfigError`, naming what would break the guarantee.
        """
        self.step = PrivateStep(self._config, self.plan, self._patients, network, loss)

    def train_round(self, round_: int, optimiser: torch.optim.Optimizer, fetch: Fetch) -> None:
        """Charge the ledger, then take the plan's steps.

        `fetch` must give each image randomness that is independent of the other images, and that
        does not come from the study's seed.
        """
        if self.step is None:
            raise RunError("DP has no model to train. Call `bind` first")
        bound = set(self.step.parameters)
        if any(
            p.requires_grad and p not in bound
            for group in optimiser.param_groups
            for p in group["params"]
        ):
            raise RunError("The optimiser holds a parameter that DP has not checked. Bind it first")
        if not self.budget.charge("gradients", round_):
            raise BudgetSpent("The site has spent its privacy budget, and trains no further")
        for _ in range(self.plan.steps):
            self.step.set_gradients(fetch, partial(self.budget.noised, "gradients"))
            optimiser.step()
            note_progress()
        optimiser.zero_grad()

    def moments(
        self, round_: int, per_patient: Callable[[Patients], NDArray[np.floating]]
    ) -> NoisedMoments | None:
        """Charge for and release noised moments; None if the plan or the budget has none left."""
        if not self.budget.charge("moments", round_):
            return None
        groups: Sequence[Patients] = (
            [[p] for p in self._patients] if patients_go_alone(self._config) else [self._patients]
        )
        with without_tf32():
            activations = np.concatenate([per_patient(group) for group in groups])
        if activations.ndim != 2 or len(activations) != len(self._patients):
            raise RunError("Moments under DP need exactly one row for each training patient")
        noised = partial(self.budget.noised, "moments")
        return noised_moments(activations, noised, self.plan.moment_noise_multiplier)


def open_privacy(
    config: StudyConfig, site: SiteConfig, data: SiteData, budget_for: Callable[[int], NoiseSource]
) -> SitePrivacy | None:
    """None if the study has no DP at this site. `budget_for` takes the number of patients."""
    patients = data.train.patients
    if (dp := config.dp_at(site.name)) is None:
        return None
    if not (data.identified or dp.each_image_is_a_patient):
        raise ConfigError(
            f"dp: the data of {site.name} names no patients, and DP protects patients, not images. "
            "Add a `patient` column to its manifest, or, if no two images share a patient, set "
            "`dp.each_image_is_a_patient: true`"
        )
    positions = [position for images in patients for position in images]
    if len(set(positions)) != len(positions) or not all(patients):
        raise ConfigError(f"{site.name}: DP needs each training image to have exactly one patient")
    return SitePrivacy(config, patients, budget_for(len(patients)))


def trial_privacy(
    config: StudyConfig, site: SiteConfig, data: SiteData, stack: ExitStack
) -> SitePrivacy | None:
    """The same with a ledger that is thrown away, for training from which nothing leaves."""

    def budget_for(patients: int) -> NoiseSource:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        budget = stack.enter_context(closing(open_budget(config, site.name, patients, folder)))
        # With no sum to carry the noise, the site takes its steps alone and adds all of it.
        budget.plan = replace(budget.plan, joint=False, shares=1)
        return budget

    return open_privacy(config, site, data, budget_for)
