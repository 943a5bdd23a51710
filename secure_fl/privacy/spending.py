"""Spending a site's privacy budget: a charge in the ledger first, and only then the noise."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.agreed import Study
from secure_fl.config.limits import require_limits
from secure_fl.errors import RunError
from secure_fl.privacy.accounting import Release, ReleaseKind, epsilon
from secure_fl.privacy.ledger import Ledger, read_ledger
from secure_fl.privacy.plan import Earlier, Plan, site_plan
from secure_fl.privacy.randomness import add_noise

MOMENTS_SENSITIVITY = 2**0.5
"""A patient's moments are two parts, each of norm at most 1."""


class BudgetSpent(RunError):
    """Noise was asked of a site that has not paid for it, or cannot."""


class Budget:
    """`run` may spend the plan's epsilon, and the whole ledger may hold `cap` at `cap_delta`."""

    def __init__(self, plan: Plan, ledger: Ledger, run: str, cap: float, cap_delta: float) -> None:
        self.plan, self.ledger, self._run = plan, ledger, run
        self._cap, self._cap_delta = cap, cap_delta
        self.paid: Counter[ReleaseKind] = Counter()
        """The noised sums that are paid for, and that training has yet to ask for."""

    def epsilon(self) -> float:
        """Return what all runs together have spent, at this study's delta."""
        return epsilon(self.ledger.record.releases(), self.plan.delta)

    def last_charged(self, kind: ReleaseKind = "gradients") -> int:
        """The last round that this run has paid for; 0 if none."""
        own = (entry for entry in self.ledger.record.entries if entry.run == self._run)
        return max((entry.round for entry in own if entry.release.kind == kind), default=0)

    def charged(self, kind: ReleaseKind, round_: int) -> Release | None:
        """What this run has paid for in that round, if anything of this kind."""
        own = (e for e in self.ledger.record.entries if (e.run, e.round) == (self._run, round_))
        return next((entry.release for entry in own if entry.release.kind == kind), None)

    def can_afford(self, release: Release) -> bool:
        record = self.ledger.latest()
        return (
            epsilon([*record.releases(self._run), release], self.plan.delta) <= self.plan.epsilon
            and epsilon([*record.releases(), release], self._cap_delta) <= self._cap
        )

    def charge(self, kind: ReleaseKind, round_: int) -> bool:
        """Pay for a round's releases of this kind, if the plan has any and the budget allows it."""
        if (release := self.plan.release(kind, round_)) is None:
            return False
        # Charged before training: a crash may waste budget, but can never refund it.
        affordable = partial(self.can_afford, release)
        if not self.ledger.charge(self._run, round_, self.plan.delta, release, affordable):
            return False
        if kind in ("gradients", "moments") and not self.plan.joint:
            self.paid[kind] = release.count
        return True

    def charge_up_to(self, last: int) -> bool:
        """Charge rounds that may be spent already, as far as the cap. False if it added none."""
        entries = len(self.ledger.record.entries)
        if not self.charged("survey", 0):
            self.charge("survey", 0)
        for round_ in range(self.last_charged() + 1, last + 1):
            if self.charge("gradients", round_):
                self.charge("moments", round_)
        self.paid.clear()
        return len(self.ledger.record.entries) > entries

    def noised(self, kind: ReleaseKind, values: NDArray[np.floating]) -> NDArray[np.float64]:
        """Add the plan's noise to a sum of clipped values, one for each patient."""
        if self.paid[kind] < 1:
            raise BudgetSpent(f"{self.ledger.record.site} has not paid for noise on these {kind}")
        self.paid[kind] -= 1
        if kind == "moments":
            return add_noise(values, self.plan.moment_noise_multiplier * MOMENTS_SENSITIVITY)
        return add_noise(values, self.plan.noise_multiplier * self.plan.clip_norm)

    def close(self) -> None:
        self.ledger.close()


def open_budget(
    config: Study,
    site: str,
    patients: int | None,
    folder: Path,
    *,
    cap: float | None = None,
    cap_delta: float | None = None,
    run: str | None = None,
    witness: Path | None = None,
    extended_after: int = 0,
) -> Budget:
    """Plan the DP of a site with so many training patients, and open its ledger in `folder`.

    `run` is by default the configuration's hash, and `cap` the study's epsilon. The cap is measured
    at `cap_delta` if that is smaller than the study's, so that a study cannot stretch it.
    """
    require_limits(config)
    run = run or config.digest().hex()
    earlier = Earlier.of(read_ledger(folder, witness), run, extended_after)
    if (plan := site_plan(config, site, patients, earlier)) is None:
        raise BudgetSpent(f"the study has no `dp` at {site}")
    limit, delta = plan.epsilon if cap is None else cap, min(plan.delta, cap_delta or plan.delta)
    return Budget(plan, Ledger(folder, site, witness), run, limit, delta)
