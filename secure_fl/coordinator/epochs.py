"""Opening an epoch: the handshake among all the sites present."""

from collections.abc import Sequence

from secure_fl.coordinator.parties import Parties
from secure_fl.coordinator.retries import SitesMissing
from secure_fl.federation import steps
from secure_fl.federation.aggregator_steps import AggregatorStep, OpenEpoch, Relay
from secure_fl.federation.transport import Handle

NO_COHORT = "no cohort is complete"


def open_epoch(parties: Parties) -> None:
    """Shake hands until an epoch holds the right sites. A failed try has lost one, so this ends."""
    second_chance = True
    while not _epoch_holds(parties):
        _require_a_cohort(parties, parties.wanted())
        parties.open_aggregator()
        parties.epoch = shake_hands(parties, parties.wanted())
        if not parties.epoch and second_chance:
            # This is where sites that merely shared a lost worker are first missed.
            second_chance = False
            parties.open_sites()


def _require_a_cohort(parties: Parties, sites: Sequence[str]) -> None:
    if not (sites and (parties.sums_are_over or parties.members(sites))):
        raise SitesMissing(NO_COHORT)


def _epoch_holds(parties: Parties) -> bool:
    wanted, epoch = set(parties.wanted()), set(parties.epoch)
    if not epoch or any(parties.latest[site].needs_keys for site in parties.playing):
        return False
    # Only where the sums follow the epoch does a site that has gone need to be taken out of it.
    return wanted == epoch if parties.state.config.absence == "continue" else wanted <= epoch


def shake_hands(parties: Parties, sites: tuple[str, ...]) -> tuple[str, ...]:
    """Hold one handshake. Returns `sites` if all of them finish it, and otherwise nothing."""
    answers = _gather(parties, steps.ShakeHands(step="hello"), sites)
    relay: AggregatorStep = OpenEpoch(to=sites)
    for step in ("join", "confirm", "begin"):
        if len(answers) < len(sites):
            return ()
        relayed = parties.ask_aggregator(relay, answers).take()
        answers, relay = (
            _gather(parties, steps.ShakeHands(step=step), sites, [relayed]),
            Relay(to=sites),
        )
    return sites if len(answers) == len(sites) else ()


def _gather(
    parties: Parties, step: steps.SiteStep, sites: Sequence[str], parcels: Sequence[Handle] = ()
) -> list[Handle]:
    return [ticket.take() for ticket in parties.ask_sites(step, sites, parcels)]
