"""How a study's sites are grouped into cohorts, and the check that a grouping hides them."""

from collections.abc import Sequence
from itertools import islice

from secure_fl.config.cohorts import LARGEST_COHORT, LARGEST_STUDY, SMALLEST_HIDING_COHORT, Cohorts


def in_order(names: Sequence[str], size: int) -> Cohorts:
    """Cohorts of at least `size`; leftover sites enlarge the first ones."""
    count = max(1, len(names) // size)
    least, larger = divmod(len(names), count)
    remaining = iter(names)
    return tuple(tuple(islice(remaining, least + (i < larger))) for i in range(count))


def check_cohorts(
    key: str, cohorts: Cohorts, names: Sequence[str], visible: bool, testers: Sequence[str] = ()
) -> None:
    """Raise `ValueError` unless the cohorts partition the sites and hide them as promised."""
    if len(names) > LARGEST_STUDY:
        raise ValueError(
            f"sites: {len(names)} are listed, and a study holds at most {LARGEST_STUDY}. "
            "Split it into several studies"
        )
    listed = [name for cohort in cohorts for name in cohort]
    if unknown := [name for name in listed if name not in names]:
        raise ValueError(f"{key}: {unknown[0]!r} is not in `sites`. Correct the name")
    if wrong := [name for name in names if listed.count(name) != 1]:
        raise ValueError(
            f"{key}: {wrong[0]!r} is in {listed.count(wrong[0])} cohorts. Put each site in one"
        )
    sizes = [len(cohort) for cohort in cohorts[: len(cohorts) - len(testers)]]
    if not all(1 <= size <= LARGEST_COHORT for size in sizes):
        raise ValueError(f"{key}: a cohort holds 1 to {LARGEST_COHORT} sites. Regroup the sites")
    if not visible and min(sizes) < SMALLEST_HIDING_COHORT and len(names) > 1:
        raise ValueError(
            f"{key}: in a cohort of {min(sizes)}, another site can work out a site's update from "
            f"the sum. Use cohorts of {SMALLEST_HIDING_COHORT} or more sites, or set "
            "`allow_peer_visibility: true` if the sites accept that"
            + (". A `test_only` site sends nothing, so it does not count" if testers else "")
        )
