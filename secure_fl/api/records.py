"""The documents that approve a study and sign it off."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from secure_fl.api.arguments import Config, Overrides, StrPath, as_path, as_study, silent

if TYPE_CHECKING:
    from secure_fl.audit.result import Audit
    from secure_fl.reports.plan import StudyPlan


def plan(
    config: Config, *, out: StrPath, overrides: Overrides | None = None, patients: int | None = None
) -> "StudyPlan":
    """Write the document by which a study is approved into `out`.

    The forecast under DP is for so many training `patients`. By default they are counted, if all
    the data is on this machine. Nothing else is read of it.
    """
    from secure_fl.reports import plan as plan_module

    return plan_module.plan(as_study(config, overrides), as_path(out), patients)


# Not `audit`: importing the subpackage of that name would replace the function.
def audit_run(
    folder: StrPath,
    *,
    out: StrPath | None = None,
    extracts: StrPath | Sequence[StrPath] = (),
    plan: StrPath | None = None,
    leakage: bool = True,
    canaries: int | None = None,
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> "Audit":
    """Verify a run's records, and write its audit and report. A failure is returned, not raised."""
    from secure_fl.reports import audit

    several = (extracts,) if isinstance(extracts, str | os.PathLike) else extracts
    return audit.audit(
        as_path(folder),
        out=None if out is None else as_path(out),
        extracts=[as_path(each) for each in several],
        plan=None if plan is None else as_path(plan),
        leakage=leakage,
        canaries=canaries,
        trust_code=trust_code,
        progress=progress or silent,
    )


def make_extract(
    folder: StrPath,
    file: StrPath,
    *,
    leakage: bool = False,
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """At a site: sign its journal and ledger into one file that names no patient."""
    from secure_fl.audit.make_extract import make_extract as make

    tell = progress or silent
    make(as_path(folder), as_path(file), leakage=leakage, trust_code=trust_code, progress=tell)
    return as_path(file)
