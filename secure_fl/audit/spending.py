"""Epsilon, recomputed from the releases in a site's ledger, and held against its journal."""

import math
from collections.abc import Iterator, Sequence

from secure_fl.audit.disclosure import kind_of
from secure_fl.audit.evidence import SiteEvidence
from secure_fl.audit.log import Log
from secure_fl.audit.words import listed, rounds
from secure_fl.federation.events import (
    Capped,
    DpPlan,
    Rollback,
    RoundMerged,
    Sent,
    Spent,
    UpdateStored,
)
from secure_fl.files.records import Record
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.ledger import Entry, LedgerRecord
from secure_fl.protocol.sums import Turn

# Each point costs the accountant a run.
_MOST_POINTS = 30
# The accountant may have changed between the run and the audit.
_TOLERANCE = 0.02


class Spending(Record):
    budget: float
    delta: float
    epsilon: float
    """What this run spent."""
    ledger_epsilon: float
    """What all runs in the site's ledger spent, earlier and later ones included."""
    colluders: int | None = None
    """With shared noise, both figures and the cap hold if at most so many other sites collude."""
    epsilon_alone: float | None = None
    """With shared noise, what this run spent if all the other sites are against this one."""
    ledger_epsilon_alone: float | None = None
    """The same for the whole ledger, if any run in it had shared noise."""
    cap: float | None
    by_round: tuple[tuple[int, float], ...]
    releases: tuple[Release, ...]
    """This run's releases, with equal ones counted together."""
    clip_norm: float | None
    capped_after: int | None
    lost_rounds: tuple[int, ...]
    """The rounds with a charge whose training came to nothing: it failed, or was undone."""
    lost_epsilon: float
    """How much lower this run's epsilon would be without those charges."""


def uses_dp(log: Log) -> bool:
    """Whether the journal promises DP or records any. Either calls for a ledger."""
    config = log.pinned.config
    return bool(log.all(Spent) or (log.name in config.site_names and config.dp_at(log.name)))


def ledger_problems(site: SiteEvidence) -> Iterator[str]:
    """Yield each reason why the ledger cannot be taken as the record of this run."""
    log, ledger = site.log, site.ledger
    if site.ledger_problem:
        yield f"The ledger of {log.name} cannot be used: {site.ledger_problem.rstrip('.')}."
    elif not ledger:
        hint = "" if site.extract else " A site's run folder must be audited inside its home."
        yield f"The ledger of {log.name} is missing.{hint}"
    elif not (spent := log.last(Spent)) or not log.all(DpPlan):
        yield f"{log.name} agreed to train under DP, and its journal records no spending."
    elif ledger.site != log.name or not ledger.extends(spent.mark):
        yield f"The ledger of {log.name} is not the one that its journal refers to, or was cut."
    elif log.name not in log.pinned.config.testers and (
        unpaid := rounds_trained(log) - _rounds_charged(ledger, log.pinned.run)
    ):
        yield f"{log.name} trained in {rounds(unpaid)} with no charge in its ledger."
    elif forgotten := [run for run, other in site.other_runs.items() if _forgets(ledger, other)]:
        yield (
            f"The ledger of {log.name} lacks the charges of run {listed(forgotten, 3)}. It was "
            "lost or replaced, so the site has spent more than it shows."
        )


def _forgets(ledger: LedgerRecord, log: Log) -> bool:
    spent = log.last(Spent)
    return bool(spent and spent.mark.entries and not ledger.extends(spent.mark))


def rounds_trained(log: Log) -> set[int]:
    sent = (line for line in log.all(Sent) if kind_of(line) in ("upload", "step"))
    uploaded = {Turn(line.round or 0, line.slot).belongs_to for line in sent} - {0}
    if log.name in log.pinned.config.testers:
        return uploaded
    return uploaded | {line.round for line in (*log.all(UpdateStored), *log.all(RoundMerged))}


def _rounds_charged(ledger: LedgerRecord, run: str) -> set[int]:
    return {e.round for e in ledger.entries if e.run == run and e.release.kind == "gradients"}


def recompute(site: SiteEvidence) -> Spending | None:
    """Recompute a site's epsilon. None without DP, or if its records cannot be relied on."""
    log, ledger = site.log, site.ledger
    if not (log.sound and ledger and uses_dp(log)) or any(ledger_problems(site)):
        return None
    pinned, plan, capped = log.pinned, log.all(DpPlan)[-1], log.last(Capped)
    agreed = pinned.config.dp_for(log.name) if log.name in pinned.config.site_names else None
    budget, delta = (agreed.epsilon, agreed.delta) if agreed else (plan.epsilon, plan.delta)
    entries = [entry for entry in ledger.entries if entry.run == pinned.run]
    lost, total = _lost(log, entries), epsilon(ledger.releases(pinned.run), delta)
    useful = [entry.release for index, entry in enumerate(entries) if index not in lost]
    shared = agreed if agreed and agreed.noise == "shared" else None
    return Spending(
        budget=budget,
        delta=delta,
        epsilon=total,
        ledger_epsilon=epsilon(ledger.releases(), delta),
        colluders=shared.colluders if shared else None,
        epsilon_alone=_alone(ledger.releases(pinned.run), delta),
        ledger_epsilon_alone=_alone(ledger.releases(), delta),
        cap=pinned.policy.epsilon_cap if pinned.policy else None,
        by_round=_by_round(entries, delta),
        releases=_together(ledger.releases(pinned.run)),
        clip_norm=plan.clip_norm,
        capped_after=capped.round if capped else None,
        lost_rounds=tuple(sorted({entries[index].round for index in lost})),
        lost_epsilon=total - epsilon(useful, delta) if lost else 0.0,
    )


def _alone(releases: Sequence[Release], delta: float) -> float | None:
    shared = any(release.shares > 1 for release in releases)
    return epsilon(releases, delta, alone=True) if shared else None


def _lost(log: Log, entries: Sequence[Entry]) -> set[int]:
    """Return the positions of the run's charges for training that was not kept."""
    charges = {i: e.round for i, e in enumerate(entries) if e.release.kind == "gradients"}
    kept = rounds_trained(log) - {line.round for line in log.all(Rollback)}
    latest = {round_: index for index, round_ in charges.items()}
    return {i for i, round_ in charges.items() if round_ not in kept or latest[round_] != i}


def charged_twice(site: SiteEvidence) -> Iterator[str]:
    """Find rounds that were charged again. The first release did so by design, after a crash."""
    log, entries = site.log, site.ledger.entries if site.ledger else ()
    since = next((s.mark.entries for s in log.all(Spent) if not log.is_old(s)), len(entries))
    seen, twice = set(), []
    for index, entry in enumerate(entries):
        if entry.run == log.pinned.run and entry.release.kind == "gradients":
            twice += [entry.round] if entry.round in seen and index >= since else []
            seen.add(entry.round)
    if twice:
        yield f"{log.name} was charged more than once for {rounds(twice)}."


def overspending(site: SiteEvidence, spending: Spending) -> Iterator[str]:
    log, spent, policy = site.log, site.log.all(Spent)[-1], site.log.pinned.policy
    marked = site.ledger.releases()[: spent.mark.entries] if site.ledger else []
    if spending.epsilon > spending.budget + _TOLERANCE:
        yield f"{log.name} spent epsilon {spending.epsilon:.2f} of {spending.budget:g} allowed."
    if policy and not policy.shared_noise and any(each.shares > 1 for each in spending.releases):
        yield f"{log.name} added only a share of the noise, which its policy did not allow."
    true, loosest = epsilon(marked, spent.delta), epsilon(marked, spent.delta, loose=True)
    if not true - _TOLERANCE <= spent.epsilon <= loosest + _TOLERANCE:
        yield f"{log.name} recorded epsilon {spent.epsilon:.2f}, but its ledger gives {true:.2f}."
    # Other runs may have had a higher cap, so only the total at this run's last charge counts.
    entries = site.ledger.entries[: spent.mark.entries] if site.ledger else ()
    last = max((i for i, e in enumerate(entries, 1) if e.run == log.pinned.run), default=0)
    if policy and policy.epsilon_cap and last:
        total = epsilon(marked[:last], min(spent.delta, policy.delta_cap))
        if total > policy.epsilon_cap + _TOLERANCE:
            yield f"{log.name} reached epsilon {total:.2f}, past its cap of {policy.epsilon_cap:g}."


def _by_round(entries: Sequence[Entry], delta: float) -> tuple[tuple[int, float], ...]:
    played = sorted({entry.round for entry in entries})
    shown = played[:: -math.ceil(len(played) / _MOST_POINTS) or 1]
    return tuple(
        (round_, epsilon((e.release for e in entries if e.round <= round_), delta))
        for round_ in sorted(shown)
    )


def _together(releases: Sequence[Release]) -> tuple[Release, ...]:
    counts: dict[Release, int] = {}
    for release in releases:
        one = release.model_copy(update={"count": 1})
        counts[one] = counts.get(one, 0) + release.count
    return tuple(one.model_copy(update={"count": total}) for one, total in counts.items())
