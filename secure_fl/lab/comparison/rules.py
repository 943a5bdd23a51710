"""Published aggregation rules, on whole models in the clear: one row a site.

They were checked against code only. Distances are over the shared parameters.
- Median: Yin et al., 2018; coordinate-wise.
- Krum: Blanchard et al., 2017; epfml/byzantine-robust-decentralized-optimizer. `f` is lowered
  until 2f + 2 < n.
- AFA: Muñoz-González et al., 2019; MMLL's AFAAveraging. Weighted by images.
- ASMR: Konstantin et al., 2025; MECLabTUDA/ASMR. Weighted by images. It always drops at least one
  of three or more.
- CFL: Sattler et al., 2020; not confirmed. Of equal clusters the first site's stays.
  `threshold=1,lasting=false` splits afresh in each round, as MECLabTUDA/LIGHTYEAR does.
- BALANCE: Fang et al., 2024; MECLabTUDA/LIGHTYEAR, which divides the peers' share by one more than
  their number. Every site hears every other.
- SCCLIP: He et al., 2022; Krum's repository, which fixes `f` at 1. Every site hears every other,
  and local training replaces their momentum step.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from secure_fl.lab.comparison.methods import Afa, Asmr, Balance, Cfl, Krum

Floats = NDArray[np.float64]
Chosen = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Models:
    """What the sites sent in one round."""

    rows: Floats
    sites: tuple[str, ...]
    images: Floats
    previous: Floats
    """The global model that they all started the round from."""

    def directions(self, angles: str) -> Floats:
        return self.rows if angles == "models" else self.rows - self.previous


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30))


def _cosines(rows: Floats) -> Floats:
    unit = _unit(rows)
    return unit @ unit.T


def _distances(rows: Floats, own: Floats) -> Floats:
    return np.asarray(np.linalg.norm(rows - own, axis=1))


def krum(rows: Floats, options: Krum, faulty: int) -> Chosen:
    """The `m` models with the least squared distance to their n - f - 2 nearest others."""
    count = len(rows)
    # The rule is defined for 2f + 2 < n.
    assumed = max(0, min(faulty if options.f is None else options.f, (count - 3) // 2))
    neighbours = max(1, count - assumed - 2)
    scores = [np.sort(_distances(rows, row) ** 2)[1 : neighbours + 1].sum() for row in rows]
    return np.isin(np.arange(count), np.argsort(scores, kind="stable")[: options.m])


def asmr(models: Models, options: Asmr) -> Chosen:
    """Keep the models above the widest gap in density (1 / mean cosine distance to the rest)."""
    count = len(models.rows)
    if count < 3:
        return np.ones(count, np.bool_)
    distance = (1 - _cosines(models.directions(options.angles))).sum(axis=1) / (count - 1)
    density = 1 / np.maximum(distance, 1e-12)
    ordered = np.sort(density)
    return np.asarray(density >= ordered[np.diff(ordered).argmax() + 1])


class AdaptiveAveraging:
    """AFA: drops outliers by their angle to the mean, and learns whom to trust and to block."""

    def __init__(self, options: Afa) -> None:
        self._options = options
        self._good: Counter[str] = Counter()
        self._bad: Counter[str] = Counter()

    def weights(self, models: Models) -> Floats:
        """Each model's weight in the mean; zero if it is dropped."""
        options = self._options
        alpha = options.prior + np.array([self._good[site] for site in models.sites])
        beta = options.prior + np.array([self._bad[site] for site in models.sites])
        heard = betainc(alpha, beta, 0.5) <= options.delta
        if not heard.any():
            return np.zeros(len(heard))
        weights = models.images * alpha / (alpha + beta)
        kept = self._inliers(models.directions(options.angles), weights, heard)
        self._good.update(np.array(models.sites)[kept].tolist())
        self._bad.update(np.array(models.sites)[heard & ~kept].tolist())
        return np.asarray(weights * kept)

    def _inliers(self, rows: Floats, weights: Floats, kept: Chosen) -> Chosen:
        xi = self._options.xi
        while True:
            similarity = _unit(rows) @ _unit((weights * kept) @ rows)
            among = similarity[kept]
            side = -1 if among.mean() < np.median(among) else 1
            outliers = kept & (side * (similarity - np.median(among)) > xi * among.std() + 1e-12)
            if not outliers.any():
                return kept
            kept, xi = kept & ~outliers, xi + self._options.xi_step


class Clustering:
    """CFL: when the updates fall into two clusters that share no direction, keeps the larger."""

    def __init__(self, options: Cfl) -> None:
        self._options = options
        self._expelled: set[str] = set()

    def choose(self, models: Models) -> Chosen:
        kept = np.array([site not in self._expelled for site in models.sites])
        if kept.sum() < 2:
            return kept
        first, across = bipartition(_cosines(models.directions("updates")[kept]))
        if across < self._options.threshold:
            kept[kept.copy()] = first if 2 * first.sum() >= len(first) else ~first
        if self._options.lasting:
            self._expelled.update(np.array(models.sites)[~kept].tolist())
        return kept


def bipartition(similarity: Floats) -> tuple[Chosen, float]:
    """The split whose greatest similarity across is least: row 0's side, and that similarity."""
    cluster = np.arange(len(similarity))
    while True:
        across = np.where(cluster[:, None] != cluster, similarity, -np.inf)
        if len(set(cluster)) == 2:
            return cluster == cluster[0], float(across.max())
        one, other = np.unravel_index(across.argmax(), across.shape)
        cluster[cluster == cluster[one]] = cluster[other]


def balance(own: Floats, peers: Floats, options: Balance, progress: float) -> tuple[Floats, Chosen]:
    """Mixes in the peers within a radius that shrinks as `progress` goes from 0 to 1."""
    radius = options.gamma * math.exp(-options.kappa * progress) * np.linalg.norm(own)
    near = _distances(peers, own) <= radius
    if not near.any():
        return own, near
    return options.alpha * own + (1 - options.alpha) * peers[near].mean(axis=0), near


def self_centred_clipping(own: Floats, peers: Floats, tau: float | None, faulty: int) -> Floats:
    """Gossip with equal weights, each peer's difference clipped to `tau`.

    Without `tau`, the radius reaches all peers but the `faulty` farthest.
    """
    distances = _distances(peers, own)
    radius = tau or np.sort([0.0, *distances])[max(0, len(peers) - faulty)]
    shrink = np.minimum(1, radius / np.maximum(distances, 1e-30))
    return np.asarray(own + shrink @ (peers - own) / (len(peers) + 1))
