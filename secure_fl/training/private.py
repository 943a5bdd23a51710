"""A site's differential privacy: its plan, its ledger, and the training that they govern."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.limits import require_limits
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.errors import ConfigError, RunError
from secure_fl.liveness import note_progress
from secure_fl.models.devices import without_tf32
from secure_fl.models.network import Network
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.ledger import Ledger, Mark, read_ledger
from secure_fl.privacy.moments import NoisedMoments, noised_moments
from secure_fl.privacy.plan import Earlier, Plan, make_plan
from secure_fl.privacy.step import Patients
from secure_fl.tasks.base import Loss
from secure_fl.training.private_step import Fetch, PrivateStep, patients_go_alone


class BudgetSpent(RunError):
    """Training was asked of a site that cannot afford it."""


@dataclass(frozen=True)
class Cap:
    """The most that a ledger may ever hold, over all runs."""

    epsilon: float
    delta: float


class SitePrivacy:
    """Every use of a site's training patients that may shape an upload goes through here."""

    def __init__(
        self,
        config: StudyConfig,
        plan: Plan,
        patients: Sequence[Sequence[int]],
        ledger: Ledger,
        cap: Cap,
        run: str,
    ) -> None:
        self.plan = plan
        self._config, self._patients = config, patients
        self._ledger, self._cap, self._run = ledger, cap, run
        self._step: PrivateStep | None = None

    def epsilon(self) -> float:
        """Return what all runs together have spent, at this study's delta."""
        return epsilon(self._ledger.record.releases(), self.plan.delta)

    def can_afford_round(self) -> bool:
        return self._can_afford(self.plan.gradients)

    def charged(self, round_: int) -> bool:
        """Whether this run has paid for training that round."""
        return any(
            (entry.run, entry.round, entry.release.kind) == (self._run, round_, "gradients")
            for entry in self._ledger.record.entries
        )

    def mark(self) -> Mark:
        """Return the ledger's fingerprint, which the journal keeps for `require`."""
        return self._ledger.record.mark()

    def require(self, mark: Mark) -> None:
        """Raise `LedgerError` if the ledger has lost a charge since `mark` was taken."""
        self._ledger.require(mark)

    def close(self) -> None:
        self._ledger.close()

    def bind(self, network: Network, loss: Loss) -> None:
        """Adopt the model to train, and take a step on made-up images, which costs no budget.

        Raises `ConfigError`, naming what would break the guarantee.
        """
        self._step = PrivateStep(self._config, self.plan, self._patients, network, loss)

    def train_round(self, round_: int, optimiser: torch.optim.Optimizer, fetch: Fetch) -> None:
        """Charge the ledger, then take the plan's steps.

        `fetch` must give each image randomness that is independent of the other images, and that
        does not come from the study's seed.
        """
        if self._step is None:
            raise RunError("DP has no model to train. Call `bind` first")
        bound = set(self._step.parameters)
        if any(
            p.requires_grad and p not in bound
            for group in optimiser.param_groups
            for p in group["params"]
        ):
            raise RunError("The optimiser holds a parameter that DP has not checked. Bind it first")
        if not self.can_afford_round():
            raise BudgetSpent(
                f"{self._ledger.record.site} has spent its privacy budget, and trains no further"
            )
        # Charged before training: a crash may waste budget, but can never refund it.
        self._ledger.charge(self._run, round_, self.plan.delta, self.plan.gradients)
        for _ in range(self.plan.steps):
            self._step.set_gradients(fetch)
            optimiser.step()
            note_progress()
        optimiser.zero_grad()

    def moments(
        self, round_: int, per_patient: Callable[[Patients], NDArray[np.floating]]
    ) -> NoisedMoments | None:
        """Charge for and release noised moments; None if the plan or the budget has none left."""
        release = self.plan.moments(round_)
        if release is None or not self._can_afford(release):
            return None
        self._ledger.charge(self._run, round_, self.plan.delta, release)
        groups = (
            [[p] for p in self._patients] if patients_go_alone(self._config) else [self._patients]
        )
        with without_tf32():
            activations = np.concatenate([per_patient(group) for group in groups])
        if activations.ndim != 2 or len(activations) != len(self._patients):
            raise RunError("Moments under DP need exactly one row for each training patient")
        return noised_moments(activations, len(self._patients), release.noise_multiplier)

    def _can_afford(self, release: Release) -> bool:
        record = self._ledger.record
        return (
            epsilon([*record.releases(self._run), release], self.plan.delta) <= self.plan.epsilon
            and epsilon([*record.releases(), release], self._cap.delta) <= self._cap.epsilon
        )


def open_privacy(
    config: StudyConfig,
    site: SiteConfig,
    data: SiteData,
    ledger_folder: Path,
    *,
    cap: float | None,
    cap_delta: float | None = None,
    run: str | None = None,
    witness: Path | None = None,
    extended_after: int = 0,
) -> SitePrivacy | None:
    """Plan the site's DP and lock its ledger; None if the study has no DP at this site.

    `run` may spend the study's epsilon, across resumes; by default it is the configuration's hash.
    The whole ledger may hold `cap`, or without one the study's epsilon. It is measured at
    `cap_delta` if that is smaller than the study's, so that a study cannot stretch the cap.
    """
    require_limits(config)
    patients = data.train.patients
    run = run or config.digest().hex()
    record = read_ledger(ledger_folder, witness) if config.dp_at(site.name) else None
    plan = make_plan(config, site.name, len(patients), Earlier.of(record, run, extended_after))
    if plan is None:
        return None
    dp = config.dp_at(site.name)
    if not (data.identified or (dp and dp.each_image_is_a_patient)):
        raise ConfigError(
            f"dp: the data of {site.name} names no patients, and DP protects patients, not images. "
            "Add a `patient` column to its manifest, or, if no two images share a patient, set "
            "`dp.each_image_is_a_patient: true`"
        )
    positions = [position for images in patients for position in images]
    if len(set(positions)) != len(positions) or not all(patients):
        raise ConfigError(f"{site.name}: DP needs each training image to have exactly one patient")
    limit = Cap(plan.epsilon if cap is None else cap, min(plan.delta, cap_delta or plan.delta))
    ledger = Ledger(ledger_folder, site.name, witness)
    return SitePrivacy(config, plan, patients, ledger, limit, run)
