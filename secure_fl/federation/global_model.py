"""Which sums make the one model that every site exports alike: those that most sites accepted.

A site goes by sums that it has verified and by its peers' signatures, so nothing new leaves it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from secure_fl.config.agreed import Study
from secure_fl.protocol.decisions import Decision
from secure_fl.protocol.position import Position
from secure_fl.storage.place import Endorsed


def accepted_by_most(config: Study, decisions: Mapping[str, Decision]) -> tuple[int, ...]:
    """Silence counts against a sum, so a coordinator gains nothing by withholding decisions."""
    cohorts = config.summed_cohorts
    judges = [site for members in cohorts for site in members]

    def accepts(site: str, cohort: int) -> bool:
        # Nobody screens their own update.
        alone = cohorts[cohort] == (site,)
        return alone or (site in decisions and decisions[site].accepted.get(cohort, False))

    votes = (sum(accepts(site, cohort) for site in judges) for cohort in range(len(cohorts)))
    return tuple(cohort for cohort, count in enumerate(votes) if 2 * count > len(judges))


def newest_global(config: Study, positions: Iterable[Position]) -> Endorsed | None:
    """The newest global model that at least two sites hold. One site's word may be false."""
    claims = Counter(each.endorsed for each in positions if each.endorsed)
    needed = min(2, sum(site.trains for site in config.sites))
    held = (claim for claim, sites in claims.items() if sites >= needed)
    newest = max(held, key=lambda claim: (claim[0], claims[claim], claim), default=None)
    return Endorsed(round=newest[0], cohorts=newest[1:]) if newest else None
