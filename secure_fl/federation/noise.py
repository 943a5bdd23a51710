"""A site's share of the noise in a sum. The gate adds it, and the canary audit attacks it."""

from collections.abc import Sequence

import numpy as np

from secure_fl.crypto.derive import derive
from secure_fl.privacy.randomness import integer_noise
from secure_fl.protocol.sums import Quantity, Values

LEAST_DEVIATION = 4.0
"""From here on, several sites' rounded shares add up to rounded Gaussian noise, to within 1e-60."""


def with_noise(
    quantities: Sequence[Quantity], values: Values, secret: bytes, multiplier: float
) -> Values:
    """Add noise to each quantity that has a sensitivity. One secret must never serve twice."""
    result = dict(values)
    for each in (quantity for quantity in quantities if quantity.sensitivity):
        deviation = max(multiplier * each.sensitivity, LEAST_DEVIATION)
        noise = integer_noise(derive(secret, "quantity/v1", each.name), each.length, deviation)
        # Clipping, unlike a refusal, neither adds to the sensitivity nor shows on the outside.
        limit = int(each.bound // 2)
        result[each.name] = values[each.name].astype(np.int64).clip(-limit, limit) + noise
    return result
