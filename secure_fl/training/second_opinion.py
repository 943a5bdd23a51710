"""A site tries its peers' models on its own patients, to learn whether its own labels are wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.models.network import Network
from secure_fl.screening.diagnosis import TO_DOUBT, TO_LOOK, consensus, diagnose
from secure_fl.screening.doubts import Doubt, Doubts
from secure_fl.screening.pooled import Pooled
from secure_fl.screening.reading import CHANCE, Maps, Reading
from secure_fl.screening.reasons import Reason
from secure_fl.screening.screen import Behaviour, loss_change
from secure_fl.tasks.base import Task
from secure_fl.training.parameters import Parameters
from secure_fl.training.readings import glimpse, reading_of
from secure_fl.training.sampling import shows_structure
from secure_fl.training.validate import Panel, observe
from secure_fl.training.views import Views
from secure_fl.update import Source, Vector

_MORE_MASKS, _MORE_CLASSES = 20, 160
"""The training images of a closer look."""
_MOST_MODELS = 4
_ENOUGH_MASKS, _ENOUGH_CLASSES = 6, 12
"""Validation patients that can judge the site's own model, which knows its training images."""
_STANDS_OUT, _BLENDS_IN, _ALONE = 1.2, 0.6, 0.9
"""Of `Scatter.share`. The last is a share of its largest value."""


@dataclass(frozen=True, eq=False, repr=False)
class Round:
    """What a site has in hand once it has screened a round's sums."""

    number: int
    own: Vector
    behaviour: Behaviour | None
    sources: Sequence[Source]
    seen: Mapping[int, Maps]
    """By cohort, the glimpses that screening had of those, on the validation patients."""
    share: float | None
    """See `Scatter.share`."""

    @property
    def glimpses(self) -> Maps | None:
        return self.behaviour.glimpses if self.behaviour else None


class SecondOpinion:
    """It rests on the passes that screening makes anyway, and looks further only when in doubt.

    Every method may leave other weights in the network.
    """

    def __init__(
        self, task: Task, network: Network, parameters: Parameters, train: Views, val: Views
    ) -> None:
        self._task, self._network, self._parameters = task, network, parameters
        self._train, self._val, self._masks = train, val, task.outputs.per_pixel
        self.doubts = Doubts()

    def of_labels(self, now: Round) -> Doubt | None:
        if not now.sources or now.number < self.doubts.next_look:
            return None
        pooled, own = Pooled.of(now.sources), cache(partial(self._own_matching, now))
        if not self.doubts.rounds and not self._is_worth_a_look(now, pooled):
            return None
        sources = sorted(now.sources, key=lambda each: -each.sites)[:_MOST_MODELS]
        opinions = [
            (s.sites, self._closer(s.mean.weights, now.seen.get(s.cohort))) for s in sources
        ]
        reason, index = consensus(opinions, own, pooled, TO_DOUBT) or (None, 0)
        # A faulty site that outweighs its mates makes all of them doubt themselves.
        outweighed = now.share is not None and now.share < _BLENDS_IN
        found = self.doubts.after_look(now.number, reason, self._masks)
        if found is None or (outweighed and pooled and pooled.doubting >= 0.5):
            return None
        return Doubt(found, pooled, sources[index].mean.weights)

    def of_weights(self, now: Round, sent: Vector, lowest: float | None) -> Doubt | None:
        """A site with many more images also lies far from its peers, but what it sends works."""
        peers, margin = sum(each.sites for each in now.sources), self._task.config.guard.margin
        if now.share is None or now.share < min(_STANDS_OUT, _ALONE * peers):
            return None
        if not np.array_equal(sent, now.own):
            own = now.behaviour or self._behaviour(now.own)
            corrupted = not loss_change(own.loss, self._behaviour(sent).loss) <= margin
        elif now.behaviour and lowest is not None and now.share >= _ALONE * peers > 1:
            worse = loss_change(lowest, now.behaviour.loss) > margin
            corrupted = worse and not now.behaviour.beats_guessing
        else:
            return None
        found = self.doubts.after_corruption() if corrupted else None
        return Doubt(found) if found else None

    def again(self, peers: Vector, pooled: Pooled | None) -> Reason | None:
        """The same opinion on data that has changed, which the site's own model has not seen."""
        return diagnose(self._closer(peers, None), lambda: CHANCE, pooled, TO_DOUBT)

    @torch.no_grad()
    def overlaps(self, side: str) -> NDArray[np.float64]:
        """`Reading.overlaps` of the network as it is, on every image of `train` or `val`."""
        views, parts = self._train if side == "train" else self._val, [np.zeros((0, 2))]
        self._network.eval()
        for features, labels in views.plain(range(len(views.split.samples))):
            seen = glimpse(self._task, self._network.decode(features), labels).cpu().numpy()
            parts.append(reading_of(self._task, seen, range(len(labels))).overlaps())
        return np.concatenate(parts)

    def _is_worth_a_look(self, now: Round, pooled: Pooled | None) -> bool:
        own = self.read(now.glimpses)
        if own is None or own.witnesses < TO_DOUBT.patients:
            return True
        seen = ((each.sites, self.read(now.seen.get(each.cohort))) for each in now.sources)
        opinions = [(sites, reading) for sites, reading in seen if reading]
        return consensus(opinions, lambda: own.matching, pooled, TO_LOOK) is not None

    def _own_matching(self, now: Round) -> float:
        own = self.read(now.glimpses)
        if own and own.witnesses >= (_ENOUGH_MASKS if self._masks else _ENOUGH_CLASSES):
            return own.matching
        return self._closer(now.own, now.glimpses).matching

    def _closer(self, weights: Vector, seen: Maps | None) -> Reading:
        """A reading of the validation patients and of some training patients."""
        if seen is None and self._val.split.samples:
            seen = self._behaviour(weights).glimpses
        more = self._observe(weights, self._train, self._more)
        first, then = self.read(seen), reading_of(self._task, more.glimpses, self._more.patients)
        return first.then(then) if first else then

    def read(self, seen: Maps | None) -> Reading | None:
        """Of the validation patients."""
        return None if seen is None else reading_of(self._task, seen, self._panel.patients)

    def _behaviour(self, weights: Vector) -> Behaviour:
        if self._panel.indices:
            return self._observe(weights, self._val, self._panel)
        return self._observe(weights, self._train, self._more)

    def _observe(self, weights: Vector, views: Views, panel: Panel) -> Behaviour:
        self._parameters.write(weights)
        return observe(self._network, self._task, panel, views.plain(panel.indices))

    @cached_property
    def _panel(self) -> Panel:
        return Panel.of(self._val.split)

    @cached_property
    def _more(self) -> Panel:
        """Spread over the training patients, and showing a structure as far as they do."""
        split, most = self._train.split, _MORE_MASKS if self._masks else _MORE_CLASSES
        shown, rng = shows_structure(split.samples), np.random.default_rng(0)
        ranked = [
            (not shown[index], rank, rng.random(), index, patient)
            for patient, own in enumerate(split.patients)
            for rank, index in enumerate(sorted(rng.permutation(own), key=lambda i: not shown[i]))
        ]
        chosen = sorted(ranked)[:most]
        indices, patients = [int(each[3]) for each in chosen], [each[4] for each in chosen]
        return Panel(indices, patients, [1] * len(chosen), None)
