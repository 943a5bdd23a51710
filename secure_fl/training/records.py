"""What a learner tells its own site. Of all this, only `Decision.accepted` may leave it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from secure_fl.update import Update


@dataclass(frozen=True)
class Trained:
    """The outcome of a round's local training and self-check."""

    update: Update
    loss: float | None
    """Mean training loss; None under DP, or when it was not finite."""
    validation_loss: float | None
    rollback: str | None
    """`non_finite`, `out_of_range` or `worse` when the update is the last merged model's."""


@dataclass(frozen=True)
class Decision:
    """A site's verdict on one cohort's mean."""

    cohort: int
    accepted: bool
    reason: str
    """`accepted`, `unscreened`, `non_finite`, `disagrees`, `raises_loss` or `merge_worse`."""
    agreement: float | None = None
    loss_change: float | None = None


@dataclass(frozen=True)
class Merged:
    """The outcome of screening and merging. One decision for each source, in their order."""

    decisions: tuple[Decision, ...]
    validation_loss: float | None
    validation_score: float | None
    """Dice or accuracy on the validation patients, 0 to 1."""
    temperature: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class LearnerState:
    """All that a learner needs to go on after a restart. Holds no frozen weight."""

    arrays: dict[str, NDArray[Any]]
    values: dict[str, Any]
    """Fit for JSON."""
