"""The one model that every site exports alike: the mean of the sums that most sites accepted.

A site computes it from sums that it has verified and from its peers' signed decisions, so nothing
new leaves any site. It is that of the last round in which some sum had such a majority.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Refusal
from secure_fl.federation.steps import Endorsed
from secure_fl.merge.means import average
from secure_fl.protocol.decisions import Decision
from secure_fl.protocol.session import Session
from secure_fl.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from secure_fl.update import Source, Vector

FILE_NAME = "global.safetensors"


class GlobalModel:
    def __init__(self, config: StudyConfig, folder: Path) -> None:
        self._config, self._path = config, folder / FILE_NAME
        self.wanted = config.global_model
        self._round, self._means = 0, dict[int, Source]()
        self.endorsed: Endorsed | None = None
        """The sums that the stored model was made from."""
        if self._path.exists():
            stored = read_checkpoint(self._path)
            self.endorsed = Endorsed(round=stored.round, cohorts=stored.values["cohorts"])

    def hold(self, session: Session, round_: int, sources: Sequence[Source]) -> None:
        """Keep the round's means, each over all its members, until the decisions come."""
        if not self.wanted:
            return
        self._round = round_
        self._means = {each.cohort: each for each in sources if each.cohort != session.cohort}
        if own := session.own_cohort_mean(round_):
            self._means[own.cohort] = own

    def endorse(self, round_: int, decisions: Iterable[Decision]) -> None:
        """Store the round's model, if some sum has a majority and this site holds all that do."""
        if not self.wanted:
            raise Refusal("protocol", "The study has no global model.")
        means, self._means = self._means, {}
        by_site = {each.site: each for each in decisions if each.round == round_}
        cohorts = _accepted_by_most(self._config, by_site)
        if round_ != self._round or not cohorts or not means.keys() >= set(cohorts):
            return
        chosen = [means[cohort] for cohort in cohorts]
        weights = average([each.mean.weights for each in chosen], [each.sites for each in chosen])
        write_checkpoint(self._path, Checkpoint(round_, {"weights": weights}, {"cohorts": cohorts}))
        self.endorsed = Endorsed(round=round_, cohorts=cohorts)

    def weights(self) -> Vector:
        """The stored model, as its difference from the initial weights."""
        return read_checkpoint(self._path).arrays["weights"]


def _accepted_by_most(config: StudyConfig, decisions: Mapping[str, Decision]) -> tuple[int, ...]:
    """Silence counts against a sum, so a coordinator gains nothing by withholding decisions."""
    cohorts = config.summed_cohorts
    judges = [site for members in cohorts for site in members]

    def accepts(site: str, cohort: int) -> bool:
        # Nobody screens their own update.
        alone = cohorts[cohort] == (site,)
        return alone or (site in decisions and decisions[site].accepted.get(cohort, False))

    votes = (sum(accepts(site, cohort) for site in judges) for cohort in range(len(cohorts)))
    return tuple(cohort for cohort, count in enumerate(votes) if 2 * count > len(judges))
