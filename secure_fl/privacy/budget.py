"""How much of a site's lifetime cap on epsilon a study spends."""

from collections.abc import Sequence
from dataclasses import dataclass

from secure_fl.config.agreed import Study
from secure_fl.config.dp import STARTER_CAP
from secure_fl.privacy.accounting import Release, epsilon


@dataclass(frozen=True)
class CapShare:
    """A ledger's epsilon before and after a study. It rises by less than the study's own."""

    cap: float
    before: float
    after: float
    whose: str = ""
    """Names the patients whom it charges, if others have spent more."""

    @property
    def share(self) -> float:
        return (self.after - self.before) / self.cap

    @property
    def affordable(self) -> bool:
        return self.after <= self.cap

    @property
    def sentence(self) -> str:
        change = f"epsilon from {self.before:.2f} to {self.after:.2f}{self.whose}"
        if not self.affordable:
            return f"This study would take {change}, past the lifetime cap of {self.cap:g}."
        return (
            f"This study spends {self.share:.0%} of the lifetime cap of {self.cap:g}: it takes "
            f"{change}. What is spent never comes back."
        )


def cap_share(
    config: Study, site: str, cap: float | None = STARTER_CAP, spent: Sequence[Release] = ()
) -> CapShare | None:
    """Return what the study does to a ledger that holds `spent`; None if `site` has no DP.

    Without a `cap` the study's own epsilon is the cap. No data is needed.
    """
    if (dp := config.dp_charged(site)) is None:
        return None
    if not spent:
        return CapShare(cap or dp.epsilon, 0.0, dp.epsilon)
    from secure_fl.privacy.plan import possible_plans

    plans = [plan.releases_from(1) for plan in possible_plans(config, site)]
    total = max(epsilon([*spent, *plan], dp.delta) for plan in plans)
    whole = CapShare(cap or dp.epsilon, epsilon(spent, dp.delta), total)
    group, *others = {r.patients for plan in plans for r in plan if r.kind != "survey"} or {"all"}
    if others or group == "all" or not whole.affordable:
        return whole
    own = [[r for r in (*spent, *plan) if r.patients in (group, "all")] for plan in ([], *plans)]
    before, after = epsilon(own[0], dp.delta), max(epsilon(each, dp.delta) for each in own[1:])
    return CapShare(whole.cap, before, after, f" for {group} patients" * (before < whole.before))
