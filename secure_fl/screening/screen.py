"""The rules that accept or reject a candidate, given how it behaves on validation data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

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
    image_rows: Rows
    """The head's input, averaged over positions: one row an image."""
    pixel_rows: Rows | None
    """The head's input at a fixed sample of positions; None for classification."""


@dataclass(frozen=True)
class Verdict:
    reason: str
    agreement: float | None = None
    loss_change: float | None = None

    @property
    def accepted(self) -> bool:
        return self.reason in ("accepted", "unscreened")


def ntk(own: Behaviour, candidate: Behaviour, guard: GuardConfig) -> Verdict:
    """LIGHTYEAR as published: one kernel row an image, and nothing else."""
    value = agreement(own.image_rows, candidate.image_rows)
    if value is None:
        return Verdict("unscreened")
    return Verdict("accepted" if value >= guard.tau else "disagrees", value)


def guarded(
    own: Behaviour,
    candidate: Behaviour,
    loss_after_step: Callable[[], float],
    guard: GuardConfig,
    *,
    first_round: bool,
    noised: bool,
) -> Verdict:
    """The kernel test on finer rows, then a loss test, which also sees the head."""
    if not math.isfinite(candidate.loss):
        return Verdict("non_finite")
    if own.pixel_rows is None or candidate.pixel_rows is None:
        value = agreement(own.image_rows, candidate.image_rows, unbiased=True)
    else:
        value = agreement(own.pixel_rows, candidate.pixel_rows)
    tau = guard.tau * (_FIRST_ROUND_ALLOWANCE if first_round else 1)
    # DP noise alone sets honest models apart, and a site that rejects them drifts further still.
    excused = noised and loss_change(own.loss, candidate.loss) <= guard.margin
    if value is not None and value < tau and not excused:
        return Verdict("disagrees", value)
    change = loss_change(own.loss, loss_after_step())
    if not math.isfinite(change):
        return Verdict("non_finite", value)
    return Verdict("accepted" if change <= guard.margin else "raises_loss", value, change)


def loss_change(before: float, after: float) -> float:
    """The rise in loss, as a share of the earlier one."""
    return (after - before) / max(before, _LOSS_FLOOR)
