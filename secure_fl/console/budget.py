"""How much of a site's lifetime privacy budget is left."""

from dataclasses import dataclass, replace
from pathlib import Path

from secure_fl.audit.home import is_unbounded
from secure_fl.console.records import journal
from secure_fl.console.words import explain
from secure_fl.errors import SecureFLError
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.datasets import ledger_folders
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS, RUNS
from secure_fl.storage.place import SITE
from secure_fl.storage.policy import Terms


@dataclass(frozen=True)
class Budget:
    """One ledger's spending, against the cap."""

    dataset: str | None
    """The dataset that has this ledger to itself; None for the home's."""
    cap: float | None
    unbounded: int
    """How many runs trained outside the ledger's guarantee, as far as can be told."""
    spent: float = 0.0
    alone: float = 0.0
    """What is spent if no other site's noise is counted."""
    releases: tuple[Release, ...] = ()
    problem: str | None = None

    @property
    def percent_left(self) -> int:
        """Rounded down, so that the page never promises more than there is."""
        return max(0, int(100 * (1 - self.spent / self.cap))) if self.cap else 0


def budgets(home: Path, terms: Terms) -> list[Budget]:
    return [_budget(folder, folder != home, terms) for folder in ledger_folders(home)]


def _budget(folder: Path, separate: bool, terms: Terms) -> Budget:
    logs = [journal(path.parent, terms.site) for path in (folder / RUNS).glob(f"*/{SITE}")]
    unbounded = sum(bool(log.problem) or is_unbounded(log) for log in logs)
    budget = Budget(folder.name if separate else None, terms.epsilon_cap, unbounded)
    try:
        ledger = read_ledger(folder / LEDGER_FOLDER, folder / LEDGER_WITNESS)
    except SecureFLError as error:
        return replace(budget, problem=explain(error))
    releases, delta = tuple(ledger.releases() if ledger else ()), terms.delta_cap
    spent, alone = epsilon(releases, delta), epsilon(releases, delta, alone=True)
    return replace(budget, spent=spent, alone=alone, releases=releases)
