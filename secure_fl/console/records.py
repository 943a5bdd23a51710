"""What the pages of sites and coordinators both take from a run's journal, results and audit."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TypeVar

from secure_fl.audit.evidence import Evidence, SiteEvidence
from secure_fl.audit.incidents import Incident, incidents
from secure_fl.audit.log import AGGREGATOR, Log, read_log
from secure_fl.audit.result import Audit
from secure_fl.console.visits import NotFound, Page
from secure_fl.console.words import State
from secure_fl.errors import SecureFLError
from secure_fl.federation.events import InRound
from secure_fl.files.records import StorageError, read_record
from secure_fl.reports.audit import AUDIT_FILE
from secure_fl.reports.results import results_context
from secure_fl.results.report import PAGE as RESULTS_PAGE
from secure_fl.results.report import read_results
from secure_fl.storage.chain import HEAD, JOURNAL

_T = TypeVar("_T")
_RECENT_ROUNDS = 6
_VERDICTS = {
    "passed": State("Passed", "good", "The records verify."),
    "passed_with_warnings": State(
        "Passed with warnings", "warning", "The records verify. Read the warnings before you sign."
    ),
    "failed": State("Failed", "bad", "Something did not hold. The audit's first page says what."),
}


def journal(folder: Path, name: str) -> Log:
    """Return a verified journal. It is verified again only once its files have changed."""
    found = [path.stat() for each in (JOURNAL, HEAD) if (path := folder / each).exists()]
    if not found:
        return Log(name)
    return _journal(folder, name, tuple((each.st_size, each.st_ctime_ns) for each in found))


@lru_cache(maxsize=64)
def _journal(folder: Path, name: str, stamp: object) -> Log:
    return read_log(folder, name)


def events(folder: Path, log: Log) -> tuple[Incident, ...]:
    """Return all that happened besides ordinary rounds, the latest first."""
    if log.name == AGGREGATOR:
        return incidents(Evidence(folder, "aggregator", {}, log))[::-1]
    return incidents(Evidence(folder, "site", {log.name: SiteEvidence(log)}))[::-1]


def seconds_left(lines: Iterable[InRound], rounds_left: int) -> float | None:
    """Estimate from the median of the recent rounds, so that a past pause does not count."""
    ends = list({line.round: line.time for line in lines if line.round}.values())[-_RECENT_ROUNDS:]
    paces = [(later - earlier).total_seconds() for earlier, later in pairwise(ends)]
    return max(median(paces), 0) * rounds_left if paces and rounds_left > 0 else None


def results_page(folder: Path) -> Page:
    """Make the page from results.json, which the coordinator and each site hold alike."""
    if not (results := read_results(folder)):
        raise NotFound
    return Page(RESULTS_PAGE, results_context(results))


def or_warning(read: Callable[[Path], _T], folder: Path, warnings: list[str]) -> _T | None:
    """If a record cannot be read, say so in `warnings`, and let the rest of the page be shown."""
    try:
        return read(folder)
    except SecureFLError as error:
        warnings.append(str(error))
        return None


@dataclass(frozen=True)
class LastAudit:
    state: State
    made: str
    outdated: bool
    """Whether the journal is no longer the one that was audited."""


def last_audit(folder: Path, log: Log) -> LastAudit | None:
    """Return None if there is no readable audit, so that the page offers to make one."""
    with contextlib.suppress(StorageError):
        audit = read_record(folder / AUDIT_FILE, Audit)
        outdated = log.last_hash not in [each.last_hash for each in audit.journals]
        return LastAudit(_VERDICTS[audit.verdict], audit.made, outdated)
    return None
