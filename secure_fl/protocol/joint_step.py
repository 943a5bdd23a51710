"""What the sum of a joint step holds."""

from secure_fl.config.agreed import Study
from secure_fl.protocol.sums import Quantity, widest


def step_quantities(config: Study, weights: int) -> tuple[Quantity, ...]:
    """The clipped gradients with their count. No patient shapes the rest: a sketch of the site's
    model, how many gradients have never reached it, and the variance of its noise."""
    bound = widest(max(map(len, config.summed_cohorts)))
    return (
        Quantity("gradient", weights + 1, bound, exact=True, sensitivity=2**18),
        Quantity("sketch", 64, bound, exact=True),
        Quantity("missed", 1, bound, exact=True),
        Quantity("variance", 1, bound, exact=True),
    )
