"""FedSeg: FedAvg with a pooled background, and pixels drawn to the global model's class regions.

Checked against lightas/FedSeg. Here only sites with `annotates` have unlabelled pixels, the
projection has 64 channels and no BatchNorm, regions come from up to 64 images, and there is no
loss on pseudo-labels.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import IGNORED
from secure_fl.lab.comparison.methods import FedSeg
from secure_fl.lab.comparison.server import Server, mean, mean_over_sites
from secure_fl.lab.comparison.steps import OwnStep, class_axis
from secure_fl.lab.comparison.trial import Trial, play
from secure_fl.models.network import Network
from secure_fl.tasks.base import CERTAIN
from secure_fl.training.learner import Learner
from secure_fl.training.views import Batch
from secure_fl.update import Update

_ANCHORS = 4096
_CONFIDENT = 0.8
_WIDTH = 64
_MOST_IMAGES = 64


@dataclass(frozen=True, eq=False)
class Regions:
    """A unit vector for each class in each image: the mean of its pixels' embeddings."""

    vectors: Tensor
    classes: Tensor


@contextmanager
def _head_inputs(network: Network) -> Iterator[list[Tensor]]:
    read: list[Tensor] = []
    with network.head.register_forward_pre_hook(lambda _, given: read.append(given[0])):
        yield read


@torch.no_grad()
def pixel_channels(network: Network, config: StudyConfig) -> int:
    """The channels of the map that the network's last layer reads; 0 if it reads no map."""
    weight = next(network.head.parameters())
    image = weight.new_zeros(1, config.input_channels, *config.image_size)
    with _head_inputs(network) as read:
        network.eval()(image)
    is_map = read and read[-1].ndim == image.ndim and not isinstance(network.head, nn.Linear)
    return read[-1].shape[1] if is_map else 0


def with_absent_pooled(logits: Tensor, labels: Tensor) -> Tensor:
    """Logits in which the background also holds the classes that no pixel of the batch has."""
    axis = class_axis(labels)
    logits = logits.float().movedim(axis, -1)
    classes = torch.arange(logits.shape[-1], device=labels.device)
    pooled = ~torch.isin(classes, labels) | (classes == 0)
    background = logits[..., pooled].logsumexp(-1, keepdim=True)
    others = torch.where(pooled, logits.detach().amin(-1, keepdim=True) - CERTAIN, logits)
    return torch.cat([background, others[..., 1:]], -1).movedim(-1, axis)


def contrast(pixels: Tensor, classes: Tensor, regions: Regions, temperature: float) -> Tensor:
    """The mean loss of telling each region of a pixel's class from those of all other classes."""
    similarity = pixels @ regions.vectors.T / temperature
    own = classes[:, None] == regions.classes
    others = similarity.masked_fill(own, torch.finfo(similarity.dtype).min).logsumexp(1, True)
    return ((F.softplus(others - similarity) * own).sum(1) / own.sum(1)).mean()


class ContrastiveStep(OwnStep):
    """A pixel's embedding is a learnt projection of what the network's last layer reads there."""

    def __init__(self, learner: Learner, options: FedSeg) -> None:
        super().__init__(learner)
        self._options, self._views = options, learner.trainer.views
        self._regions: Regions | None = None
        channels = pixel_channels(self.network, learner.config)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(learner.config.seed)
            layers = nn.Linear(channels, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH)
        self.projection = nn.Sequential(*layers).to(next(self.network.parameters()).device)
        self.optimiser.add_param_group({"params": [*self.projection.parameters()], "share": 1.0})

    def loss(self, batch: Batch) -> Tensor:
        features, labels = batch
        with _head_inputs(self.network) as read:
            logits = self.logits(features)
        if self.task.partial:
            # With full labels no pixel belongs to the pool, so that pooling would change nothing.
            logits = with_absent_pooled(logits, labels)
        loss = self.task.loss(logits, labels)
        if self._regions is None:
            return loss
        return loss + self._options.weight * self._contrast(read[-1], labels, self._regions)

    @torch.no_grad()
    def find_regions(self) -> None:
        """Note the regions of the site's images, as the present model sees them."""
        self.network.eval()
        images = len(self._views.split.samples)
        chosen = range(0, images, math.ceil(images / _MOST_IMAGES))
        found = [region for batch in self._views.plain(chosen) for region in self._means(batch)]
        if found:
            vectors, classes = map(torch.stack, zip(*found, strict=True))
            self._regions = Regions(F.normalize(vectors, dim=1), classes)

    def _means(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        with _head_inputs(self.network) as read:
            sureness, guessed = self.task.activate(self.logits(batch[0])).max(1)
        labels = batch[1]
        guessable = self._unlabelled(labels) & (sureness >= _CONFIDENT)
        labels = _on_grid_of(read[-1], torch.where(guessable, guessed, self._known(labels)))
        for pixels, own in zip(_pixels(read[-1]), labels, strict=True):
            embedded = self._embedded(pixels)
            for index in own[own != IGNORED].unique():
                yield embedded[own == index].mean(0), index

    def _contrast(self, maps: Tensor, labels: Tensor, regions: Regions) -> Tensor:
        """Return the contrastive loss on a sample of pixels, balanced over the classes."""
        labels = _on_grid_of(maps, self._known(labels)).flatten()
        places = [(labels == index).nonzero()[:, 0] for index in regions.classes.unique()]
        if not (places := [own for own in places if len(own)]):
            return maps.new_zeros(())
        each = _ANCHORS // len(places)
        drawn = torch.cat([own[torch.randperm(len(own))[:each]] for own in places])
        pixels = self._embedded(_pixels(maps).flatten(0, 1)[drawn])
        return contrast(pixels, labels[drawn], regions, self._options.temperature)

    def _unlabelled(self, labels: Tensor) -> Tensor:
        """Mark the pixels of unknown class: under `annotates`, all that are not outlined."""
        if not self.task.partial:
            return torch.zeros_like(labels, dtype=torch.bool)
        return ~torch.isin(labels, labels.new_tensor([*self.task.annotated, IGNORED]))

    def _known(self, labels: Tensor) -> Tensor:
        return labels.masked_fill(self._unlabelled(labels), IGNORED)

    def _embedded(self, pixels: Tensor) -> Tensor:
        return F.normalize(self.projection(pixels.float()), dim=-1)


def _pixels(maps: Tensor) -> Tensor:
    """Reshape feature maps to (images, pixels, channels)."""
    return maps.flatten(2).transpose(1, 2)


def _on_grid_of(maps: Tensor, labels: Tensor) -> Tensor:
    """Resize labels to the grid of `maps`, as (images, pixels)."""
    resized = F.interpolate(labels[:, None].float(), maps.shape[2:], mode="nearest-exact")
    return resized.long().flatten(1)


def _average_projections(
    trial: Trial, steps: Mapping[str, ContrastiveStep], options: FedSeg
) -> None:
    for key in next(iter(steps.values())).projection.state_dict():
        own = {name: step.projection.get_parameter(key).detach() for name, step in steps.items()}
        averaged = mean_over_sites(trial, own, options)
        for parameter in own.values():
            parameter.copy_(averaged)


def run(trial: Trial, options: FedSeg) -> None:
    learners = trial.plain_learners()
    server = Server(trial, learners, mean(options))
    steps = {name: ContrastiveStep(learner, options) for name, learner in learners.items()}
    for name, step in steps.items():
        learners[name].trainer.step = step

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        server.exchange(round_, updates)
        if round_ < trial.config.rounds:
            _average_projections(trial, steps, options)
            for step in steps.values():
                step.find_regions()

    play(learners, trial.rounds, exchange)
    trial.score_all(learners)
