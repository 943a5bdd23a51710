"""The product's own training in a comparison: encrypted as ever, or with its sums in the clear."""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secure_fl.config.cohorts import Cohorts
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.errors import RunError
from secure_fl.evaluation.scores import Evaluation, Untested
from secure_fl.federation.problem import PROBLEM
from secure_fl.federation.progress import Event, RoundFinished, RoundStarted
from secure_fl.lab.comparison.trial import Trial, play
from secure_fl.simulation.faulty_joint import FaultyJointLearner
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.simulation.hosts import simulated_host
from secure_fl.simulation.in_process import InProcess
from secure_fl.simulation.job import SimulatedJob
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.run_state import SITES
from secure_fl.training.learner import Learner
from secure_fl.training.records import Merged
from secure_fl.update import Source, Update


class _Watched(FaultyLearner):
    """Reports its decisions to the trial."""

    def __init__(self, trial: Trial, site: SiteConfig, **settings: Any) -> None:
        super().__init__(trial.config, site, trial.data[site.name], **settings)
        self._trial = trial

    def merge(self, round_: int, sources: Sequence[Source]) -> Merged:
        merged = super().merge(round_, sources)
        _report(self._trial, round_, self.site.name, merged)
        return merged


class _WatchedJoint(_Watched, FaultyJointLearner):
    """The same under joint steps."""


def _report(trial: Trial, round_: int, judge: str, merged: Merged) -> None:
    if trial.config.screening != "none":
        for decision in merged.decisions:
            members = trial.config.cohort_members[decision.cohort]
            trial.decided(round_, judge, [m for m in members if m != judge], decision.accepted)


class _Stopwatch:
    """The CPU time of all parties, from the start of each round to its end."""

    def __init__(self) -> None:
        self.seconds = self._began = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, RoundStarted):
            self._began = time.process_time()
        elif isinstance(event, RoundFinished):
            self.seconds += time.process_time() - self._began


def run_encrypted(trial: Trial) -> None:
    """The whole protocol, through the round loop and the parties that a real study has."""
    learners: dict[str, Learner] = {}

    class Job(SimulatedJob):
        def read(
            self, config: StudyConfig, site: SiteConfig, home: Path, run: Path | None
        ) -> SiteData:
            return trial.data[site.name]

        def learner(self, *arguments: Any, **settings: Any) -> Learner:
            site = arguments[1]
            watched = _WatchedJoint if trial.config.joint_steps else _Watched
            learners[site.name] = watched(trial, site, **settings)
            return learners[site.name]

        def export(self, learner: Learner, folder: Path) -> Evaluation:
            # Nothing is tested at the end, so that tuning never touches test patients.
            return Untested(trial.config.classes)

    out, stopwatch = trial.scratch / "run", _Stopwatch()
    try:
        summary = simulate(
            trial.config,
            out,
            listener=stopwatch,
            # With a clock that stands still, a busy machine cannot make a site late.
            engine=lambda: InProcess(simulated_host(out, lambda _: Job()), lambda: 0.0),
        )
        absent = [name for name, site in summary.sites.items() if site.status == "absent"]
    except RunError:
        absent = list(trial.config.site_names)
    if absent or any((out / SITES).glob(f"*/{PROBLEM}")):
        problems = {path.read_text() for path in (out / SITES).glob(f"*/{PROBLEM}")}
        cause = " ".join(sorted(problems)) or "Run it with `secure-fl simulate` to see why"
        raise RunError(f"not every site took part in every round. {cause}")
    if trial.config.screening != "none":
        screening = sum(learner.screening_seconds for learner in learners.values())
        trial.screening_share = screening / stopwatch.seconds
    trial.score_all(learners)


def run_clear(trial: Trial, *, oracle: bool = False) -> None:
    """The same learners and rounds, with exact means in place of quantised, encrypted sums.

    The oracle drops every cohort that holds a faulty site, so those sites need not train.
    """
    config = trial.config
    sites = trial.honest if oracle else config.sites
    learners = {site.name: trial.learner(site) for site in sites}
    cohorts = config.summed_cohorts if config.merge_rule.uploads else ()

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        for name, learner in learners.items():
            _report(trial, round_, name, learner.merge(round_, _sources(name, cohorts, updates)))
        _vote(round_, learners.values())

    with_mates = [name for members in cohorts if len(members) > 1 for name in members]
    play(learners, trial.rounds, exchange, withholding=with_mates)
    trial.score_all(learners)


def _sources(site: str, cohorts: Cohorts, updates: Mapping[str, Update]) -> list[Source]:
    sources = []
    for index, members in enumerate(cohorts):
        if members != (site,) and all(member in updates for member in members):
            others = [updates[member] for member in members if member != site]
            weights = np.mean([update.weights for update in others], axis=0)
            moments = np.mean([update.moments for update in others], axis=0)
            sources.append(Source(index, len(others), Update(weights, moments)))
    return sources


def _vote(round_: int, learners: Collection[Learner]) -> None:
    if all(learner.wants_vote(round_) for learner in learners):
        totals = np.array([learner.votes() for learner in learners], np.int64).sum(axis=0)
        for learner in learners:
            learner.adopt(learner.elected(totals, len(learners)))
