"""One method on one seed and scenario: its learners, and what is measured of them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData, Split
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.evaluation.images import ClassificationEvaluation, MultilabelEvaluation
from secure_fl.evaluation.scores import Untested
from secure_fl.lab.comparison.results import SiteScore, SplitName, Tally
from secure_fl.simulation.faults import fires
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.tasks.table import task_of
from secure_fl.training.learner import Learner
from secure_fl.training.private import trial_privacy
from secure_fl.update import Update

NO_SAMPLES = Split((), ())
SERVER = "(server)"

Exchange = Callable[[int, Mapping[str, Update]], object]
"""What a method does with a round's updates, once every site has trained."""


def play(
    learners: Mapping[str, Learner],
    rounds: range,
    exchange: Exchange = lambda *_: None,
    withholding: Collection[str] = (),
) -> None:
    """The round loop of every method in the clear. `withholding` sites send no undone update."""
    for round_ in rounds:
        trained = {name: each.train(round_) for name, each in learners.items()}
        sent = (name for name in trained if not (trained[name].rollback and name in withholding))
        exchange(round_, {name: trained[name].update for name in sent})


def with_training(config: StudyConfig, **changes: object) -> StudyConfig:
    return config.model_copy(update={"training": config.training.model_copy(update=changes)})


@dataclass(eq=False)
class Trial:
    """One run of a method. When it ends, `cleanup` is unwound and `scratch` is deleted."""

    config: StudyConfig
    data: Mapping[str, SiteData]
    split: SplitName
    device: str
    scratch: Path
    cleanup: ExitStack
    scores: dict[str, SiteScore] = field(default_factory=dict)
    screening_share: float | None = None
    _counts: Counter[tuple[str, tuple[str, ...], bool, bool, bool]] = field(default_factory=Counter)

    @property
    def rounds(self) -> range:
        return range(1, self.config.rounds + 1)

    @property
    def honest(self) -> list[SiteConfig]:
        return [site for site in self.config.sites if site.fault is None]

    @property
    def faulty(self) -> int:
        return len(self.config.sites) - len(self.honest)

    def images(self, site: str) -> int:
        return len(self.data[site].train.samples)

    def learner(self, site: SiteConfig) -> Learner:
        """The product's learner, as a site would have it."""
        return self._learner(self.config, site, self.data[site.name], self_check=True)

    def plain_learner(self, site: SiteConfig, **training: object) -> Learner:
        """A learner without validation data or self-check, as the baselines' papers have none."""
        data = replace(self.data[site.name], val=NO_SAMPLES)
        return self._learner(with_training(self.config, **training), site, data, self_check=False)

    def plain_learners(self, **training: object) -> dict[str, Learner]:
        return {site.name: self.plain_learner(site, **training) for site in self.config.sites}

    def _learner(
        self, config: StudyConfig, site: SiteConfig, data: SiteData, *, self_check: bool
    ) -> Learner:
        privacy = trial_privacy(config, site, data, self.cleanup)
        return FaultyLearner(
            config, site, data, device=self.device, privacy=privacy, self_check=self_check
        )

    def score(self, name: str, learner: Learner) -> None:
        """Tailor an honest site's model, if its method does that, and evaluate it."""
        if self.config.site(name).fault:
            return
        task = task_of(self.config, self.config.site(name))
        learner.tailor()
        found = evaluate(learner.network, task, self.data[name], self.split)
        if isinstance(found, Untested):
            return
        if isinstance(found, MultilabelEvaluation):
            self.scores[name] = SiteScore(auc=found.score)
            return
        if not isinstance(found, ClassificationEvaluation):
            self.scores[name] = SiteScore(dice=found.score)
            return
        confusion = np.zeros((len(found.classes),) * 2, np.int64)
        for image in found.images:
            confusion[image.label, np.argmax(image.probabilities)] += 1
        self.scores[name] = SiteScore(confusion=tuple(map(tuple, confusion.tolist())))

    def score_all(self, learners: Mapping[str, Learner]) -> None:
        for name, learner in learners.items():
            self.score(name, learner)

    def decided(self, round_: int, judge: str, candidate: Sequence[str], accepted: bool) -> None:
        """Count an honest judge's decision on the mean of the sites `candidate`."""
        config = self.config
        fired = {fires(config, config.site(name), round_) for name in candidate} - {None}
        # After `nan` a site sends its last good model, which is neither right nor wrong to accept.
        if fired != {"nan"} and (judge == SERVER or config.site(judge).fault is None):
            self._counts[judge, tuple(candidate), bool(fired), round_ == 1, bool(accepted)] += 1

    def tallies(self) -> tuple[Tally, ...]:
        return tuple(
            Tally(
                judge=judge,
                candidate=candidate,
                faulty=faulty,
                first_round=first,
                accepted=self._counts[judge, candidate, faulty, first, True],
                rejected=self._counts[judge, candidate, faulty, first, False],
            )
            for judge, candidate, faulty, first in sorted({key[:4] for key in self._counts})
        )
