"""The journal entries that say under which terms, and with whom, a party takes part."""

import json
from collections.abc import Mapping
from typing import Any

from secure_fl import __version__
from secure_fl.config.study import StudyConfig
from secure_fl.crypto.identity import PublicKey
from secure_fl.federation.amendment import roster_change, without_paths
from secure_fl.protocol.epoch import Epoch
from secure_fl.protocol.roster import Roster
from secure_fl.storage.journal import Journal

LOCK_PATIENCE = 20.0
"""Seconds for which a party waits for the worker that it replaces to end."""


def roster_of(config: StudyConfig, keys: Mapping[str, str]) -> Roster:
    parsed = {name: PublicKey.parse(keys[name]) for name in config.site_names}
    return Roster(parsed, config.cohort_members)


def pinned_config(journal: Journal) -> StudyConfig | None:
    pinned = journal.latest.get("pinned")
    return StudyConfig.model_validate(pinned["config"]) if pinned else None


def pin(
    journal: Journal,
    party: str,
    run: str,
    config: StudyConfig,
    roster: Mapping[str, str],
    **terms: Any,
) -> None:
    """Record the study's terms if they are new, and the amendment that changed them."""
    fields = {
        "party": party,
        "run": run,
        "release": __version__,
        "digest": config.digest().hex(),
        "config": without_paths(config),
        "roster": roster,
        "cohorts": config.cohort_members,
        **terms,
    }
    if json.loads(json.dumps(fields)) == journal.latest.get("pinned"):
        return
    before = pinned_config(journal)
    if before and (change := roster_change(before, config)):
        journal.record(
            "amendment",
            added=change.added,
            dropped=change.dropped,
            cohorts_before=before.cohort_members,
            cohorts=config.cohort_members,
        )
    journal.record("pinned", **fields)


def record_epoch(journal: Journal, epoch: Epoch) -> None:
    journal.record("epoch", epoch=epoch.id.hex(), sites=epoch.sites, dealer=epoch.dealer)
