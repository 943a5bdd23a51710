"""The secure sums of a study, in order. Every party works them out from its own copy of the study.

To add a kind of sum, enter it in `KINDS`, and give `jobs.site_job.WORK` the code that fills it and
uses its total. The wire and the coordinator need no change.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeInt

from secure_fl.config.agreed import Study
from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.schedule import rate_share
from secure_fl.files.records import Record
from secure_fl.merge.table import local_units, moments_length
from secure_fl.planning.bins import SENSITIVITY, survey_length
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.protocol.joint_step import step_quantities
from secure_fl.protocol.position import START, Hash, Position
from secure_fl.protocol.sums import STEP_SLOTS, Quantity, Turn, Values, widest
from secure_fl.update import WHOLE_BOUND

MOST_ALONE = 3
"""The rounds that a site trains without a sum, and so the most that it can be ahead of the rest."""
RESULTS_SLOT = 2**16 - 64
"""The results' sums take the slots from here on. They follow the export, in `results.release`."""
CHECKS = {"size": 1, "figures": 4}
"""The whole numbers that go with an update, for the second opinion. See `screening.pooled`."""


class Shape(Record):
    """The sizes of the study's model. All sites sign the same shape before anything is summed."""

    digest: Hash
    """Of the initial weights, with their names."""
    weights: NonNegativeInt
    units: NonNegativeInt
    unit_sizes: tuple[NonNegativeInt, ...] = ()
    """How many weights each unit owns, if the sites vote on units."""


@dataclass(frozen=True)
class SumKind:
    name: str
    rounds: Callable[[Study], range]
    """The rounds that have a turn of this kind. Round 0 comes before all training."""
    quantities: Callable[[Study, Shape, bytes], tuple[Quantity, ...]]
    """What is summed. The last argument is the outcome that is in force, and empty before that."""
    everyone: bool = False
    """Whether there is one sum over all sites, and not one for each cohort."""
    settles: Callable[[Study, Values], bytes] | None = None
    """Gives the outcome of the totals. The turns of such a kind are left out once all sites hold
    one outcome, and whenever a site is missing."""
    release: ReleaseKind | None = None
    """Under DP, what the gate charges before it adds noise to the quantities with a sensitivity."""


def _update(config: Study, shape: Shape, local: bytes) -> tuple[Quantity, ...]:
    kept = sum(size for size, is_local in zip(shape.unit_sizes, local, strict=False) if is_local)
    moments = moments_length(shape.units) if config.uploads_moments and not local else 0
    checks = (Quantity(name, length, WHOLE_BOUND, exact=True) for name, length in CHECKS.items())
    return (
        Quantity("weights", shape.weights - kept, config.quantisation.weights),
        Quantity("moments", moments, config.quantisation.moments),
        *(checks if config.pools_opinions else ()),
    )


def _survey(config: Study, shape: Shape, local: bytes) -> tuple[Quantity, ...]:
    private = any(map(config.dp_at, config.site_names))
    length, bound = survey_length(len(config.classes), private), widest(len(config.sites))
    return (Quantity("histograms", length, bound, exact=True, sensitivity=SENSITIVITY * private),)


def _elect(config: Study, totals: Values) -> bytes:
    votes = totals["votes"].astype(np.int64)
    return local_units(votes, len(config.sites), config.fca.max_local_share).tobytes()


UPDATE = SumKind("update", lambda config: range(1, config.rounds + 1), _update)
VOTE = SumKind(
    "vote",
    lambda config: range(config.fca.warmup_rounds, config.rounds * config.merge_rule.votes),
    lambda config, shape, local: (Quantity("votes", shape.units, 1, exact=True),),
    everyone=True,
    settles=_elect,
)
STEP = SumKind(
    "step",
    lambda config: range(config.rounds * config.joint_steps),
    lambda config, shape, local: step_quantities(config, shape.weights),
    release="gradients",
)
"""It has `dp.steps` turns before each round's update, in `STEP_SLOTS`."""
SURVEY = SumKind(
    "survey", lambda config: range(config.needs_survey), _survey, everyone=True, release="survey"
)
KINDS = [UPDATE, VOTE, SURVEY]
"""A kind's place in this list is its slot in a round. Runs store slots, so add only at the end."""


class Programme:
    def __init__(self, config: Study, most_alone: int = MOST_ALONE) -> None:
        self.config, self.most_alone, self._kinds = config, most_alone, tuple(KINDS)
        self.sites = config.site_names
        self.trainers = [site.name for site in config.sites if site.trains]
        dp = config.dp_at(self.trainers[0]) if config.joint_steps else None
        self.steps = dp.steps if dp else 0
        """The joint steps in each round."""
        kinds = [*enumerate(self._kinds), *((slot, STEP) for slot in STEP_SLOTS[: self.steps])]
        self.turns = sorted(Turn(r, slot) for slot, kind in kinds for r in kind.rounds(config))
        self.survey = Turn(0, self._kinds.index(SURVEY))
        self._known, self.last = {START, *self.turns}, max(self.turns, default=START)

    def kind(self, turn: Turn) -> SumKind:
        return STEP if turn.slot in STEP_SLOTS else self._kinds[turn.slot]

    def step(self, turn: Turn) -> int:
        """The place of a joint step in the whole study, from 0. It is 0 for any other turn."""
        is_step = turn.slot in STEP_SLOTS
        return turn.round * self.steps + STEP_SLOTS.index(turn.slot) if is_step else 0

    def weight(self, *rounds: int) -> float:
        """How far these rounds move a model, in rounds at the full learning rate."""
        schedule, last = self.config.training.schedule, self.config.rounds
        return sum(rate_share(schedule, each, last) for each in rounds)

    def next_turn(self, positions: Mapping[str, Position]) -> Turn | None:
        """The turn that sites in these positions play next, or None at the end of the study."""
        if self.config.needs_survey:
            return self.survey
        front = self.front(positions)
        phases = {each.phase for each in positions.values() if each.turn == front}
        if "holding" in phases or phases == {"begun"}:
            return front
        stopped = {s for s, each in positions.items() if each.onward in ("capped", "finished")}
        if stopped.issuperset(self.trainers) or (self.steps and self._no_sum_without(stopped)):
            return None
        there = {s for s, p in positions.items() if p.turn == front and p.onward != "finished"}
        level = there.issuperset(self.sites)
        for turn in self.turns[bisect_right(self.turns, front) :]:
            if not self.kind(turn).settles or (level and not self.outcome(positions)):
                return turn
        return None

    def _no_sum_without(self, gone: set[str]) -> bool:
        """Joint steps end then, since no site can take one alone."""
        config = self.config
        fewest = 1 if config.allow_peer_visibility else SMALLEST_HIDING_COHORT
        return all(
            len(set(cohort) - gone) < (len(cohort) if config.absence == "wait" else fewest)
            and not gone.isdisjoint(cohort)
            for cohort in config.summed_cohorts
        )

    def front(self, positions: Mapping[str, Position]) -> Turn:
        """The latest turn that a training site has begun, if two have had a sum shortly before."""
        claims = [positions[site] for site in self.trainers if site in positions]
        turns, bases = sorted(p.turn for p in claims), sorted(p.basis for p in claims)
        going = [p.turn for p in claims if p.onward not in ("capped", "finished")]
        # Nobody can vouch for one of two sites, nor for one that has outlasted all the others.
        alone = len(self.trainers) == 2 or going == turns[-1:]
        vouched = bases[-1 if alone else -2 :][0] if claims else 0
        credible = (t for t in turns if t in self._known and t.round <= vouched + self.most_alone)
        return max(credible, default=START)

    def outcome(self, positions: Mapping[str, Position]) -> str:
        """The hash of the outcome that every site holds, or that is in force at some site."""
        held = {positions[site].outcome if site in positions else "" for site in self.sites}
        in_force = (each.outcome for each in positions.values() if each.settled)
        return held.pop() if len(held) == 1 else next(in_force, "")
