"""What did not hold, and what a reader should weigh before signing."""

from collections import Counter
from collections.abc import Callable

from secure_fl.audit.approved import Approved
from secure_fl.audit.cautions import ABSENCE_PRICE, UNPINNED, Cautions, privacy_cautions
from secure_fl.audit.decisions import lone_sites
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.gaps import gap_cautions
from secure_fl.audit.history import end_cautions, start_cautions
from secure_fl.audit.home import earlier_findings, home_cautions
from secure_fl.audit.labels import label_cautions
from secure_fl.audit.log import ONE_SUM_WIRE
from secure_fl.audit.members import member_changes, sums_seen
from secure_fl.audit.old_release import old_release_cautions
from secure_fl.audit.result import Facts, Finding
from secure_fl.audit.sites import SiteAudit
from secure_fl.audit.trust import SHARED_CLUSTER
from secure_fl.audit.words import count, listed, rounds, span, whom
from secure_fl.caveat_sentences import SENTENCES
from secure_fl.federation.events import DataWarning
from secure_fl.federation.pinned import Pinned
from secure_fl.privacy.guarantee import weak_hiding


def findings(facts: Facts, evidence: Evidence, approved: Approved | None) -> tuple[Finding, ...]:
    """List the failures and then the warnings, the gravest first."""
    failures = [(check.name, text) for check in facts.checks for text in check.problems]
    warnings = [
        *label_cautions(evidence),
        *_plan(evidence, approved),
        *_leakage(facts),
        *start_cautions(evidence),
        *_trust(facts, evidence),
        *old_release_cautions(evidence),
        *_gaps(facts, evidence),
        *end_cautions(evidence),
        *gap_cautions(evidence),
        *home_cautions(facts.home),
        *_settings(facts, evidence),
        *_absence(facts, evidence),
        *_repeats(facts, evidence),
        *_incidents(facts, evidence),
        *_lost_budget(facts),
        *_data(facts, evidence),
        *_course(facts),
    ]
    own = [
        *(Finding(level="failure", code=code, text=text) for code, text in failures),
        *(Finding(level="warning", code=code, text=text) for code, text in warnings),
    ]
    every = [*own, *earlier_findings(facts.home, own)]
    return tuple(sorted(every, key=lambda finding: finding.level != "failure"))


def sites_where(facts: Facts, holds: Callable[[SiteAudit], object]) -> list[str]:
    return [name for name, site in facts.sites.items() if holds(site)]


def _plan(evidence: Evidence, approved: Approved | None) -> Cautions:
    pins = evidence.lead.all(Pinned) if evidence.lead else ()
    if approved and pins and approved.config.agreed() not in [pin.config.agreed() for pin in pins]:
        planned, actual = approved.config.agreed(), pins[0].config.agreed()
        keys = [key for key in planned | actual if planned.get(key) != actual.get(key)]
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


def _trust(facts: Facts, evidence: Evidence) -> Cautions:
    if facts.mode != "run" or not facts.study:
        return
    yield "shared_cluster", f"The study ran on one Ray cluster: {SHARED_CLUSTER}."
    bare = [
        log.name
        for log in evidence.site_logs
        if any(pin.policy and not pin.policy.configurations for pin in log.all(Pinned))
    ]
    if bare:
        who = whom(bare, facts.sites)
        yield "unpinned_policy", f"The policy of {who} pinned no configuration. {UNPINNED}"


def _lost_budget(facts: Facts) -> Cautions:
    lost = {n: s.spending for n, s in facts.sites.items() if s.spending and s.spending.lost_rounds}
    if lost:
        numbers = rounds(number for each in lost.values() for number in each.lost_rounds)
        amount = span(f"{e:.2f}" for e in sorted(each.lost_epsilon for each in lost.values()))
        yield (
            "lost_budget",
            f"Privacy budget was lost at {whom(lost, facts.sites)}: epsilon {amount} paid for "
            f"training in {numbers} that failed, was undone or has not ended. It never comes back.",
        )


def _data(facts: Facts, evidence: Evidence) -> Cautions:
    """Tell each warning about sites' data by its fixed sentence, which names no patient."""
    for code, sentence in SENTENCES.items():
        lines = {
            log.name: found
            for log in evidence.site_logs
            if (found := [line for line in log.all(DataWarning) if line.code == code])
        }
        if lines:
            counts = [line.count for found in lines.values() for line in found]
            total = f" ({count(sum(filter(None, counts)), 'image')})" if all(counts) else ""
            yield f"data_{code}", f"At {whom(lines, facts.sites)}{total}: {sentence}"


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
    yield from privacy_cautions(facts.exposures, settings, facts.sites)
    if evidence.lead:
        yield from (("weak_hiding", text) for text in weak_hiding(evidence.lead.pinned.config))


def _absence(facts: Facts, evidence: Evidence) -> Cautions:
    lead = evidence.lead
    if not (lead and lead.sound and lead.pinned.config.absence == "continue"):
        return
    if changes := [change.text for change in member_changes(lead)]:
        yield (
            "members_changed",
            f"The members of a sum changed {count(len(changes), 'time')}: {'; '.join(changes)}. "
            f"{ABSENCE_PRICE}",
        )
    if facts.scope == "site" and facts.study and lead.name not in lead.pinned.config.testers:
        present = {each.round for each in sums_seen(lead) if lead.name in each.members}
        last = facts.study.rounds if facts.study.ended else facts.study.rounds_completed
        if missed := set(range(1, last + 1)) - present:
            yield (
                "was_absent",
                f"{lead.name} saw no sum of its own in {rounds(missed)}. Its records cannot show "
                f"whether its cohort went on without it. {ABSENCE_PRICE}",
            )


def _repeats(facts: Facts, evidence: Evidence) -> Cautions:
    """Warn of a sum that the first release handed out twice. It trained such a round again."""
    seen = (each for log in evidence.sound_logs for each in sums_seen(log) if log.is_old(each.line))
    sums = {(each.round, each.line.cohort, each.line.epoch) for each in seen}
    times = Counter((round_, cohort) for round_, cohort, _ in sums)
    twice = [round_ for (round_, _), number in times.items() if round_ and number > 1]
    if twice and facts.exposures:
        yield (
            "repeated_sum",
            f"Sites were given a cohort's sum more than once for {rounds(twice)}, as after a "
            "crash. If only one member's update differed, the sums reveal that difference.",
        )


def _incidents(facts: Facts, evidence: Evidence) -> Cautions:
    for event in (event for event in facts.events if event.kind == "amendment"):
        reveal = "The sums before and after approximately reveal the update of a site that differs."
        yield "amendment", f"{event.text} {reveal}"
    if where := _where(facts, "failed_tag"):
        yield (
            "failed_tag",
            f"A sum failed its integrity check (its tag) {where}, and was not used. The "
            "aggregator or a site in that sum was at fault.",
        )
    if where := _where(facts, "sums_differed"):
        yield (
            "sums_differed",
            f"It was found {where} that members of a cohort were given different sums. The "
            "coordinator and a site forged one, or a member lied. That cohort stopped summing.",
        )
    if where := _where(facts, "held_back"):
        yield "held_back", f"A site's own rules withheld its update {where}. Section 6 says why."
    if facts.exposures and (where := _where(facts, "rollback")):
        effect = "Its cohort then had no sum."
        if any(pin.wire < ONE_SUM_WIRE for log in evidence.logs for pin in log.all(Pinned)):
            effect = "An earlier release then sent the last model, which hides its cohort poorly."
        yield "rollback", f"Training went wrong and was undone {where}. {effect}"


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
    yield from (("keeps_rejecting", text) for text in lone_sites(facts.cohorts))
    for cohort in facts.cohorts:
        if cohort.kept_being_rejected:
            yield "keeps_rejected", cohort.warning
    for cohort in facts.cohorts:
        if cohort.skipped:
            yield "skipped", f"{cohort.title} had no sum in {rounds(cohort.skipped)}."
