"""Studies that run at once at one site, and share its lifetime cap."""

from collections.abc import Iterator
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.errors import SecureFLError
from secure_fl.federation.codes import Refusal
from secure_fl.files.ledger_folders import home_around
from secure_fl.gate.budget import intact_ledger
from secure_fl.gate.record import read_run_record
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.ledger import LedgerRecord
from secure_fl.privacy.plan import Earlier, possible_plans
from secure_fl.site.terms import policy_for
from secure_fl.storage.home import RUNS
from secure_fl.storage.lock import LOCK, FolderInUse, lock_folder
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy
from secure_fl.storage.site_state import begun_in


def require_room(config: StudyConfig, policy: Policy, place: RunPlace) -> None:
    """Refuse a study that, with the rest of those that are running, would pass a cap of theirs.

    This only keeps a new study from cutting another short. Each charge checks the cap for itself.
    """
    site, home = policy.site, place.home
    if not config.dp_charged(site) or not (others := list(_running(place))):
        return
    ledger = intact_ledger(home)
    paid, begun = _last_paid(ledger, place.run), begun_in(place.folder)
    # A run that only resumes has had its turn, but further rounds are as a new study.
    if paid and not (begun and config.rounds > begun.config.rounds):
        return
    releases = [
        *(ledger.releases() if ledger else ()),
        *_still_due(config, site, ledger, place.run, extended_after=paid),
    ]
    limits = [_limit(config, policy)]
    for folder, other in others:
        try:
            record, terms = read_run_record(folder), policy_for(home_around(home), other, folder)
        except SecureFLError:  # That run says so itself when it next opens.
            continue
        after = record.extension.after if record.extension else 0
        if not record.state.finished and (
            due := _still_due(other, site, ledger, folder.name, after)
        ):
            releases += due
            limits.append(_limit(other, terms))
    for cap, delta in limits if len(limits) > 1 else ():
        if (total := epsilon(releases, delta)) > cap:
            runs = ", ".join(folder.name for folder, _ in others)
            raise Refusal(
                "policy_budget",
                f"With what is still to come in run {runs}, this study would take epsilon to "
                f"{total:.2f}, past the lifetime cap of {cap:g}. Nothing was spent.",
            )


def _running(place: RunPlace) -> Iterator[tuple[Path, StudyConfig]]:
    """The site's other runs with DP that a gate holds open."""
    for folder in (lock.parent for lock in sorted((place.home / RUNS).glob(f"*/{LOCK}"))):
        if folder == place.folder:
            continue
        try:
            with lock_folder(folder):
                pass
        except FolderInUse:
            if (begun := begun_in(folder)) and begun.config.dp_charged(begun.site):
                yield folder, begun.config


def _last_paid(ledger: LedgerRecord | None, run: str) -> int:
    return max((e.round for e in (ledger.entries if ledger else ()) if e.run == run), default=0)


def _still_due(
    config: StudyConfig, site: str, ledger: LedgerRecord | None, run: str, extended_after: int = 0
) -> list[Release]:
    """What the run has yet to charge, under the dearest plan that this site could have."""
    paid = _last_paid(ledger, run)
    if paid >= config.rounds:
        return []
    plans = possible_plans(config, site, Earlier.of(ledger, run, extended_after))
    dearest = max(plans, key=lambda plan: epsilon(plan.releases_from(paid + 1), plan.delta))
    surveyed = ledger and any(each.kind == "survey" for each in ledger.releases(run))
    return [r for r in dearest.releases_from(paid + 1) if not (surveyed and r.kind == "survey")]


def _limit(config: StudyConfig, policy: Policy) -> tuple[float, float]:
    """The cap that the gate holds this study to, and the delta at which it is measured."""
    dp = config.dp_charged(policy.site)
    if dp is None:
        return float("inf"), policy.delta_cap
    return policy.epsilon_cap or dp.epsilon, min(dp.delta, policy.delta_cap)
