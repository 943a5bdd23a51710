"""The merge rules. Each says what a site uploads, and how it combines the means that it accepts.

To add a rule, subclass `MergeRule` and enter it in `RULES`. The `merge` setting, `compare`, the
round loop, the plan and the audit all follow from that table. Nothing here may import torch or
the configuration, since the configuration and the coordinator import this.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_fl.errors import ConfigError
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


class MergeRule(ABC):
    """What a site uploads, and how it combines. Rules hold no state."""

    uploads = True
    """Whether sites upload their shared weights."""
    uploads_moments = False
    """Whether the units' moments go with them."""
    votes = False
    """Whether sites vote on local units, which then leave the upload, as the moments do."""
    tailors = False
    """Whether `fca.tailoring` applies."""

    def rounds_with_moments(self, rounds: int, warmup_rounds: int) -> int:
        """Return how many rounds upload moments, which DP must pay for."""
        if not self.uploads_moments:
            return 0
        return min(warmup_rounds, rounds) if self.votes else rounds

    @abstractmethod
    def combine(self, offer: Offer) -> Iterator[Target]:
        """Yield one target, or several for validation to choose from, the most global first."""


class NoMerge(MergeRule):
    """Every site trains alone."""

    uploads = False

    def combine(self, offer: Offer) -> Iterator[Target]:
        yield Target(offer.models[0], np.ones(len(offer.units)))


class Average(MergeRule):
    """The plain mean over sites."""

    def combine(self, offer: Offer) -> Iterator[Target]:
        yield Target(average(offer.models, offer.sites), np.zeros(len(offer.units)))


class BinaryFca(Average):
    """The plain mean, until the sites have voted on which units each keeps to itself."""

    uploads_moments = votes = True

    def combine(self, offer: Offer) -> Iterator[Target]:
        (target,) = super().combine(offer)
        if len(offer.updates[0].moments):
            found = specificity(offer.scores(offer.temperature or 1.0))
            target = replace(target, specificity=found)
        yield target


class SmoothFca(MergeRule):
    """Each unit is a mean weighted towards the sources whose activations resemble the site's."""

    uploads_moments = tailors = True

    def combine(self, offer: Offer) -> Iterator[Target]:
        if offer.tailors_at_end:
            local = locality(offer.scores(offer.temperature or 1.0), offer.sites)
            yield Target(average(offer.models, offer.sites), local)
            return
        choose = offer.temperature is None and offer.validated
        for temperature in _TEMPERATURES if choose else (offer.temperature or 1.0,):
            score = offer.scores(temperature)
            weights = smooth(offer.models, offer.sites, score, offer.units)
            yield Target(weights, locality(score, offer.sites), temperature)


RULES: dict[str, MergeRule] = {
    "fca_smooth": SmoothFca(),
    "fca_binary": BinaryFca(),
    "average": Average(),
    "none": NoMerge(),
}


def rule_named(name: str) -> MergeRule:
    if name not in RULES:
        raise ConfigError(f"merge: {name!r} is not a merge rule. Choose one of {', '.join(RULES)}")
    return RULES[name]
