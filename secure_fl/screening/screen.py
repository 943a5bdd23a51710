"""The rules that accept or reject a candidate, given how it behaves on validation data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from secure_fl.config.learning import GuardConfig
from secure_fl.screening.kernel import Rows, agreement

# Models that have trained apart from a random start, and never merged, agree less.
_FIRST_ROUND_ALLOWANCE = 0.5
# Near a loss of zero, any change is a large share of it.
_LOSS_FLOOR = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class Behaviour:
    """One pass of a model over the site's validation data."""

    loss: float
    score: float
    patients: int
    guessing_loss: float
    """The loss, on the same data, of a model that finds every class equally likely."""
    image_rows: Rows
    """The head's input, averaged over positions: one row an image."""
    pixel_rows: Rows | None
    """The head's input at a fixed sample of positions; None for classification."""
    glimpses: Rows = field(default_factory=lambda: np.zeros(0, np.float32))
    """The predictions and labels themselves, thinned out, for the second opinion."""

    @property
    def beats_guessing(self) -> bool:
        return self.loss < self.guessing_loss


@dataclass(frozen=True)
class Judgement:
    """What screening made of one candidate. `Screened.reason` lists the reasons."""

    reason: str
    agreement: float | None = None
    loss_change: float | None = None
    loss: float = math.inf
    """The candidate's own validation loss, where `guarded` measured it."""

    @property
    def accepted(self) -> bool:
        return self.reason in ("accepted", "in_step", "unscreened")


def ntk(own: Behaviour, candidate: Behaviour, guard: GuardConfig) -> Judgement:
    """LIGHTYEAR as published: one kernel row an image, and nothing else."""
    value = agreement(own.image_rows, candidate.image_rows)
    if value is None:
        return Judgement("unscreened")
    return Judgement("accepted" if value >= guard.tau else "disagrees", value)


def guarded(
    own: Behaviour,
    candidate: Behaviour,
    loss_after_step: Callable[[], float],
    guard: GuardConfig,
    *,
    first_round: bool,
    tolerated: float | None,
) -> Judgement:
    """Tell a broken candidate from one that was only trained on different images.

    `tolerated` is given for a candidate whose weights look like a round of ordinary training. If a
    step towards it keeps the loss below that, it is accepted, whatever the kernel says.
    """
    if not math.isfinite(candidate.loss):
        return Judgement("non_finite")
    value = _agreement(own, candidate)
    if candidate.loss <= own.loss:
        return Judgement("accepted", value)
    limit = tolerated if tolerated is not None and candidate.beats_guessing else -math.inf
    if candidate.loss <= limit:
        return Judgement("in_step", value)
    stepped = loss_after_step()
    if not math.isfinite(stepped):
        return Judgement("non_finite", value)
    change = loss_change(own.loss, stepped)
    if stepped <= limit:
        return Judgement("in_step", value, change)
    tau = guard.tau * (_FIRST_ROUND_ALLOWANCE if first_round else 1)
    # Disagreement counts only against a candidate that is also clearly the worse model. Otherwise
    # the fault may lie with the site's own model, or with DP noise.
    worse = loss_change(own.loss, candidate.loss) > guard.margin
    disagrees = worse and value is not None and value < tau
    if change <= guard.margin and not disagrees:
        return Judgement("accepted", value, change)
    if tolerated is not None or (candidate.beats_guessing and not disagrees):
        return Judgement("different", value, change)
    return Judgement("disagrees" if disagrees else "raises_loss", value, change)


def _agreement(own: Behaviour, candidate: Behaviour) -> float | None:
    if own.pixel_rows is None or candidate.pixel_rows is None:
        return agreement(own.image_rows, candidate.image_rows, unbiased=True)
    return agreement(own.pixel_rows, candidate.pixel_rows)


def tolerated_loss(
    own: Behaviour, shared_loss: float, guard: GuardConfig, round_: int = 1
) -> float:
    """The loss up to which a site keeps sharing. `shared_loss` is its best merged model's so far.

    Its own model is a poor yardstick, having just been fitted to the site's kind of images. Few
    validation patients are a noisy judge, so they widen the margin.

    If every merge so far was bad, so is the best of them. Hence the limit that no merge can move:
    the site gives up at most half of its lead over guessing, and later little more than a third.
    """
    margin = guard.margin * (1 + 2 / math.sqrt(own.patients))
    near_own, near_shared = (x + margin * max(x, _LOSS_FLOOR) for x in (own.loss, shared_loss))
    limit = own.loss + (1 / 3 + 1 / (6 * round_)) * (own.guessing_loss - own.loss)
    return max(near_own, min(near_shared, limit))


def loss_change(before: float, after: float) -> float:
    """The rise in loss, as a share of the earlier one."""
    return (after - before) / max(before, _LOSS_FLOOR)
