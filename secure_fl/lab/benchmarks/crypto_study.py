"""A study with no learners and no transport, in which to measure and test the protocol."""

from collections.abc import Iterable, Sequence

import numpy as np

from secure_fl.config.runtime import QuantisationConfig
from secure_fl.crypto.derive import digest
from secure_fl.crypto.identity import Identity
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.epoch import Terms, run_digest
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.session import Session
from secure_fl.protocol.strikes import Strikes
from secure_fl.update import Layout, Update


class BareStudy:
    """Every party's long-lived state, for cohorts of the given sizes."""

    def __init__(self, *sizes: int, allows_absence: bool = False) -> None:
        cohorts = [[f"site-{c}-{i}" for i in range(size)] for c, size in enumerate(sizes)]
        self.identities = {site: Identity.generate() for cohort in cohorts for site in cohort}
        self.strikes = {site: Strikes() for site in self.identities}
        keys = {site: identity.public for site, identity in self.identities.items()}
        self.roster = Roster(keys, cohorts, allows_absence)
        self.terms = Terms(digest("bare-config/v1"), digest("bare-initial/v1"), run_digest("bare"))
        self.ranges = QuantisationConfig()

    def handshake(self, site: str) -> Handshake:
        identity, strikes = self.identities[site], self.strikes[site]
        return Handshake(site, identity, self.roster, self.terms, self.ranges, strikes)

    def open_epoch(self, present: Iterable[str] = ()) -> tuple[Aggregator, list[Session]]:
        """Run a handshake among the sites named, or among all of them."""
        handshakes = [self.handshake(site) for site in present or self.roster.sites]
        hellos = [handshake.hello for handshake in handshakes]
        aggregator = Aggregator(self.roster, self.terms.config, hellos)
        return aggregator, finish_handshakes(handshakes, hellos)


def finish_handshakes(handshakes: Sequence[Handshake], hellos: Sequence[bytes]) -> list[Session]:
    (keys,) = filter(None, [handshake.join(hellos) for handshake in handshakes])
    confirmations = [handshake.confirm(keys) for handshake in handshakes]
    return [handshake.finish(confirmations) for handshake in handshakes]


def layout_of(weights: int, moments: int = 0) -> Layout:
    return Layout(weights, moments, digest("bare-layout/v1"))


def random_update(layout: Layout, seed: int) -> Update:
    """Return an update whose values are uniform over [-1, 1)."""
    values = np.random.default_rng(seed).random(layout.weights + layout.moments, np.float32)
    values *= 2
    values -= 1
    return Update(values[: layout.weights], values[layout.weights :])
