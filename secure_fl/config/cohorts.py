"""The limits of cohorts, and the place of the sites that only test."""

from collections.abc import Sequence

Cohorts = tuple[tuple[str, ...], ...]

SMALLEST_HIDING_COHORT = 3
LARGEST_COHORT = 64
LARGEST_STUDY = 512
"""The vote adds one ciphertext from every site. Up to here, their noise cannot spoil the sum."""


def apart(cohorts: Cohorts, testers: Sequence[str]) -> Cohorts:
    """Take the sites that only test out of their cohorts, and give each its own at the end."""
    mixed = (cohort for cohort in cohorts if not cohort or set(cohort) - set(testers))
    rest = tuple(tuple(name for name in cohort if name not in testers) for cohort in mixed)
    return rest + tuple((name,) for name in testers)
