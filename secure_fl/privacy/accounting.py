"""Releases as data, and the epsilon that follows from them."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field

from secure_fl.config.base import Count, Section

ReleaseKind = Literal["gradients", "moments"]


class Release(Section):
    """`count` noised sums, each over a fresh Poisson sample of the training patients."""

    kind: ReleaseKind
    # No plan comes near these limits. They keep another site's ledger from overflowing an audit.
    noise_multiplier: Annotated[float, Field(ge=1e-30, le=1e30)]
    """The noise's standard deviation, over the most that one patient can move the sum."""
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    count: Annotated[Count, Field(le=10**9)]


def epsilon(releases: Iterable[Release], delta: float, *, loose: bool = False) -> float:
    """Return an upper bound on the epsilon of `releases`, for adding or removing one patient.

    The `loose` bound is the Renyi one, which no version of the accountant has exceeded.
    """
    counts: Counter[tuple[float, float]] = Counter()
    for release in releases:
        counts[release.noise_multiplier, release.sample_rate] += release.count
    history = tuple(sorted((noise, rate, count) for (noise, rate), count in counts.items()))
    return _epsilon(history, delta, loose) if history else 0.0


@lru_cache(maxsize=4096)
def _epsilon(history: tuple[tuple[float, float, int], ...], delta: float, loose: bool) -> float:
    # Imported here, so that reading a ledger does not load scipy.
    from secure_fl.privacy.prv import renyi_bound, upper_bound

    return (renyi_bound if loose else upper_bound)(history, delta)
