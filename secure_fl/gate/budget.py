"""A site's check of its privacy budget, made before it reads any data."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Refusal
from secure_fl.federation.dp_events import Spent
from secure_fl.privacy.budget import CapShare, cap_share
from secure_fl.privacy.ledger import LEDGER_FILE, LedgerError, LedgerRecord, Mark, read_ledger
from secure_fl.storage.home import LEDGER_FOLDER, LEDGER_WITNESS, RUNS
from secure_fl.storage.journal import JOURNAL, LONGEST_LINE
from secure_fl.storage.policy import Policy


def check_budget(
    config: StudyConfig, policy: Policy, home: Path, run: str = "", completed: int = 0
) -> CapShare | None:
    """Raise `Refusal` if the ledger is lost, or the rest of the cap cannot pay for the study.

    Returns the study's share of the cap; None without DP, or if the run has been charged already.
    A rehearsal is never refused, and the ledger is not read for it.
    """
    if config.rehearsal:
        return None
    ledger = intact_ledger(home)
    if ledger and ledger.entries and policy.share_metrics and not config.site(policy.site).trains:
        raise Refusal(
            "policy_require_dp",
            "As a `test_only` site, this one would score its training patients, whom its ledger's "
            "epsilon protects, and send the scores without noise. Turn `share_metrics` off.",
        )
    if ledger and ledger.releases(run):
        return None
    spent = ledger.releases() if ledger else ()
    share = cap_share(config, policy.site, policy.epsilon_cap, spent, completed + 1)
    if share and not share.affordable:
        raise Refusal("policy_budget", f"{share.sentence} Nothing was spent.")
    return share


def intact_ledger(home: Path) -> LedgerRecord | None:
    """Read the ledger. Raises `Refusal` unless it holds every charge that any run journalled."""
    # Journals are written after the ledger, so read them first: another run may be charging.
    marks = dict(_journalled_marks(home))
    try:
        ledger = read_ledger(home / LEDGER_FOLDER, home / LEDGER_WITNESS)
    except LedgerError as error:
        raise Refusal("ledger", str(error)) from None
    for journal, mark in marks.items():
        if not (ledger and ledger.extends(mark)):
            raise Refusal(
                "ledger",
                f"{home / LEDGER_FOLDER / LEDGER_FILE} is lost or too old: it lacks charges that "
                f"{journal} records. Restore the latest copy. The site cannot train without "
                "knowing what it has spent.",
            )
    return ledger


def _journalled_marks(home: Path) -> Iterator[tuple[Path, Mark]]:
    """Yield each run's marks of a ledger that held charges, in order.

    Signatures are not checked. A mark can only stop the site, and one damaged line of an old
    journal must not hide the marks in its other lines.
    """
    event = f'"event":"{Spent.event}"'.encode()
    for path in sorted((home / RUNS).glob(f"*/{JOURNAL}")):
        try:
            with path.open("rb") as file:
                lines = [x for x in iter(lambda: file.readline(LONGEST_LINE), b"") if event in x]
        except OSError as error:
            raise Refusal(
                "ledger", f"{path}: {error.strerror}. The ledger cannot be checked without it."
            ) from None
        for line in lines:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if (mark := Mark.model_validate(json.loads(line)["mark"])).entries:
                    yield path, mark
