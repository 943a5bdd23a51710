"""audit.json. The page shows these same facts."""

from typing import Literal

from secure_fl.audit.attacks import Canary
from secure_fl.audit.checks import AuditCheck
from secure_fl.audit.decisions import CohortHistory
from secure_fl.audit.disclosure import Exposure
from secure_fl.audit.evidence import Scope
from secure_fl.audit.incidents import Incident
from secure_fl.audit.sites import DpState, SiteAudit
from secure_fl.audit.trust import Mode
from secure_fl.config.about import AboutConfig
from secure_fl.files.records import Record, Versioned


class Finding(Record):
    level: Literal["failure", "warning"]
    """A failure fails the audit. A warning is for the reader to weigh."""
    code: str
    text: str


class PlannedAndActual(Record):
    what: str
    planned: str
    actual: str
    differs: bool
    """Whether the run is known to have departed from the plan."""


class Fingerprint(Record):
    """Binds the audit to the very journals that it read."""

    party: str
    verified: bool
    key: str | None
    lines: int
    last_hash: str | None


AuditVerdict = Literal["passed", "passed_with_warnings", "failed"]


class RunOfHome(Record):
    """One of a site's earlier runs. Its own audit is written to `runs/<run>/`."""

    run: str
    title: str | None
    began: str | None
    rounds_completed: int
    bytes_sent: int
    dp: DpState
    epsilon: float | None
    verdict: AuditVerdict
    findings: tuple[Finding, ...]


class RefusedJobs(Record):
    """Jobs that the site refused for one reason."""

    code: str
    reason: str
    jobs: int
    configurations: int
    """How many different ones they had."""
    first: str
    last: str


class HomeAudit(Record):
    site: str
    all_runs: bool
    """Whether the verdict covers every run. The other keys of the audit describe the latest."""
    earlier_runs: tuple[RunOfHome, ...]
    runs_without_dp: tuple[str, ...]
    runs_without_records: tuple[str, ...]
    """Runs that the ledger charges, and whose folders are gone."""
    refused: tuple[RefusedJobs, ...]
    separate_datasets: tuple[str, ...] = ()
    """Each has a ledger and runs of its own. An audit covers one ledger."""


class Study(Record):
    about: AboutConfig
    run: str
    release: str
    configuration: str
    """The hash that the parties pinned."""
    began: str
    ended: str | None
    plan: str | None
    """The hash in the plan that the audit was given, if any."""
    screened: bool
    rounds: int
    rounds_completed: int
    cohorts: tuple[tuple[str, ...], ...]


class Facts(Record):
    scope: Scope
    mode: Mode
    simulated: bool
    synthetic: tuple[str, ...]
    """The sites whose images are known to be generated."""
    study: Study | None
    """None if no journal can be read as far as its first line."""
    checks: tuple[AuditCheck, ...]
    journals: tuple[Fingerprint, ...]
    sites: dict[str, SiteAudit]
    exposures: tuple[Exposure, ...]
    cohorts: tuple[CohortHistory, ...]
    events: tuple[Incident, ...]
    canaries: tuple[Canary, ...]
    home: HomeAudit | None
    """None unless a real site audits its own records."""


class Audit(Facts, Versioned):
    """The result of an audit."""

    verdict: AuditVerdict
    made: str
    auditor: str
    """The release that made the audit."""
    findings: tuple[Finding, ...]
    what_left: tuple[str, ...]
    who_could_learn: dict[str, str]
    attack: str
    """What the membership attack found, over all sites."""
    planned_and_actual: tuple[PlannedAndActual, ...]
    limits: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.verdict != "failed"
