"""How the learning rate falls over a study's rounds."""

import math

_COOLDOWN_SHARE = 0.3


def rate_share(schedule: str, round_: int, rounds: int) -> float:
    """Return a round's learning rate as a share of the first round's. It never rises."""
    left = max(1, rounds - round_ + 1) / rounds
    return {
        "cooldown": min(1.0, left / _COOLDOWN_SHARE),
        "cosine": (1 - math.cos(math.pi * left)) / 2,
        "constant": 1.0,
    }[schedule]
