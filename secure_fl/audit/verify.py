"""From the evidence of a run to the result of its audit."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from secure_fl import __version__
from secure_fl.audit import front
from secure_fl.audit.approved import Approved
from secure_fl.audit.attacks import Canary, Progress, leakage_of
from secure_fl.audit.checks import AuditCheck, check, run_checks
from secure_fl.audit.decisions import histories
from secure_fl.audit.disclosure import JOURNAL_LIMIT, Exposure, exposure
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.findings import findings
from secure_fl.audit.home import home_audit
from secure_fl.audit.incidents import incidents
from secure_fl.audit.members import summed
from secure_fl.audit.old_release import earlier_protocol
from secure_fl.audit.result import Audit, Facts, Fingerprint, RunOfHome, Study
from secure_fl.audit.sites import audit_site
from secure_fl.audit.spending import recompute
from secure_fl.audit.trust import limits
from secure_fl.audit.words import count, listed
from secure_fl.federation.aggregator_events import Decisions
from secure_fl.federation.events import Received, RoundMerged, Sent
from secure_fl.federation.pinned import Pinned


def verify(
    evidence: Evidence,
    approved: Approved | None = None,
    *,
    leakage: bool = False,
    canaries: tuple[Canary, ...] = (),
    earlier: Sequence[RunOfHome] = (),
    progress: Progress = lambda _: None,
) -> Audit:
    """Make every check. With `leakage`, also attack the models of sites whose data is at hand.

    `earlier` are the audits of a home's other runs, whose findings count towards the verdict.
    """
    facts = _facts(evidence, approved, leakage, canaries, earlier, progress)
    return _conclude(facts, evidence, approved)


def _facts(
    evidence: Evidence,
    approved: Approved | None,
    measure: bool,
    canaries: tuple[Canary, ...],
    earlier: Sequence[RunOfHome],
    progress: Progress,
) -> Facts:
    spendings = {name: s for name, site in evidence.sites.items() if (s := recompute(site))}
    leakages = {n: leakage_of(evidence.sites.get(n), measure, progress) for n in evidence.subjects}
    return Facts(
        scope=evidence.scope,
        mode=evidence.mode,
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
        events=incidents(evidence),
        canaries=canaries,
        home=home_audit(evidence, earlier),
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
        who_could_learn=front.who_could_learn(facts, evidence),
        attack=front.attack(facts),
        planned_and_actual=tuple(front.planned_and_actual(facts, evidence, approved)),
        limits=(JOURNAL_LIMIT, *earlier_protocol(evidence), *limits(facts.mode)),
    )


def _study(evidence: Evidence, approved: Approved | None) -> Study | None:
    if not (lead := evidence.lead):
        return None
    pinned, finished = lead.pinned, lead.finished
    played = [line.round for line in (*lead.all(RoundMerged), *lead.all(Decisions))]
    return Study(
        about=pinned.config.about,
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
    """Yield an Exposure for each set of members that received an update."""
    for log in evidence.sound_logs:
        messages = log.all(Received) if log is evidence.aggregator else log.all(Sent)
        for each in sorted(summed(log, messages, "upload"), key=lambda u: u.line.cohort or 0):
            alone = len(log.pinned_at(each.line).config.sites) == 1
            if each.is_of_updates and each.members and not alone:
                yield exposure(each.line.cohort or 0, each.members)


def _canary_check(canaries: Sequence[Canary]) -> AuditCheck:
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
