"""`secure-fl audit`: write audit.html, audit.json and the run report."""

from collections.abc import Sequence
from pathlib import Path

from secure_fl.audit.approved import read_approved
from secure_fl.audit.attacks import Progress, canaries_of, refuse_outside_code
from secure_fl.audit.disclosure import EVERY_KIND
from secure_fl.audit.every_model import EveryModel, every_model
from secure_fl.audit.evidence import Evidence, gather
from secure_fl.audit.home import run_of_home
from secure_fl.audit.result import Audit
from secure_fl.audit.verify import verify
from secure_fl.files.folders import output_folder
from secure_fl.files.records import write_record
from secure_fl.reports.pages import write_page
from secure_fl.reports.run import report_on
from secure_fl.storage.home import RUNS

AUDIT_PAGE = "audit.html"
AUDIT_FILE = "audit.json"


def audit(
    folder: Path,
    *,
    out: Path | None = None,
    extracts: Sequence[Path] = (),
    plan: Path | None = None,
    leakage: bool = True,
    canaries: int | None = None,
    trust_code: bool = False,
    progress: Progress = lambda _: None,
) -> Audit:
    """Write the audit and the run report into `out`, by default `folder`.

    A failed audit is a result, not an error: see `Audit.passed`. For a site's home, each earlier
    run gets pages of its own, under `runs/`.
    """
    evidence = gather(folder, extracts)
    if not trust_code:
        refuse_outside_code(evidence, leakage, canaries is not None)
    approved = read_approved(folder, plan)
    with output_folder(out or folder) as out:
        earlier = []
        for run in evidence.earlier:
            result = verify(run, leakage=leakage, progress=progress)
            with output_folder(out / RUNS / run.folder.name) as its_own:
                _write(result, run, its_own)
            earlier.append(run_of_home(run.folder.name, result))
        result = verify(
            evidence,
            approved,
            leakage=leakage,
            canaries=canaries_of(evidence, out, canaries, progress),
            earlier=earlier,
            progress=progress,
        )
        _write(result, evidence, out, every_model(evidence, out, leakage, trust_code, progress))
    return result


def _write(result: Audit, evidence: Evidence, out: Path, table: EveryModel | str = "") -> None:
    write_record(out / AUDIT_FILE, result)
    write_page(out / AUDIT_PAGE, audit=result, kinds=EVERY_KIND)
    report_on(evidence, out, table)
