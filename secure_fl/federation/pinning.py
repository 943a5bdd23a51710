"""The journal entries that say under which terms, and with whom, a party takes part."""

from collections.abc import Mapping
from typing import Any

from secure_fl import __version__
from secure_fl.config.rehearsal import approved_as
from secure_fl.config.study import StudyConfig
from secure_fl.crypto.identity import PublicKey
from secure_fl.federation.amendment import roster_change, without_paths
from secure_fl.federation.events import Amended, EpochBegan, Pinned
from secure_fl.federation.recorder import Recorder
from secure_fl.protocol.epoch import Epoch
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.wire import VERSION as WIRE_VERSION

LOCK_PATIENCE = 20.0
"""Seconds for which a party waits for the worker that it replaces to end."""


def roster_of(config: StudyConfig, keys: Mapping[str, str]) -> Roster:
    parsed = {name: PublicKey.parse(keys[name]) for name in config.site_names}
    return Roster(parsed, config.cohort_members, allows_absence=config.absence == "continue")


def pin(
    journal: Recorder,
    party: str,
    run: str,
    config: StudyConfig,
    roster: Mapping[str, str],
    **terms: Any,
) -> None:
    """Record the study's terms if they are new, and the amendment that changed them."""
    pinned = Pinned(
        party=party,
        run=run,
        release=__version__,
        digest=config.digest().hex(),
        hashes=tuple(sorted(approved_as(config))),
        config=StudyConfig.model_validate(without_paths(config)),
        roster=dict(roster),
        cohorts=config.cohort_members,
        wire=WIRE_VERSION,
        **{name: value for name, value in terms.items() if value is not None},
    )
    before = journal.last(Pinned)
    if before and before.stored() == pinned.stored():
        return
    if before and (change := roster_change(before.config, config)):
        journal.record(
            Amended(
                added=change.added,
                dropped=change.dropped,
                cohorts_before=before.cohorts,
                cohorts=pinned.cohorts,
            )
        )
    journal.record(pinned)


def record_epoch(journal: Recorder, epoch: Epoch) -> None:
    journal.record(EpochBegan(epoch=epoch.id.hex(), sites=epoch.sites, dealer=epoch.dealer))
