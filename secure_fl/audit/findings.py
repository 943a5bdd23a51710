"""What did not hold, and what a reader should weigh before signing."""

from collections import Counter
from collections.abc import Callable

from secure_fl.audit.approved import Approved
from secure_fl.audit.cautions import Cautions, privacy_cautions
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.result import Facts, Finding
from secure_fl.audit.sites import SiteAudit
from secure_fl.audit.words import count, listed, rounds, span, whom
from secure_fl.federation.events import Pinned, Received, Sent


def findings(facts: Facts, evidence: Evidence, approved: Approved | None) -> tuple[Finding, ...]:
    """List the failures and then the warnings, the gravest first."""
    failures = [(check.name, text) for check in facts.checks for text in check.problems]
    warnings = [
        *_plan(evidence, approved),
        *_leakage(facts),
        *_gaps(facts, evidence),
        *_settings(facts, evidence),
        *_repeats(facts, evidence),
        *_incidents(facts),
        *_course(facts),
    ]
    return (
        *(Finding(level="failure", code=code, text=text) for code, text in failures),
        *(Finding(level="warning", code=code, text=text) for code, text in warnings),
    )


def sites_where(facts: Facts, holds: Callable[[SiteAudit], object]) -> list[str]:
    return [name for name, site in facts.sites.items() if holds(site)]


def _plan(evidence: Evidence, approved: Approved | None) -> Cautions:
    pins = evidence.lead.all(Pinned) if evidence.lead else ()
    if approved and pins and approved.digest not in {pin.digest for pin in pins}:
        planned, actual = approved.config.agreed(), pins[0].config.agreed()
        keys = [key for key in planned if planned[key] != actual[key]]
        detail = f": it differs in {listed(keys)}" if keys else ""
        yield "plan", f"The study that ran is not the one in the plan{detail}."


def _leakage(facts: Facts) -> Cautions:
    measured = {name: site.leakage for name, site in facts.sites.items() if site.leakage}
    for field, target in (("own", "the site's own model"), ("peers_saw", "what its peers saw")):
        attacks = {name: getattr(leakage, field) for name, leakage in measured.items()}
        if found := {n: a for n, a in attacks.items() if a and a.verdict == "leakage_found"}:
            auc = span(f"{value:.2f}" for value in sorted(a.auc.value for a in found.values()))
            text = (
                f"Leakage was found at {whom(found, facts.sites)}: from {target}, an attack picks "
                f"out training patients better than chance (AUC {auc}; guessing gives 0.50)."
            )
            if odd := [name for name in found if measured[name].control.verdict == "leakage_found"]:
                text += f" At {listed(odd)}, training and test patients differ even so."
            yield "leakage", text


def _gaps(facts: Facts, evidence: Evidence) -> Cautions:
    study = facts.study
    stopped = sites_where(facts, lambda site: site.finished is False)
    if study and not study.ended and all(journal.verified for journal in facts.journals):
        yield (
            "unfinished",
            f"The records end before the run does, after {count(study.rounds_completed, 'round')} "
            f"of {study.rounds}. Audit again once it has finished.",
        )
    elif study and study.ended and (absent := [s for s in stopped if s not in evidence.dropped]):
        yield "unfinished", f"{listed(absent)} did not take part to the end."
    if unseen := sites_where(facts, lambda site: site.source == "aggregator"):
        yield (
            "unseen_sites",
            f"For {whom(unseen, facts.sites)} there is only the aggregator's word, which cannot "
            "show epsilon, shared metrics, rollbacks or failed tags. Ask for extracts.",
        )


def _settings(facts: Facts, evidence: Evidence) -> Cautions:
    known = [name for name in facts.sites if name in evidence.roster]
    testers = evidence.lead.pinned.config.testers if evidence.lead else ()
    settings = {name: evidence.promise(name) for name in known if name not in testers}
    return privacy_cautions(facts.exposures, settings, facts.sites)


def _repeats(facts: Facts, evidence: Evidence) -> Cautions:
    """Warn of a sum that was handed out in more than one epoch."""
    messages = [m for log in evidence.site_logs for m in log.all(Received)]
    given = [*messages, *(evidence.hub.all(Sent) if evidence.hub else ())]
    sums = {(m.round, m.cohort, m.epoch) for m in given if m.type == "sum"}
    times = Counter((round_, cohort) for round_, cohort, _ in sums)
    twice = [round_ for (round_, _), number in times.items() if round_ and number > 1]
    if twice and facts.exposures:
        yield (
            "repeated_sum",
            f"Sites were given a cohort's sum more than once for {rounds(twice)}, as after a "
            "crash. If only one member's update differed, the sums reveal that difference.",
        )


def _incidents(facts: Facts) -> Cautions:
    for event in (event for event in facts.events if event.kind == "amendment"):
        reveal = "The sums before and after approximately reveal the update of a site that differs."
        yield "amendment", f"{event.text} {reveal}"
    if where := _where(facts, "failed_tag"):
        yield (
            "failed_tag",
            f"A sum failed its integrity check (its tag) {where}, and was not used. The "
            "aggregator or a site in that sum was at fault.",
        )
    if facts.exposures and (where := _where(facts, "rollback")):
        yield (
            "rollback",
            f"Training went wrong and was undone {where}. An update without fresh training is "
            "easier to guess, so it does less to hide the others in its cohort.",
        )


def _where(facts: Facts, kind: str) -> str:
    events = [event for event in facts.events if event.kind == kind]
    sites = whom(dict.fromkeys(event.party for event in events), facts.sites)
    return f"at {sites} in {rounds(event.round or 0 for event in events)}" if events else ""


def _course(facts: Facts) -> Cautions:
    if capped := sites_where(facts, lambda s: s.spending and s.spending.capped_after is not None):
        yield (
            "capped",
            f"The privacy budget ran out early at {whom(capped, facts.sites)}, so training stopped "
            "there, as it should, and no further update left.",
        )
    for cohort in facts.cohorts:
        if cohort.kept_being_rejected:
            yield "keeps_rejected", cohort.warning
    for cohort in facts.cohorts:
        if cohort.skipped:
            yield "skipped", f"{cohort.title} had no sum in {rounds(cohort.skipped)}."
