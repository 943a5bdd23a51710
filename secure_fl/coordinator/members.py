"""Choosing whose uploads a cohort's sum covers. Each site checks the choice for itself."""

from collections.abc import Collection, Mapping, Sequence

from secure_fl.federation.messages import Attendance

_FAILURES_BEFORE_REST = 2
_ROUNDS_OF_REST = 3


def choose_members(
    cohort: Sequence[str], able: Collection[str], said: Mapping[str, Attendance]
) -> tuple[str, ...]:
    """Choose members from `able` that each of them accepts. Empty if no sum is possible.

    `said` lists last the site that has come furthest.
    """
    members = tuple(site for site in cohort if site in able and site in said)
    if not members:
        return ()
    last = next(said[site] for site in reversed([*said]) if site in members).members
    if min(said[site].changes_left for site in members) < 1:
        members = last if set(last) <= set(members) else ()
    return members if all(len(members) >= said[site].fewest for site in members) else ()


class Rests:
    """Under `absence: continue`, a site that keeps failing in mid-round sits some rounds out."""

    def __init__(self) -> None:
        self._failures: dict[str, int] = {}
        self._until: dict[str, int] = {}

    def failed(self, site: str, round_: int) -> None:
        self._failures[site] = self._failures.get(site, 0) + 1
        if self._failures[site] >= _FAILURES_BEFORE_REST:
            self._until[site] = round_ + _ROUNDS_OF_REST

    def merged(self, site: str) -> None:
        self._failures.pop(site, None)
        self._until.pop(site, None)

    def resting(self, site: str, round_: int, changes_left: int) -> bool:
        """Whether it still sits out. It returns only if it could then be dropped once more."""
        return site in self._until and (round_ <= self._until[site] or changes_left < 2)
