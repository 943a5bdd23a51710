"""What a learner tells its own site. Of all this, only `Screened.accepted` may leave it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from secure_fl.screening.doubts import Doubt
from secure_fl.update import Update


@dataclass(frozen=True)
class Trained:
    """The outcome of a round's local training and self-check."""

    update: Update
    loss: float | None
    """Mean training loss; None under DP, or when it was not finite."""
    validation_loss: float | None
    rollback: str | None
    """`non_finite`, `out_of_range`, `worse` or `unmoved` if the training was undone."""


@dataclass(frozen=True)
class Screened:
    """What a site made of one cohort's mean."""

    cohort: int
    accepted: bool
    reason: str
    """Accepted: `accepted`, `in_step` or `unscreened`. Sound, but no help at this site:
    `different` or `merge_worse`. Probably broken: `non_finite`, `disagrees` or `raises_loss`.
    Under DP, accepted: `caught_up`. Rejected: `other_model`, `too_large` or `too_far`."""
    agreement: float | None = None
    loss_change: float | None = None


@dataclass(frozen=True)
class Merged:
    """The outcome of screening and merging. One decision for each source, in their order."""

    decisions: tuple[Screened, ...]
    validation_loss: float | None
    validation_score: float | None
    """Dice or accuracy on the validation patients, 0 to 1."""
    temperature: float | None = None
    rejecting: int = 0
    """For how many rounds running the site has rejected every sum that it was offered."""
    doubt: Doubt | None = None
    """Set in the round in which the site concludes that it is at fault itself."""
    opinion_seconds: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class LearnerState:
    """All that a learner needs to go on after a restart. Holds no frozen weight."""

    arrays: dict[str, NDArray[Any]]
    values: dict[str, Any]
    """Fit for JSON."""
