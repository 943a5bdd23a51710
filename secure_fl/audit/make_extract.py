"""At a site: turn its records of one run into an extract."""

from pathlib import Path

from secure_fl.audit.attacks import Progress, leakage_of, refuse_outside_code
from secure_fl.audit.evidence import gather
from secure_fl.audit.extract import Extract, write_extract
from secure_fl.audit.spending import ledger_problems, uses_dp
from secure_fl.errors import InputError, RunError
from secure_fl.files.folders import output_folder
from secure_fl.files.ledger_folders import home_around
from secure_fl.files.records import read_bytes
from secure_fl.storage.chain import HEAD, JOURNAL
from secure_fl.storage.home import REHEARSALS, RUNS, load_identity


def make_extract(
    folder: Path,
    path: Path,
    *,
    leakage: bool = False,
    trust_code: bool = False,
    progress: Progress = lambda _: None,
) -> None:
    """Sign a site's journal and ledger, and with `leakage` its measured leakage, into one file."""
    if path.exists():
        raise InputError(f"{path}: exists already, and is kept. Choose another name.")
    evidence = gather(folder)
    site = next(iter(evidence.sites.values()), None) if evidence.scope == "site" else None
    if not (site and site.folder and site.home):
        raise InputError(
            f"{folder}: only a site can make an extract, of its own run. Name that run's folder."
        )
    if evidence.earlier:
        runs = ", ".join(f"{RUNS}/{run.folder.name}" for run in (*evidence.earlier, evidence)[-5:])
        raise InputError(
            f"{folder}: holds {len(evidence.earlier) + 1} runs, and an extract is of one. Name "
            f"one of them, such as {runs}."
        )
    log = site.log
    if problem := log.problem or (uses_dp(log) and " ".join(ledger_problems(site))):
        raise RunError(f"{folder}: no extract is made of damaged records. {problem}")
    # A rehearsal's folder is its own home, but the site's key signed it.
    rehearsed = site.home.parent.name == REHEARSALS
    identity = load_identity(site.home.parent.parent if rehearsed else home_around(site.home))
    if str(identity.public) != log.key:
        raise InputError(
            f"{site.home}: its key did not sign this journal. Restore the key that did."
        )
    refuse_outside_code(evidence, leakage and not trust_code, canaries=False)
    measured = leakage_of(site, True, progress) if leakage else None
    if isinstance(measured, str):
        raise InputError(f"{folder}: there is no leakage result to add. {measured}")
    # The head first: a journal may be longer than its head says, but never shorter.
    head = read_bytes(site.folder / HEAD).decode()
    *lines, _ = read_bytes(site.folder / JOURNAL).decode(errors="replace").split("\n")
    extract = Extract(
        site=log.name,
        key=str(identity.public),
        synthetic=site.synthetic,
        ledger=site.ledger if uses_dp(log) else None,
        leakage=measured.model_dump(mode="json") if measured else None,
        head=head,
        journal=tuple(lines),
    )
    with output_folder(path.parent):
        write_extract(path, extract, identity)
