"""The model that a site under DP trains for itself after the last sum, without noise.

It uses validation patients too. Nothing here may shape anything that leaves the site.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fl.config.alone import without_dp
from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.study import StudyConfig
from secure_fl.models.blend import Blend
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Network
from secure_fl.training.learner import Learner
from secure_fl.training.optimiser import steps_a_round
from secure_fl.training.sampling import batches, drawing_odds
from secure_fl.training.step import Step
from secure_fl.training.validate import Panel
from secure_fl.training.views import Views

_SHARES = (0.5, 0.25, 0.75, 0.0, 1.0)
"""Of the site's own network in the blend. The first is kept unless another is clearly better."""
_FEWEST_PATIENTS = 3
"""Two agree by chance too often."""
_REFIT_RATE = 2e-3
_REFIT_PASSES, _MOST_REFIT_STEPS = 10, 80


@dataclass(frozen=True, eq=False)
class InHouse:
    network: Network
    config: StudyConfig
    """The study that describes `network`."""
    share: float | None
    """Of the site's own network. None if the private model itself was trained further."""
    shortened: bool
    """Whether it took fewer steps than the site would take alone."""


def train_in_house(private: Learner) -> InHouse:
    """Blend the network that the site would train alone with the private one, fitted to the site.

    If both are the same network, the private one is trained further instead. This changes the
    weights of `private`, which the caller must put back.
    """
    study = with_decoder_named(private.config)
    config = with_decoder_named(without_dp(private.config, private.site))
    blends = config.model != study.model and study.model.backbone in USUAL_WEIGHTS
    if not blends:
        own = _learner(config, private)
        own.trainer.parameters.load(private.trainer.parameters.changing)
        return InHouse(_trained(own), config, None, shortened=False)
    _refit(private)
    validation = _Validation(private)
    own = _learner(config, private)
    shortened = bool(short := _shortened(own))
    network = _trained(_learner(short, private) if short else own)
    scores = validation.scores(network)
    if shortened and _clear_gain(scores[1.0], scores[0.0]) > 0:
        # Here the private model cannot make up for the steps that were saved.
        network, shortened = _trained(own), False
        scores = validation.scores(network)
    share = max(_SHARES, key=lambda each: _clear_gain(scores[each], scores[_SHARES[0]]))
    if share == 0:
        return InHouse(private.network, study, share, shortened)
    if share < 1:
        network = Blend(network, private.network, study.model, share)
    return InHouse(network, config, share, shortened)


def _device(learner: Learner) -> torch.device:
    return next(learner.network.parameters()).device


def _learner(config: StudyConfig, private: Learner) -> Learner:
    return Learner(config, config.sites[0], private.data, device=str(_device(private)))


def _shortened(own: Learner) -> StudyConfig | None:
    """The study with the shortest usual rounds, where whole ones would keep a CPU busy for long."""
    settings, images = own.config.training, len(own.data.train.samples)
    fewest, usual = (steps_a_round(settings, count, own.network) for count in (1, images))
    if _device(own).type != "cpu" or settings.epochs or fewest == usual:
        return None
    return own.config.model_copy(update={"training": settings.model_copy(update={"steps": fewest})})


def _trained(own: Learner) -> Network:
    """A round that ends in weights that are not finite is undone."""
    trainer = own.trainer
    for round_ in range(1, own.config.rounds + 1):
        before = trainer.snapshot()
        trainer.fit(round_)
        if not trainer.parameters.finite():
            trainer.load(before)
    return own.network.eval()


def _refit(private: Learner) -> None:
    """Fit the private model to this site, on the features that it has cached."""
    views, settings, rng = private.trainer.views, private.config.training, np.random.default_rng(0)
    images, size = len(views.split.samples), settings.batch_size
    steps = min(math.ceil(_REFIT_PASSES * images / size), _MOST_REFIT_STEPS)
    parameters = private.trainer.parameters
    before = parameters.copy()
    optimiser = torch.optim.Adam(private.network.trainable().values())
    step = Step(private.network.train(), private.task, optimiser)
    odds = drawing_odds(private.task, views.split, settings)
    drawn = views.stream(batches(images, odds, size, steps, rng), rng)
    for index in range(steps):
        optimiser.param_groups[0]["lr"] = _REFIT_RATE * (1 - index / steps)
        step(drawn)
    optimiser.zero_grad()
    if not parameters.finite():
        parameters.load(before)


class _Validation:
    """Scores blends of a network with the private model, on each validation patient."""

    def __init__(self, private: Learner) -> None:
        self._task, self._split, self._device = private.task, private.data.val, _device(private)
        self._panel = Panel.of(self._split)
        self._private = list(self._logits(private.network.eval(), private.validation))

    def scores(self, network: Network) -> dict[float, NDArray[np.float64]]:
        rows: dict[float, list[Tensor]] = {share: [] for share in _SHARES}
        logits = self._logits(network, self._uncached(network.eval()))
        for (own, labels), (private, _) in zip(logits, self._private, strict=True):
            for share, found in rows.items():
                found.append(self._row(torch.lerp(private, own, share), labels))
        return {share: self._by_patient(found) for share, found in rows.items()}

    def _row(self, logits: Tensor, labels: Tensor) -> Tensor:
        # One patient's class is just right or wrong, so there the loss says more than the score.
        task = self._task
        return (task.tally if task.outputs.per_pixel else task.losses)(logits, labels)

    def _by_patient(self, rows: list[Tensor]) -> NDArray[np.float64]:
        own: dict[int, list[Tensor]] = {}
        for patient, row in zip(self._panel.patients, rows, strict=True):
            own.setdefault(patient, []).append(row)
        each = [torch.cat(found) for found in own.values()]
        if self._task.outputs.per_pixel:
            return np.array([self._task.score(one, [0] * len(one)) for one in each])
        return np.array([-float(one.mean()) for one in each])

    def _uncached(self, network: Network) -> Views:
        config = self._task.config
        plain = config.training.model_copy(update={"cache_megabytes": 0})
        config = config.model_copy(update={"training": plain})
        return Views(self._split, network, config, str(id(network)).encode(), 0)

    @torch.no_grad()
    def _logits(self, network: Network, views: Views) -> Iterable[tuple[Tensor, Tensor]]:
        """For each image of the panel, in a batch of its own."""
        for index in self._panel.indices:
            features, labels = next(views.plain([index]))
            yield network.decode(features).float(), labels


def _clear_gain(scores: NDArray[np.float64], others: NDArray[np.float64]) -> float:
    """The mean gain over patients, less what chance explains. It is 0 for too few patients."""
    gains = np.nan_to_num(scores - others, nan=-1.0)
    if len(gains) < _FEWEST_PATIENTS:
        return 0.0
    error = gains.std(ddof=1) / math.sqrt(len(gains))
    return float(gains.mean() - (1 + 3 / len(gains)) * error)
