"""95% intervals, from a mean and its standard error."""

import math

from scipy.special import expit, logit, stdtrit

from secure_fl.results.sums import Estimate

Z = 1.959964

Ends = tuple[float, float]


def of_mean(estimate: Estimate, low: float = 0.0, high: float = 1.0) -> Ends:
    half = float(stdtrit(max(estimate.patients - 1, 1), 0.975)) * estimate.error
    return within(estimate.mean - half, low, high), within(estimate.mean + half, low, high)


def of_share(estimate: Estimate) -> Ends:
    """Wilson's, for as many independent images as would give this error."""
    share, count = within(estimate.mean), float(estimate.patients)
    if estimate.error and 0 < share < 1:
        count = share * (1 - share) / estimate.error**2
    centre = share + Z**2 / (2 * count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return within((centre - half) / scale), within((centre + half) / scale)


def of_auc(estimate: Estimate) -> Ends:
    """On the logit scale. A perfect AUC has no spread, and gets Wilson's for the rarer side."""
    auc = estimate.mean
    if not (estimate.error and 0 < auc < 1):
        return of_share(estimate)
    half = Z * estimate.error / (auc * (1 - auc))
    return within(float(expit(logit(auc) - half))), within(float(expit(logit(auc) + half)))


def within(value: float, low: float = 0.0, high: float = 1.0) -> float:
    return round(min(max(value, low), high), 6)
