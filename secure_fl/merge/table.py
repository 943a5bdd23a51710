"""What each merge rule uploads. `merge.rules` has the arithmetic, which only a site's job needs.

To add a rule, enter it in `RULES` here and in `COMBINE` there. The `merge` setting, `compare`, the
gate, the plan and the audit all follow from this table.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secure_fl.errors import ConfigError


@dataclass(frozen=True)
class MergeRule:
    uploads: bool = True
    """Whether sites upload their shared weights."""
    uploads_moments: bool = False
    """Whether the units' moments go with them."""
    votes: bool = False
    """Whether sites vote on local units, which then leave the upload, as the moments do."""
    tailors: bool = False
    """Whether `fca.tailoring` applies."""

    def rounds_with_moments(self, rounds: int, warmup_rounds: int) -> int:
        """Return how many rounds upload moments, which DP must pay for."""
        if not self.uploads_moments:
            return 0
        return min(warmup_rounds, rounds) if self.votes else rounds


RULES = {
    "fca_smooth": MergeRule(uploads_moments=True, tailors=True),
    "fca_binary": MergeRule(uploads_moments=True, votes=True),
    "average": MergeRule(),
    "none": MergeRule(uploads=False),
}


def rule_named(name: str) -> MergeRule:
    if name not in RULES:
        raise ConfigError(f"merge: {name!r} is not a merge rule. Choose one of {', '.join(RULES)}")
    return RULES[name]


def moments_length(units: int) -> int:
    """Each unit's mean and deviation, the noise in them, and whether they are missing."""
    return 2 * units + 2


def local_units(votes: NDArray[np.int64], sites: int, share: float) -> NDArray[np.bool_]:
    """Units that most sites call local; if more than `share` of all, those with most votes."""
    leading = np.argsort(-votes, kind="stable")[: int(share * len(votes))]
    local = np.zeros(len(votes), np.bool_)
    local[leading] = 2 * votes[leading] > sites
    return local
