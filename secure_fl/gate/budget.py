"""A site's check of its privacy budget, made before it reads any data."""

import contextlib
from pathlib import Path

from secure_fl.config.agreed import Study
from secure_fl.federation.codes import Refusal
from secure_fl.files.records import StorageError
from secure_fl.gate.record import RECORD, read_run_record
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.budget import CapShare, cap_share
from secure_fl.privacy.ledger import LEDGER_FILE, LedgerError, LedgerRecord, Mark, read_ledger
from secure_fl.privacy.plan import Earlier, possible_plans
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS, RUNS
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy


def check_budget(config: Study, policy: Policy, home: Path, run: str = "") -> CapShare | None:
    """Raise `Refusal` if the ledger is lost, or the rest of the cap cannot pay for the study.

    Returns the study's share of the cap; None without DP, or if the run has been charged already.
    A rehearsal is never refused, and the ledger is not read for it.
    """
    if config.rehearsal:
        return None
    ledger = intact_ledger(home)
    sends_scores = policy.share_metrics and not config.dp_for(policy.site)
    if ledger and ledger.entries and sends_scores and not config.site(policy.site).trains:
        raise Refusal(
            "policy_require_dp",
            "As a `test_only` site, this one would score its training patients, whom its ledger's "
            "epsilon protects, and send the scores without noise. Turn `share_metrics` off.",
        )
    if ledger and ledger.releases(run):
        return None
    spent = ledger.releases() if ledger else ()
    share = cap_share(config, policy.site, policy.epsilon_cap, spent)
    if share and not share.affordable:
        raise Refusal("policy_budget", f"{share.sentence} Nothing was spent.")
    return share


def check_further_rounds(config: Study, policy: Policy, place: RunPlace, after: int) -> None:
    """Raise `Refusal` unless the cap can pay for a run's rounds after this one."""
    dp = config.dp_at(policy.site)
    if not (dp and (ledger := intact_ledger(place.home))):
        return
    plans = possible_plans(config, policy.site, Earlier.of(ledger, place.run, after))
    delta, cap = min(dp.delta, policy.delta_cap), policy.epsilon_cap or dp.epsilon
    total = max(epsilon([*ledger.releases(), *p.releases_from(after + 1)], delta) for p in plans)
    if total > cap:
        raise Refusal(
            "policy_budget",
            f"The further rounds would take epsilon to {total:.2f}, past the lifetime cap of "
            f"{cap:g}. Nothing was spent.",
        )


def intact_ledger(home: Path) -> LedgerRecord | None:
    """Read the ledger. Raises `Refusal` unless it holds every charge that any run has recorded."""
    # Records are written after the ledger, so read them first: another run may be charging.
    marks = {}
    for path in sorted((home / RUNS).glob(f"*/{RECORD}")):
        with contextlib.suppress(StorageError):
            marks[path] = read_run_record(path.parent).ledger
    try:
        ledger = read_ledger(home / LEDGER_FOLDER, home / LEDGER_WITNESS)
    except LedgerError as error:
        raise Refusal("ledger", str(error)) from None
    for path, mark in marks.items():
        require_mark(ledger, mark, home, path)
    return ledger


def require_mark(ledger: LedgerRecord | None, mark: Mark | None, home: Path, source: Path) -> None:
    if mark and mark.entries and not (ledger and ledger.extends(mark)):
        raise Refusal(
            "ledger",
            f"{home / LEDGER_FOLDER / LEDGER_FILE} is lost or too old: it lacks charges that "
            f"{source} records. Restore the latest copy. The site cannot train without knowing "
            "what it has spent.",
        )
