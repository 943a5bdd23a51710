"""`secure-fl audit`: from a folder to audit.html and audit.json, and from a site to its extract."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from secure_fl import __version__
from secure_fl.audit import front
from secure_fl.audit.approved import Approved, read_approved
from secure_fl.audit.attacks import Canary, Progress, canaries_of, leakage_of
from secure_fl.audit.checks import Check, check, run_checks
from secure_fl.audit.decisions import histories
from secure_fl.audit.disclosure import JOURNAL_LIMIT, KINDS, LIMITS, Exposure, exposure
from secure_fl.audit.events import events
from secure_fl.audit.evidence import Evidence, gather
from secure_fl.audit.extract import Extract, write_extract
from secure_fl.audit.findings import findings
from secure_fl.audit.result import Audit, Facts, Fingerprint, Study
from secure_fl.audit.sites import audit_site
from secure_fl.audit.spending import ledger_problems, recompute, uses_dp
from secure_fl.audit.words import count, listed
from secure_fl.errors import InputError, RunError
from secure_fl.federation.events import (
    Decisions,
    Finished,
    Pinned,
    Received,
    RoundMerged,
    Sent,
    Sums,
)
from secure_fl.files.records import read_bytes, write_record
from secure_fl.reports.pages import output_folder, write_page
from secure_fl.reports.run import report_on
from secure_fl.storage.home import load_identity
from secure_fl.storage.journal import HEAD, JOURNAL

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
    progress: Progress = lambda _: None,
) -> Audit:
    """Write the audit and the run report into `out`, by default `folder`.

    A failed audit is a result, not an error: see `Audit.passed`.
    """
    evidence = gather(folder, extracts)
    approved = read_approved(folder, plan)
    with output_folder(out or folder) as out:
        canary_audits = canaries_of(evidence, out, canaries, progress)
        facts = _facts(evidence, approved, leakage, canary_audits, progress)
        result = _conclude(facts, evidence, approved)
        write_record(out / AUDIT_FILE, result)
        write_page(out / AUDIT_PAGE, audit=result, kinds=KINDS)
        report_on(evidence, out)
    return result


def make_extract(
    folder: Path, path: Path, *, leakage: bool = False, progress: Progress = lambda _: None
) -> None:
    """Sign a site's journal and ledger, and with `leakage` its measured leakage, into one file."""
    if path.exists():
        raise InputError(f"{path}: exists already, and is kept. Choose another name.")
    evidence = gather(folder)
    site = next(iter(evidence.sites.values())) if evidence.scope == "site" else None
    if not (site and site.folder and site.home):
        raise InputError(
            f"{folder}: only a site can make its extract. Name that site's own folder."
        )
    log = site.log
    if problem := log.problem or (uses_dp(log) and " ".join(ledger_problems(site))):
        raise RunError(f"{folder}: no extract is made of damaged records. {problem}")
    identity = load_identity(site.home)
    if str(identity.public) != log.key:
        raise InputError(
            f"{site.home}: its key did not sign this journal. Restore the key that did."
        )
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


def _facts(
    evidence: Evidence,
    approved: Approved | None,
    measure: bool,
    canaries: tuple[Canary, ...],
    progress: Progress,
) -> Facts:
    spendings = {name: s for name, site in evidence.sites.items() if (s := recompute(site))}
    leakages = {n: leakage_of(evidence.sites.get(n), measure, progress) for n in evidence.subjects}
    return Facts(
        scope=evidence.scope,
        simulated=evidence.simulated,
        synthetic=evidence.synthetic,
        study=_study(evidence, approved),
        checks=(*run_checks(evidence, spendings), _canary_check(canaries)),
        journals=tuple(
            Fingerprint(
                party=log.name,
                verified=log.problem is None,
                key=log.key,
                lines=log.length,
                last_hash=log.last_hash,
            )
            for log in evidence.logs
        ),
        sites={n: audit_site(evidence, n, spendings.get(n), leakages[n]) for n in leakages},
        exposures=tuple(dict.fromkeys(_exposures(evidence))),
        cohorts=histories(evidence),
        events=events(evidence),
        canaries=canaries,
    )


def _conclude(facts: Facts, evidence: Evidence, approved: Approved | None) -> Audit:
    found = findings(facts, evidence, approved)
    failed = any(finding.level == "failure" for finding in found)
    return Audit(
        **dict(facts),
        verdict="failed" if failed else "passed_with_warnings" if found else "passed",
        made=datetime.now(UTC).isoformat(timespec="seconds"),
        auditor=__version__,
        findings=found,
        what_left=tuple(front.what_left(facts)),
        who_could_learn=front.who_could_learn(facts),
        attack=front.attack(facts),
        planned_and_actual=tuple(front.planned_and_actual(facts, evidence, approved)),
        limits=(JOURNAL_LIMIT, *LIMITS),
    )


def _study(evidence: Evidence, approved: Approved | None) -> Study | None:
    if not (lead := evidence.lead):
        return None
    pinned, finished = lead.pinned, lead.last(Finished)
    played = [line.round for line in (*lead.all(RoundMerged), *lead.all(Decisions))]
    return Study(
        run=pinned.run,
        release=pinned.release,
        configuration=pinned.digest,
        began=lead.all(Pinned)[0].time.isoformat(timespec="seconds"),
        ended=finished.time.isoformat(timespec="seconds") if finished else None,
        plan=approved.digest if approved else None,
        screened=pinned.config.screening != "none",
        rounds=pinned.config.rounds,
        rounds_completed=finished.round if finished else max(played, default=0),
        cohorts=pinned.config.cohort_members,
    )


def _exposures(evidence: Evidence) -> Iterator[Exposure]:
    """Of the cohorts to whose sums an upload was really sent."""
    for log in evidence.logs:
        messages = log.all(Received) if log is evidence.aggregator else log.all(Sent)
        uploads = [(m, m.cohort) for m in messages if m.type == "upload" and m.cohort is not None]
        summed = [(line, cohort) for line in log.all(Sums) for cohort in line.summed]
        groups = {(c, log.pinned_at(line).seq): line for line, c in (*summed, *uploads)}
        for (cohort, _), line in sorted(groups.items(), key=lambda item: item[0]):
            pinned = log.pinned_at(line)
            if len(pinned.config.sites) > 1 and (members := pinned.members(cohort)):
                yield exposure(cohort, members)


def _canary_check(canaries: Sequence[Canary]) -> Check:
    telling = [c for c in canaries if c.result.ceiling > c.result.claimed_epsilon]
    return check(
        "canary",
        "An attack on the real training path does not contradict the claimed epsilon.",
        count(len(telling), "canary audit") if telling else "",
        "Too few canaries to test so large an epsilon." if canaries else "Only on request.",
        (
            f"Canary audit of {listed(c.sites)}: {c.result.sentence}"
            for c in canaries
            if c.result.violated
        ),
    )
