"""After the last round: how much of its own further training a site adds to the shared model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from secure_fl.merge.ownership import Ownership
from secure_fl.merge.scores import Floats
from secure_fl.screening.screen import loss_change
from secure_fl.update import Vector

# Halfway is seldom much worse than either end, and a few validation patients are a noisy judge.
# So an end is taken only if it lowers their loss by `_CLEAR_GAIN`.
_HALFWAY, _CLEAR_GAIN = 0.5, 0.05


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
    loss: Callable[[Vector], float] | None,
) -> Tailored:
    """Mix the two models. A unit keeps more of `tuned` the more it tells this site from others.

    `loss` gives a model's validation loss; it is None at a site with no validation patients.
    """

    def mixed(share: float, lean: Floats) -> Tailored:
        kept = share + (1 - share) * lean
        of_weights = units.spread(kept.astype(np.float32), share)
        return Tailored(shared + np.multiply(tuned - shared, of_weights), kept)

    usual = mixed(_HALFWAY, locality)
    if loss is None:
        return usual
    usual_loss = loss(usual.weights)
    ends = {end: loss(end.weights) for end in (mixed(0, 0 * locality), mixed(1, locality))}
    best = min(ends, key=lambda end: ends[end] if math.isfinite(ends[end]) else math.inf)
    return usual if loss_change(usual_loss, ends[best]) >= -_CLEAR_GAIN else best
