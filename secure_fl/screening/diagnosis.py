"""Whether a site's labels are wrong, or its images merely differ from its peers'.

A low score proves nothing: the peers' model also fails on images of another kind. But no change to
an honest site's labels helps that model, and an honest site can learn its own data.

Matching is how often a prediction fits its own case's label better than another case's. It is one
half for labels that are paired with the wrong images. With `fit: patches` one patch stands for
each image, so a flip or a transposition may be reported as `unlearnable`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from secure_fl.screening.corrections import Bar, exchange, movement, negation
from secure_fl.screening.pooled import Pooled
from secure_fl.screening.reading import CHANCE, Reading
from secure_fl.screening.reasons import Reason

TO_LOOK = Bar(patients=1, deviations=1.5, share=0.8)
"""Enough to spend time on more patients."""
TO_DOUBT = Bar(patients=4, deviations=3.5, share=1.0)

_CONFIRMS = 0.5
"""A model with this concordance bears the labels out."""
_FILLED_EDGE = 0.7


@dataclass(frozen=True)
class _Unlearnable:
    pooled: float
    """The least matching that the other sites must reach on their own data."""
    lead: float
    """The most by which a model may beat chance here."""
    patients: int


# One class says far less than a mask, and an honest site's images may just be hard to call.
_MASKS, _CLASSES = _Unlearnable(0.8, 0.2, 10), _Unlearnable(0.85, 0.12, 30)

OwnMatching = Callable[[], float]
"""Measures the site's own model, which is only done if the answer depends on it."""


def diagnose(peers: Reading, own: OwnMatching, pooled: Pooled | None, bar: Bar) -> Reason | None:
    """What one peer model says against the labels; None if nothing."""
    if peers.witnesses < bar.patients:
        return None
    if corrected := movement(peers, bar) or exchange(peers, bar) or negation(peers, bar):
        return corrected
    if pooled is None:
        return None
    # A model of other images may be of no use, but the other sites' masks still end in background.
    filled = peers.edge >= _FILLED_EDGE * bar.share and peers.telling.mean() >= 0.75
    if filled and not pooled.filled_edges and peers.concordance < _CONFIRMS:
        return Reason("inverted")
    limits = _MASKS if peers.has_masks else _CLASSES
    lead = limits.lead / bar.share
    enough = bar is TO_LOOK or peers.witnesses >= limits.patients
    at_chance = enough and pooled.matching >= limits.pooled and abs(peers.matching - CHANCE) <= lead
    return Reason("unlearnable") if at_chance and own() - CHANCE <= lead else None


def consensus(
    opinions: Sequence[tuple[int, Reading]], own: OwnMatching, pooled: Pooled | None, bar: Bar
) -> tuple[Reason, int] | None:
    """The reason that models of at least half the peers give, and the index of one such model.

    Each opinion comes with the number of sites behind its model. Any one of those may be faulty
    itself, so a single model that bears the labels out clears them.
    """
    found = [diagnose(reading, own, pooled, bar) for _, reading in opinions]
    judged = list(zip(opinions, found, strict=True))
    if any(not reason and reading.concordance >= _CONFIRMS for (_, reading), reason in judged):
        return None
    doubting = [(reason, index) for index, reason in enumerate(found) if reason]
    if 2 * sum(opinions[index][0] for _, index in doubting) < sum(sites for sites, _ in opinions):
        return None
    return min(doubting, key=lambda each: each[0].kind == "unlearnable", default=None)
