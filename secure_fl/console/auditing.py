"""The button that makes an audit, at a site or at the coordinator."""

from pathlib import Path

from secure_fl.console.tasks import Action
from secure_fl.console.visits import Visit
from secure_fl.reports.audit import AUDIT_FILE, AUDIT_PAGE
from secure_fl.reports.run import REPORT_PAGE

AUDIT_FILES = (AUDIT_PAGE, AUDIT_FILE, REPORT_PAGE)


def audit_action(visit: Visit, folder: Path, page: str) -> Action:
    options = ["--no-leakage"] * (not visit.field("leakage"))
    options += ["--trust-code"] * bool(visit.field("trust_code"))
    command = "audit", str(folder), *options
    return Action(
        command,
        page,
        doing="Making the audit",
        done="The audit is ready",
        failed="The audit did not pass, or could not be made",
        work=("secure_fl", *command),
        link=("Open it", f"{page}/files/{AUDIT_PAGE}".lstrip("/")),
    )
