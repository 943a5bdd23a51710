"""After the last round: how much of its own further training a site adds to the shared model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from secure_fl.merge.ownership import Ownership
from secure_fl.merge.scores import Floats
from secure_fl.screening.screen import Behaviour
from secure_fl.update import Vector

# A little tailoring is seldom much worse than none or all, and a few validation patients are a
# noisy judge. So a site moves from there only while both its loss and its score say so.
_USUAL, _MORE, _LESS = 0.25, (0.5, 1.0), (0.0,)


@dataclass(frozen=True, eq=False, repr=False)
class Tailored:
    weights: Vector
    kept: Floats
    """For each unit, the share of the site's own training that it keeps."""


def tailored(
    shared: Vector,
    tuned: Vector,
    units: Ownership,
    locality: Floats,
    observe: Callable[[Vector], Behaviour] | None,
) -> Tailored:
    """Mix the two models. A unit keeps more of `tuned` the more it tells this site from others.

    `observe` runs a model over the validation data; it is None at a site that has none.
    """

    def mixed(share: float) -> Tailored:
        kept = share + (1 - share) * locality * bool(share)
        of_weights = units.spread(kept.astype(np.float32), share)
        return Tailored(shared + np.multiply(tuned - shared, of_weights), kept)

    best = mixed(_USUAL)
    if observe is None:
        return best
    seen = observe(best.weights)
    for shares in (_MORE, _LESS):
        usual = best
        for other in map(mixed, shares):
            if not _better(found := observe(other.weights), seen):
                break
            best, seen = other, found
        if best is not usual:
            break
    return best


def _better(new: Behaviour, old: Behaviour) -> bool:
    if not math.isfinite(old.loss):
        return math.isfinite(new.loss)
    return new.loss < old.loss and new.score >= old.score
