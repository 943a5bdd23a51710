"""Who is in a study, and in which cohort."""

import re
from collections.abc import Mapping, Sequence

from secure_fl.config.cohorts import LARGEST_COHORT, LARGEST_STUDY
from secure_fl.crypto.derive import digest, frame
from secure_fl.crypto.identity import PublicKey

SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")


class Roster:
    """What a site pins. Sites are ordered cohort by cohort, however `keys` is ordered.

    With `allows_absence`, a cohort's sum covers those of its sites that are in the epoch.
    """

    def __init__(
        self,
        keys: Mapping[str, PublicKey],
        cohorts: Sequence[Sequence[str]],
        allows_absence: bool = False,
    ) -> None:
        self.allows_absence = allows_absence
        self.cohorts = tuple(tuple(cohort) for cohort in cohorts)
        self.sites = tuple(site for cohort in self.cohorts for site in cohort)
        _check_sizes(self.cohorts)
        _check_keys(keys, self.sites)
        self.keys: Mapping[str, PublicKey] = {site: keys[site] for site in self.sites}
        entries = (
            frame("roster-entry/v1", index, site, keys[site].raw)
            for index, cohort in enumerate(self.cohorts)
            for site in cohort
        )
        self.digest = digest("roster/v1", *entries)

    def cohort_of(self, site: str) -> int:
        return [site in cohort for cohort in self.cohorts].index(True)

    def members(self, cohort: int | None) -> tuple[str, ...]:
        """The sites of a cohort. None stands for the whole study."""
        return self.sites if cohort is None else self.cohorts[cohort]


def _check_sizes(cohorts: Sequence[Sequence[str]]) -> None:
    if not all(1 <= len(cohort) <= LARGEST_COHORT for cohort in cohorts):
        raise ValueError(f"a cohort holds 1 to {LARGEST_COHORT} sites. Regroup the sites")
    if not 1 <= sum(map(len, cohorts)) <= LARGEST_STUDY:
        raise ValueError(f"a study holds 1 to {LARGEST_STUDY} sites. Change the list of sites")


def _check_keys(keys: Mapping[str, PublicKey], sites: Sequence[str]) -> None:
    owners: dict[PublicKey, str] = {}
    for site in (*sites, *keys):
        if not SITE_NAME.fullmatch(site):
            raise ValueError(f"{site!r} is not a site name. Use letters, digits, `-` and `_`")
        if sites.count(site) != 1:
            raise ValueError(f"{site!r} is in {sites.count(site)} cohorts. Put each site in one")
        if site not in keys:
            raise ValueError(f"{site!r} has no public key. Add it to the roster")
        if (owner := owners.setdefault(keys[site], site)) != site:
            raise ValueError(f"{owner!r} and {site!r} have the same key. Give each its own")
