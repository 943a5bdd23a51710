"""What a site and the aggregator both do as they open a run, or an epoch."""

from collections.abc import Mapping

from secure_fl.config.agreed import Study
from secure_fl.crypto.identity import PublicKey
from secure_fl.federation.events import EpochBegan
from secure_fl.federation.recorder import Recorder
from secure_fl.protocol.epoch import Epoch
from secure_fl.protocol.roster import Roster

LOCK_PATIENCE = 20.0
"""Seconds for which a party waits for the worker that it replaces to end."""


def roster_of(config: Study, keys: Mapping[str, str]) -> Roster:
    parsed = {name: PublicKey.parse(keys[name]) for name in config.site_names}
    return Roster(parsed, config.cohort_members, allows_absence=config.absence == "continue")


def record_epoch(journal: Recorder, epoch: Epoch) -> None:
    journal.record(EpochBegan(epoch=epoch.id.hex(), sites=epoch.sites, dealer=epoch.dealer))
