"""How each rule in `merge.table` combines the means that a site accepts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_fl.merge.means import average, locality, smooth
from secure_fl.merge.ownership import Ownership
from secure_fl.merge.scores import Floats, Moments, scores, specificity
from secure_fl.update import Update, Vector

# From plain averaging to nearly local.
_TEMPERATURES = (1e6, 4.0, 0.25)


@dataclass(frozen=True, eq=False, repr=False)
class Offer:
    """What a rule may combine: the site's own update first, then each accepted cohort mean."""

    updates: Sequence[Update]
    sites: Sequence[int]
    """How many sites are behind each update."""
    units: Ownership
    temperature: float | None
    """`fca.temperature`; None for `auto`."""
    validated: bool
    """Whether the site has validation patients on whom to choose between several targets."""
    tailors_at_end: bool = False
    """Whether the site will tailor its model after the last round, and so need not do it now."""

    @property
    def models(self) -> list[Vector]:
        return [update.weights for update in self.updates]

    def scores(self, temperature: float) -> Floats:
        return scores([Moments.from_vector(u.moments) for u in self.updates], temperature)


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """Weights that a site could move to."""

    weights: Vector
    locality: Floats
    """For each unit, 0 if it was averaged plainly and 1 if it stayed the site's own."""
    temperature: float | None = None
    specificity: Floats | None = None
    """For each unit, how well it tells sites apart. A rule that votes must give it."""


def _alone(offer: Offer) -> Iterator[Target]:
    """Every site trains alone."""
    yield Target(offer.models[0], np.ones(len(offer.units)))


def _average(offer: Offer) -> Iterator[Target]:
    """The plain mean."""
    yield Target(average(offer.models, offer.sites), np.zeros(len(offer.units)))


def _binary_fca(offer: Offer) -> Iterator[Target]:
    """The plain mean, until the sites have voted on which units each keeps to itself."""
    (target,) = _average(offer)
    if len(offer.updates[0].moments):
        found = specificity(offer.scores(offer.temperature or 1.0))
        target = replace(target, specificity=found)
    yield target


def _smooth_fca(offer: Offer) -> Iterator[Target]:
    """Each unit is a mean weighted towards the sources whose activations resemble the site's."""
    if offer.tailors_at_end:
        local = locality(offer.scores(offer.temperature or 1.0), offer.sites)
        yield Target(average(offer.models, offer.sites), local)
        return
    choose = offer.temperature is None and offer.validated
    for temperature in _TEMPERATURES if choose else (offer.temperature or 1.0,):
        score = offer.scores(temperature)
        weights = smooth(offer.models, offer.sites, score, offer.units)
        yield Target(weights, locality(score, offer.sites), temperature)


COMBINE: dict[str, Callable[[Offer], Iterator[Target]]] = {
    "fca_smooth": _smooth_fca,
    "fca_binary": _binary_fca,
    "average": _average,
    "none": _alone,
}
"""Each yields one target, or several for validation to choose from, the most global first."""
