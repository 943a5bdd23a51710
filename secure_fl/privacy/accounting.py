"""Releases as data, and the epsilon that follows from them."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field

from secure_fl.config.base import Count, Section

ReleaseKind = Literal["gradients", "moments", "survey", "names", "results"]


class Release(Section):
    """`count` noised sums, each over a fresh Poisson sample of the patients that it concerns."""

    kind: ReleaseKind
    # No plan comes near these limits. They keep another site's ledger from overflowing an audit.
    noise_multiplier: Annotated[float, Field(ge=1e-30, le=1e30)]
    """The noise's standard deviation, over the most that one patient can move the sum."""
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    count: Annotated[Count, Field(le=10**9)]
    patients: Literal["training", "test", "all"] = "training"
    """A site's split never moves a patient. A site that only tests has none, and charges `all`."""
    shares: Annotated[Count, Field(le=1024)] = 1
    """How many sites' equal shares make up that noise. This site added one of them."""

    @property
    def own_noise(self) -> float:
        """The multiplier of this site's share alone."""
        return self.noise_multiplier / math.sqrt(self.shares)


def epsilon(
    releases: Iterable[Release], delta: float, *, loose: bool = False, alone: bool = False
) -> float:
    """Return an upper bound on the epsilon of `releases`, for adding or removing any one patient.

    With `alone`, only this site's own share of the noise counts, as if all others were against it.
    The `loose` bound is the Renyi one, which no version of the accountant has exceeded.
    """
    groups: dict[str, Counter[tuple[float, float]]] = {"training": Counter(), "test": Counter()}
    for release in releases:
        noise = release.own_noise if alone else release.noise_multiplier
        for group in groups if release.patients == "all" else (release.patients,):
            groups[group][noise, release.sample_rate] += release.count
    histories = (tuple(sorted((*key, n) for key, n in each.items())) for each in groups.values())
    return max((_epsilon(history, delta, loose) for history in histories if history), default=0.0)


@lru_cache(maxsize=4096)
def _epsilon(history: tuple[tuple[float, float, int], ...], delta: float, loose: bool) -> float:
    # Imported here, so that reading a ledger does not load scipy.
    from secure_fl.privacy.prv import renyi_bound, upper_bound

    return (renyi_bound if loose else upper_bound)(history, delta)
