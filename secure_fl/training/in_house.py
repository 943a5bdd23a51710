"""The model that a site under DP trains for itself after the last sum, without noise.

It uses validation patients too. Nothing here may shape anything that leaves the site.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fl.config.alone import without_dp
from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.study import StudyConfig
from secure_fl.models.blend import Blend
from secure_fl.models.decoder import with_decoder_named
from secure_fl.models.network import Features, Network
from secure_fl.models.probe import Probe
from secure_fl.models.probe_decoder import DecodedProbe
from secure_fl.tasks.base import Task
from secure_fl.training.learner import Learner
from secure_fl.training.optimiser import steps_a_round
from secure_fl.training.sampling import batches, drawing_odds
from secure_fl.training.step import Step
from secure_fl.training.validate import Panel
from secure_fl.training.views import Views

_SHARES = (0.5, 0.25, 0.75, 0.0, 1.0)
"""Of the site's own network in the blend."""
_USUAL_SHARE, _SHARE_BESIDE_A_DECODER = 0.5, 0.25
"""These are kept unless another share is clearly better."""
_FEWEST_PATIENTS = 3
"""Two agree by chance too often."""


@dataclass(frozen=True)
class _Schedule:
    rate: float
    passes: int
    most_steps: int
    batch_size: int | None = None
    """By default the study's."""


_REFIT = _Schedule(rate=2e-3, passes=10, most_steps=80)
_DECODER = _Schedule(rate=3e-3, passes=20, most_steps=1000, batch_size=4)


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
    partner, usual = private.network, _USUAL_SHARE
    _fit(private, partner, partner.trainable().values(), Step, _REFIT)
    own = _learner(config, private)
    shortened = bool(short := _shortened(own))
    network = _trained(_learner(short, private) if short else own)
    scores = _blend_scores(private, network, partner)
    if shortened and _clear_gain(scores[1.0], scores[0.0]) > 0:
        # Here the private model cannot make up for the steps that were saved.
        network, shortened = _trained(own), False
        scores = _blend_scores(private, network, partner)
    elif shortened and isinstance(partner, Probe) and study.outputs.per_pixel:
        # The probe's features suit these images and are cached, so steps on them cost far less.
        partner, usual = DecodedProbe(partner, study.outputs), _SHARE_BESIDE_A_DECODER
        _fit(private, partner, partner.decoder.parameters(), _DecoderStep, _DECODER)
        scores = _blend_scores(private, network, partner)
    share = max((usual, *_SHARES), key=lambda each: _clear_gain(scores[each], scores[usual]))
    if share == 0:
        return InHouse(partner, study, share, shortened)
    if share < 1:
        network = Blend(network, partner, study.model, share)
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


class _DecoderStep(Step):
    """The decoder learns by itself, so that its errors differ from those of the readout."""

    network: DecodedProbe

    def logits(self, features: Features) -> Tensor:
        return self.network.by_decoder(features)


def _fit(
    private: Learner,
    network: Network,
    trained: Iterable[nn.Parameter],
    kind: type[Step],
    schedule: _Schedule,
) -> None:
    """Fit these weights to the site, on the features that the private model has cached."""
    views, settings, rng = private.trainer.views, private.config.training, np.random.default_rng(0)
    images, size = len(views.split.samples), schedule.batch_size or settings.batch_size
    steps = min(math.ceil(schedule.passes * images / size), schedule.most_steps)
    before = {each: each.detach().clone() for each in trained}
    optimiser = torch.optim.Adam(list(before))
    step = kind(network.train(), private.task, optimiser)
    odds = drawing_odds(private.task, views.split, settings)
    drawn = views.stream(batches(images, odds, size, steps, rng), rng)
    for index in range(steps):
        optimiser.param_groups[0]["lr"] = schedule.rate * (1 - index / steps)
        step(drawn)
    optimiser.zero_grad()
    network.eval()
    if not all(each.isfinite().all() for each in before):
        for each, values in before.items():
            each.detach().copy_(values)


def _blend_scores(
    private: Learner, own: Network, partner: Network
) -> dict[float, NDArray[np.float64]]:
    """For each share of `own`, the blend's score on each validation patient."""
    task, panel = private.task, Panel.of(private.data.val)
    # One patient's class is just right or wrong, so there the loss says more than the score.
    measure = task.tally if task.outputs.per_pixel else task.losses
    rows: dict[float, dict[int, list[Tensor]]] = {share: defaultdict(list) for share in _SHARES}
    views = _uncached(private, own)
    for index, patient in zip(panel.indices, panel.patients, strict=True):
        first, labels = _logits(own, views, index)
        second, _ = _logits(partner, private.validation, index)
        for share, found in rows.items():
            found[patient].append(measure(torch.lerp(second, first, share), labels))
    return {
        share: np.array([_score(task, torch.cat(each)) for each in found.values()])
        for share, found in rows.items()
    }


def _score(task: Task, rows: Tensor) -> float:
    return task.score(rows, [0] * len(rows)) if task.outputs.per_pixel else -float(rows.mean())


def _uncached(private: Learner, network: Network) -> Views:
    plain = private.config.training.model_copy(update={"cache_megabytes": 0})
    config = private.config.model_copy(update={"training": plain})
    return Views(replace(private.data.val), network, config, b"", 0)


@torch.no_grad()
def _logits(network: Network, views: Views, index: int) -> tuple[Tensor, Tensor]:
    features, labels = next(views.plain([index]))
    return network.decode(features).float(), labels


def _clear_gain(scores: NDArray[np.float64], others: NDArray[np.float64]) -> float:
    """The mean gain over patients, less what chance explains. It is 0 for too few patients."""
    gains = np.nan_to_num(scores - others, nan=-1.0)
    if len(gains) < _FEWEST_PATIENTS:
        return 0.0
    error = gains.std(ddof=1) / math.sqrt(len(gains))
    return float(gains.mean() - (1 + 3 / len(gains)) * error)
