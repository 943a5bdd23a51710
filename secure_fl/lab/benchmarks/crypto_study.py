"""A study with no learners and no transport, in which to measure and test the protocol."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.runtime import QuantisationConfig
from secure_fl.crypto.derive import digest
from secure_fl.crypto.identity import Identity
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.epoch import Terms, run_digest
from secure_fl.protocol.handshake import Handshake
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.session import Session
from secure_fl.protocol.sums import Quantity, Sum, Turn


class BareStudy:
    """Every party's long-lived state, for cohorts of the given sizes."""

    def __init__(self, *sizes: int, allows_absence: bool = False) -> None:
        cohorts = [[f"site-{c}-{i}" for i in range(size)] for c, size in enumerate(sizes)]
        self.identities = {site: Identity.generate() for cohort in cohorts for site in cohort}
        keys = {site: identity.public for site, identity in self.identities.items()}
        self.roster = Roster(keys, cohorts, allows_absence)
        self.terms = Terms(digest("bare-config/v1"), digest("bare-initial/v1"), run_digest("bare"))

    def handshake(self, site: str) -> Handshake:
        return Handshake(site, self.identities[site], self.roster, self.terms)

    def open_epoch(self, present: Iterable[str] = ()) -> tuple[Aggregator, list[Session]]:
        """Run a handshake among the sites named, or among all of them."""
        handshakes = [self.handshake(site) for site in present or self.roster.sites]
        hellos = [handshake.hello for handshake in handshakes]
        aggregator = Aggregator(self.roster, self.terms.config, hellos)
        return aggregator, finish_handshakes(handshakes, hellos)


def finish_handshakes(handshakes: Sequence[Handshake], hellos: Sequence[bytes]) -> list[Session]:
    keys = [handshake.join(hellos) for handshake in handshakes]
    confirmations = [handshake.confirm(keys) for handshake in handshakes]
    return [handshake.finish(confirmations) for handshake in handshakes]


def sum_of_weights(turn: Turn, cohort: int | None, length: int) -> Sum:
    """A sum of one quantity, `weights`, with the range that a study gives them by default."""
    return Sum(turn, cohort, (Quantity("weights", length, QuantisationConfig().weights),), b"bare")


def random_weights(length: int, seed: int) -> NDArray[np.float32]:
    """Return values that are uniform over [-1, 1)."""
    values = np.random.default_rng(seed).random(length, np.float32)
    values *= 2
    values -= 1
    return values
