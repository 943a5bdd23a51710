"""Membership inference: how well scores tell training patients from test patients."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy import optimize, stats

from secure_fl.config.base import Fraction, Section
from secure_fl.errors import InputError
from secure_fl.files.records import Versioned, read_record
from secure_fl.files.versions import Fields, Format
from secure_fl.storage.site_state import LEAKAGE_FILE

Floats = NDArray[np.float64]
Verdict = Literal["leakage_found", "none_found", "not_ruled_out", "too_few_patients"]

_SIGNIFICANCE = 0.01
_Z = 1.959964
_LOW_RATES = (0.01, 0.1)
# An attack that cannot rule out this AUC has shown nothing.
_SERIOUS_AUC = 0.7
_FEWEST_TO_FIND_NONE = 10


class Estimate(Section):
    """A share, with its 95% interval."""

    value: Fraction
    low: Fraction
    high: Fraction


class AttackRate(Section):
    """The attack at the threshold that wrongly names at most `target` of the test patients."""

    target: Fraction
    fpr: Estimate
    tpr: Estimate


class Attack(Section):
    """The outcome of attacking one model."""

    verdict: Verdict
    auc: Estimate | None = None
    p_value: Fraction | None = None
    roc: tuple[tuple[Fraction, Fraction], ...] = ()
    """False-positive and true-positive rates."""
    low_fpr: tuple[AttackRate, ...] = ()
    """Only rates that there are enough test patients to measure."""

    @model_validator(mode="after")
    def _has_its_figure(self) -> Self:
        if self.auc is None and self.verdict != "too_few_patients":
            raise ValueError("a verdict needs its AUC")
        return self

    def without_dp(self) -> Self:
        """Nothing but DP limits a stronger attack, so without it no failed attack clears a site."""
        cleared = self.verdict == "none_found"
        return self.model_copy(update={"verdict": "not_ruled_out"}) if cleared else self


def _from_last_mean(fields: Fields) -> Fields:
    """Format 1 attacked only the last round's mean. That counts if it found leakage."""
    if not (seen := fields["peers_saw"]):
        return fields | {"rounds": 0}
    if seen["verdict"] == "leakage_found":
        return fields | {"rounds": 1}
    return fields | {"rounds": None, "peers_saw": None}


class Leakage(Versioned):
    """One site's measured leakage. It names no patient, but it is not a DP output."""

    FORMAT = Format(2, {1: _from_last_mean}, InputError, "Delete it, and audit again")

    version: int = FORMAT.version
    members: Annotated[int, Field(ge=0)]
    non_members: Annotated[int, Field(ge=0)]
    reference_patients: Annotated[int, Field(ge=0)]
    """The validation patients on whom the reference model was trained."""
    own: Attack
    peers_saw: Attack | None
    """On the steps that a peer saw; None if no round was attacked."""
    rounds: Annotated[int, Field(ge=0)] | None
    """How many were. It is 0 if no peer saw any, and None if the site has no record of them."""
    control: Attack
    """On the reference model. It saw neither group, so a finding means that the groups differ."""

    def without_dp(self) -> Self:
        attacks = {name: each.without_dp() for name, each in self if isinstance(each, Attack)}
        return self.model_copy(update=attacks)


def calibrated_scores(losses: Floats, reference: Floats) -> Floats:
    """Score each patient by how far their log loss is below what the reference model predicts.

    The fit is blind to who is a member, so it cannot manufacture a difference.
    """
    target, difficulty = log_losses(losses), log_losses(reference)
    if len(target) < 3 or np.ptp(difficulty) < 1e-9:
        return -target
    difficulty = difficulty - difficulty.mean()
    slope = max(0.0, float(difficulty @ (target - target.mean()) / (difficulty @ difficulty)))
    return np.asarray(slope * difficulty - target)


def log_losses(losses: Floats) -> Floats:
    return np.asarray(np.log(np.nan_to_num(losses, nan=1e30).clip(1e-12, 1e30)))


def attack(members: Floats, others: Floats) -> Attack:
    """Judge scores, one a patient, that should be higher for members."""
    if not len(members) or not len(others):
        return Attack(verdict="too_few_patients")
    ranks = stats.mannwhitneyu(members, others, alternative="greater")
    auc = _auc_interval(float(ranks.statistic) / len(members) / len(others), members, others)
    # Two chances, each at half the level: most members score higher, or a few stand far out.
    p_ranks = float(np.nan_to_num(ranks.pvalue, nan=1.0))
    p_value = min(1.0, 2 * min(p_ranks, _p_of_outliers(members, others)))
    telling = auc.high < _SERIOUS_AUC and min(len(members), len(others)) >= _FEWEST_TO_FIND_NONE
    verdict: Verdict = "none_found" if telling else "too_few_patients"
    return Attack(
        verdict="leakage_found" if p_value <= _SIGNIFICANCE else verdict,
        auc=auc,
        p_value=p_value,
        roc=_roc(members, others),
        low_fpr=tuple(_rate(members, others, r) for r in _LOW_RATES if r * len(others) >= 1),
    )


def read_leakage(folder: Path) -> Leakage | None:
    """The result kept in a site's folder, or None if leakage has not been measured there."""
    path = folder / LEAKAGE_FILE
    return read_record(path, Leakage) if path.exists() else None


def _p_of_outliers(members: Floats, others: Floats) -> float:
    """Return the probability that chance alone gives members so many of the highest scores."""
    top = int((members > others.max()).sum())
    return math.comb(len(members), top) / math.comb(len(members) + len(others), top)


def _auc_interval(auc: float, members: Floats, others: Floats) -> Estimate:
    """A score interval on the Hanley-McNeil variance, which stays wide at an AUC of 0 or 1."""
    m, n = len(members), len(others)

    def excess(true: float) -> float:
        spread = 1 + ((m + n) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(auc - true) - _Z * math.sqrt(true * (1 - true) * spread / (m * n))

    inside = min(max(auc, 1e-9), 1 - 1e-9)
    low = optimize.brentq(excess, 0, inside) if auc > 0 else 0.0
    high = optimize.brentq(excess, inside, 1) if auc < 1 else 1.0
    return Estimate(value=auc, low=low, high=high)


def _roc(members: Floats, others: Floats) -> tuple[tuple[float, float], ...]:
    thresholds = np.unique(np.concatenate([members, others]))[::-1]
    points = [(float((others >= t).mean()), float((members >= t).mean())) for t in thresholds]
    return ((0.0, 0.0), *points)


def _rate(members: Floats, others: Floats, target: float) -> AttackRate:
    threshold = np.sort(others)[::-1][int(target * len(others))]
    return AttackRate(
        target=target, fpr=_share(others > threshold), tpr=_share(members > threshold)
    )


def _share(hits: NDArray[np.bool_]) -> Estimate:
    low, high = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="exact")
    return Estimate(value=float(hits.mean()), low=low, high=high)
