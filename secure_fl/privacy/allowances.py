"""The noised sums that a study has beside its training, and what each may spend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from secure_fl.config.agreed import Study
from secure_fl.privacy.accounting import ReleaseKind


@dataclass(frozen=True)
class Allowance:
    """One sum. Those about training patients come before round 1, and the others after the end."""

    patients: Literal["training", "test"]
    """The only patients that may shape it. Each of the two groups has the whole budget."""
    share: Callable[[Study], float]
    """Of that budget, measured as 1 / noise². It is 0 if the study has no such sum."""


def _names(config: Study) -> float:
    return 0.4 if config.scope and not all(config.scope.listed) else 0.0


ALLOWANCES: dict[ReleaseKind, Allowance] = {
    "survey": Allowance("training", lambda config: 0.05 * config.surveys),
    "names": Allowance("test", _names),
    "results": Allowance("test", lambda config: 1 - _names(config) if config.scope else 0.0),
}
