"""What a site must remember across epochs, restarts and runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

FAILURES_BEFORE_BAN = 2


@dataclass
class Strikes:
    """Store it after every rejected sum, before anyone can learn of the rejection."""

    failures: dict[str, int] = field(default_factory=dict)
    """Rejected sums, by the names of the cohort's sites, which mean the same in every run."""
    saturated: dict[str, int] = field(default_factory=dict)
    """Uploads in a row that were clipped, by setting."""

    def fail(self, members: Sequence[str]) -> None:
        self.failures[_key(members)] = self.failures.get(_key(members), 0) + 1

    def ban(self, members: Sequence[str]) -> None:
        self.failures[_key(members)] = max(self.failures.get(_key(members), 0), FAILURES_BEFORE_BAN)

    def banned(self, members: Sequence[str]) -> bool:
        return self.failures.get(_key(members), 0) >= FAILURES_BEFORE_BAN


def _key(members: Sequence[str]) -> str:
    return "+".join(sorted(members))
