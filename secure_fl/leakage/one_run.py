"""A lower bound on epsilon from one training run (Steinke, Nasr and Jagielski, 2023)."""

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from secure_fl.config.base import Count, Fraction, NonNegative, Positive
from secure_fl.files.records import Versioned
from secure_fl.files.versions import Format

_CONFIDENCE = 0.95


class CanaryResult(Versioned):
    """The outcome of a canary audit. It concerns synthetic patients only."""

    FORMAT = Format(2)

    version: int = FORMAT.version
    claimed_epsilon: Positive
    delta: Positive
    canaries: Count
    guesses: Count
    correct: int
    confidence: Fraction
    lower_bound: NonNegative
    ceiling: NonNegative
    """The bound that guessing every canary right would have given."""
    noise_found: NonNegative | None = None
    """Under joint steps, the noise in the sum that colluding sites see, over what is promised."""
    lacks_noise: bool = False
    """Whether that is lower than chance can explain."""
    faint: "CanaryResult | None" = None
    """The outcome of a second training, on very small gradients. Release 0.1.0 had none."""

    @property
    def violated(self) -> bool:
        contradicted = self.lower_bound > self.claimed_epsilon or self.lacks_noise
        return contradicted or bool(self.faint and self.faint.violated)

    @property
    def sentence(self) -> str:
        found = (
            f"With {self.confidence:.0%} confidence epsilon is at least {self.lower_bound:.2f}; "
            f"the claim is at most {self.claimed_epsilon:.2f}."
        )
        if self.lower_bound > self.claimed_epsilon:
            return f"{found} The claim is contradicted."
        if self.lacks_noise:
            return (
                f"The sum that colluding sites see holds only {self.noise_found:.1%} of the noise "
                "that was promised. The claim is contradicted."
            )
        if self.faint and self.faint.violated:
            return f"Very small gradients are not protected. {self.faint.sentence}"
        if self.ceiling <= self.claimed_epsilon:
            return (
                f"{found} {self.canaries} canaries can show no more than {self.ceiling:.2f}, "
                "so this audit could not have contradicted the claim."
            )
        return f"{found} That is consistent with the claim, and does not prove it."


def judge(
    scores: NDArray[np.floating], included: NDArray[np.bool_], claimed: float, delta: float
) -> CanaryResult:
    """Guess "in" for the highest quarter of the scores, and "out" for the lowest."""
    canaries, side = len(scores), len(scores) // 4
    ranked = included[np.argsort(scores)]
    correct = int(ranked[-side:].sum() + (~ranked[:side]).sum())
    return CanaryResult(
        claimed_epsilon=claimed,
        delta=delta,
        canaries=canaries,
        guesses=2 * side,
        correct=correct,
        confidence=_CONFIDENCE,
        lower_bound=lower_bound(canaries, 2 * side, correct, delta),
        ceiling=lower_bound(canaries, 2 * side, 2 * side, delta),
    )


def lower_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """The largest epsilon that so many right guesses reject at 95%; 0 if they reject none."""
    rejected, kept = 0.0, 32.0
    for _ in range(40):
        middle = (rejected + kept) / 2
        if _p_value(canaries, guesses, correct, middle, delta) < 1 - _CONFIDENCE:
            rejected = middle
        else:
            kept = middle
    return rejected


def _p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    fewer = np.arange(correct + 1)
    at_least = stats.binom.sf(correct - fewer - 1, guesses, special.expit(epsilon))
    slope = ((at_least[1:] - at_least[0]) / fewer[1:]).max(initial=0.0)
    return float(at_least[0] + 2 * canaries * delta * slope)
