"""A learner whose every step follows a noised sum of all sites' gradients."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.dp import DpConfig
from secure_fl.errors import RunError
from secure_fl.models.probe import Probe
from secure_fl.privacy.randomness import draw
from secure_fl.privacy.rounding import StepCode
from secure_fl.privacy.totals import total_noise
from secure_fl.protocol.joint_step import step_quantities
from secure_fl.screening.doubts import Doubt
from secure_fl.training.agreement import GRID, agrees, norm, sketch, within_clipping
from secure_fl.training.descent import Descent
from secure_fl.training.learner import Learner
from secure_fl.training.probe_descent import ProbeDescent
from secure_fl.training.records import LearnerState, Merged, Screened, Trained
from secure_fl.training.second_opinion import Round
from secure_fl.update import Source, Update, Vector

Totals = Mapping[str, NDArray[np.int64]]

_DESCENT = "descent:"
# For each step that a site has missed, it takes a model that is up to this many strides away.
_CATCHING_UP = 4.0
_VARIANCE_UNITS = 2**16
"""The variance of a cohort's noise, as the study first plans it, is this many units."""


@dataclass
class _Course:
    """What a site remembers of the steps. All of it follows from the noised sums."""

    next_step: int = 0
    missed: int = 0
    """The sites' gradients that never reached it. Those that missed more follow the others."""
    behind: int = 0
    """The steps for which it was given no sum. Halved in each round that has one."""
    stride: float = 0.0
    """The furthest that a step has moved the weights."""
    counts: dict[str, list[float]] = field(default_factory=dict)
    """By cohort and size: the total of its noised counts of patients, and how many there were."""
    lags: dict[str, float] = field(default_factory=dict)
    """By cohort, how much more than its members this site had missed, as seen in this round."""
    rejected: dict[str, str] = field(default_factory=dict)
    """By cohort, why one of its steps was rejected in this round."""
    left_early: bool = False
    """Whether it had no sum for this round's last step."""


class JointLearner(Learner):
    """Each round is `gradient` and `step` several times, and then `train` and `merge`.

    Those two only compare the sites' weights, so that a site that has missed sums can catch up.
    """

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        config, self._course = self.config, _Course()
        self._dp, self._trainers = _step_settings(self), sum(map(len, config.summed_cohorts))
        self._grid = config.quantisation.weights / GRID
        weights = len(self._parameters.initial)
        gradient, self._sketched, *_ = step_quantities(config, weights)
        self._code = StepCode(weights, self._dp.clip_norm, gradient.sensitivity, gradient.bound)
        step = self._privacy.step if self._privacy else None
        self._descent = (
            ProbeDescent(self.network, self.trainer, step, config, self._dp)
            if isinstance(self.network, Probe)
            else Descent(self.trainer, step, config, self._dp)
        )

    @property
    def next_step(self) -> int:
        return self._course.next_step

    @property
    def _moment_count(self) -> int:
        return 0

    def gradient(self, step: int) -> dict[str, NDArray[np.int64]]:
        """This site's part in a step. The gradient has no noise yet, and is for the gate alone."""
        self._skip_to(step)
        drawn = draw(self.data.train.patients, self._dp.sample_rate, self._dp.images_per_patient)
        return {
            "gradient": self._code.encode(self._descent.part(drawn, step), len(drawn)),
            "sketch": self._sketch(),
            "missed": np.array([self._course.missed], np.int64),
            "variance": np.array([self._own_variance], np.int64),
        }

    def step(self, step: int, sums: Mapping[int, tuple[int, Totals]]) -> None:
        """Screen each cohort's total, given with its number of sites, and follow their mean."""
        self._skip_to(step)
        course, code = self._course, self._code
        gradients, patients, variance, count_variance = [], 0.0, 0.0, 0.0
        for cohort, (sites, totals) in sorted(sums.items()):
            course.lags[str(cohort)] = course.missed - int(totals["missed"][0]) / sites
            gradient, count = code.decode(totals["gradient"])
            share = max(int(totals["variance"][0]), 1) / _VARIANCE_UNITS
            noise = self._planned_noises[cohort] * math.sqrt(share) * code.sensitivity
            deviation, count_error = noise / code.scale, noise / code.per_patient
            error = norm(totals["sketch"] - sites * self._sketch()) * self._grid
            possible = within_clipping(gradient, count, code.clip_norm, deviation, count_error)
            if not self._agrees(cohort, sites, error):
                course.rejected[str(cohort)] = "other_model"
            elif not possible and self.config.screening != "none":
                course.rejected[str(cohort)] = "too_large"
            else:
                total, seen = course.counts.get(key := f"{cohort}/{sites}", (0.0, 0))
                course.counts[key] = [total + count, seen + 1]
                gradients.append(gradient)
                patients += (total + count) / (seen + 1)
                variance += deviation**2
                count_variance += count_error**2 / (seen + 1)
        course.missed += self._trainers - sum(sites for sites, _ in sums.values())
        course.next_step = step + 1
        if gradients:
            # With its standard error added, a count that noise made small cannot inflate the step.
            divisor = max(max(patients, 0) + math.sqrt(count_variance), self._dp.sample_rate)
            self._move(np.sum(gradients, 0) / divisor, math.sqrt(variance) / divisor, step)

    def train(self, round_: int) -> Trained:
        self._course.left_early = self._course.next_step < round_ * self._dp.steps
        self._skip_to(round_ * self._dp.steps)
        bound = self.config.quantisation.weights
        self._upload = self.weights().clip(-bound, bound)
        return Trained(Update(self._upload, self._moments), None, None, None)

    def merge(self, round_: int, sources: Sequence[Source]) -> Merged:
        """Judge whether each source holds this site's model. If the site is behind, catch up."""
        own, course = self.weights(), self._course
        distance = {source: norm(source.mean.weights - own) for source in sources}
        near = [s for s in sources if self._agrees(s.cohort, s.sites, s.sites * distance[s])]
        reasons = dict.fromkeys(sources, "other_model")
        reasons |= {each: course.rejected.get(str(each.cohort), "in_step") for each in near}
        if ahead := self._ahead(distance, near):
            self.assign(ahead.mean.weights)
            reasons[ahead] = "caught_up"
        decisions = tuple(
            Screened(source.cohort, reason in ("in_step", "caught_up"), reason)
            for source, reason in reasons.items()
        )
        course.behind, course.lags, course.rejected = course.behind // (1 + bool(sources)), {}, {}
        self._history.end_round([each.accepted for each in decisions], None)
        began, doubt = time.process_time(), self._consult_shared(round_)
        seconds = time.process_time() - began
        return Merged(decisions, None, None, None, self._history.rejecting, doubt, seconds)

    def state(self, *, copy: bool = True) -> LearnerState:
        state = super().state(copy=copy)
        more = {_DESCENT + name: np.array(each) for name, each in self._descent.state().items()}
        return LearnerState(state.arrays | more, state.values | {"course": asdict(self._course)})

    def restore(self, state: LearnerState) -> None:
        ours = {name for name in state.arrays if name.startswith(_DESCENT)}
        rest = {name: array for name, array in state.arrays.items() if name not in ours}
        super().restore(LearnerState(rest, state.values))
        self._descent.restore({n.removeprefix(_DESCENT): state.arrays[n].copy() for n in ours})
        self._course = _Course(**state.values["course"])

    def use_memory_mapped(self, state: Mapping[str, NDArray[Any]], upload: Vector | None) -> None:
        """The next step follows at once, and changes the optimiser's state in place."""

    def _consult_shared(self, round_: int) -> Doubt | None:
        """The sites hold one model, which its peers' patients have shaped more than its own."""
        if not (self.seeks_opinion and self.config.seeks_opinions and self.site.trains):
            return None
        peers = Source(0, self._trainers - 1, Update(weights := self.weights(), self._moments))
        with self.trying(weights):
            return self._opinion.of_labels(Round(round_, weights, None, [peers], {}, None))

    def _sketch(self) -> NDArray[np.int64]:
        return sketch(self.weights(), self._grid, self._sketched.length, self._sketched.bound)

    def _skip_to(self, step: int) -> None:
        course, skipped = self._course, max(step - self._course.next_step, 0)
        course.next_step += skipped
        course.behind += skipped
        course.missed += skipped * self._trainers

    def _move(self, mean: NDArray[np.float64], deviation: float, step: int) -> None:
        """Take a step, and stay within the range that an upload can hold."""
        before, bound = self.weights(), self.config.quantisation.weights
        self._descent.apply(mean, deviation, step)
        if not np.abs(weights := self.weights()).max(initial=0) <= bound:
            self.assign(weights := np.where(np.isnan(weights), before, weights.clip(-bound, bound)))
        self._course.stride = max(self._course.stride, norm(weights - before))

    def _agrees(self, cohort: int, sites: int, error: float) -> bool:
        # One that has caught up lacks the others' momentum, and so drifts a little in each round.
        drifts = bool(self._course.lags.get(str(cohort)))
        error -= drifts * sites * self._dp.steps * self._course.stride
        return self.config.screening == "none" or agrees(error, sites, self.weights(), self._grid)

    def _ahead(self, distance: Mapping[Source, float], near: Sequence[Source]) -> Source | None:
        """The source that has missed least, if the steps that this site missed could lead there."""
        course = self._course
        steps = course.behind + self._dp.steps
        reach = _CATCHING_UP * steps * (course.stride or math.inf) if course.behind else 0.0
        lags = {source: course.lags.get(str(source.cohort), 0) for source in distance}
        possible = (
            source
            for source, lag in lags.items()
            if (lag > 0 or (course.left_early and self._differs(source)))
            and (source in near or distance[source] <= reach)
        )
        ahead = min(possible, key=lambda source: (-lags[source], distance[source]), default=None)
        return ahead if ahead and self._differs(ahead) else None

    def _differs(self, source: Source) -> bool:
        """By more than an upload's rounding. Sites in step keep their weights to the last bit."""
        return bool(np.abs(source.mean.weights - self.weights()).max() > self._grid)

    @cached_property
    def _planned_noises(self) -> list[float]:
        """For each cohort, the deviation of its sum's noise in a run that was never extended."""
        return [total_noise(self.config, "gradients", each) for each in self.config.summed_cohorts]

    @cached_property
    def _own_variance(self) -> int:
        """An extension changes each site's noise by another factor, so the sum must tell it."""
        own = self._privacy.plan.gradients.own_noise if self._privacy else 0.0
        cohorts = zip(self.config.summed_cohorts, self._planned_noises, strict=True)
        planned = next((noise for sites, noise in cohorts if self.site.name in sites), math.inf)
        return min(math.ceil(_VARIANCE_UNITS * (own / planned) ** 2), int(self._sketched.bound))


def _step_settings(learner: Learner) -> DpConfig:
    """Those of the sites that train, which a site that only tests follows."""
    config = learner.config
    dp = config.dp_at(learner.site.name) or config.dp_at(config.summed_cohorts[0][0])
    if dp is None or not config.joint_steps:
        raise RunError("This study takes no joint steps")
    return dp
