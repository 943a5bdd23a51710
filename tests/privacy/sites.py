"""Tiny sites and models for the tests of DP."""

from functools import partial

import numpy as np
import torch
from torch import nn

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import Sample, SiteData, Split
from secure_fl.models.network import Network
from secure_fl.privacy.spending import Budget, open_budget
from secure_fl.tasks.table import task_of
from secure_fl.training.private import open_privacy

TINY_UNET = {
    "backbone": "unet",
    "arguments": {"channels": [4, 8], "strides": [2], "num_res_units": 0},
}


def study(dp=None, **settings):
    usual = {
        "classes": ["background", "organ"],
        "image_size": [8, 8],
        "channels": 1,
        "model": TINY_UNET,
        "sites": [{"name": name, "data": "phantom:1"} for name in "abc"],
        "rounds": 5,
        "dp": {"epsilon": 8, "sample_rate": 0.5, "steps": 2, "method": "separate", **(dp or {})},
    }
    return StudyConfig.model_validate({**usual, **settings})


def split(config, images_each, seed=0):
    """Noise, with labels that only memory can predict."""
    rng = np.random.default_rng(seed)
    shape = config.image_size if config.task == "segmentation" else ()
    samples = [
        Sample(
            rng.random((config.input_channels, *config.image_size), np.float32),
            np.asarray(rng.integers(len(config.classes), size=shape), np.uint8),
        )
        for _ in range(sum(images_each))
    ]
    groups = np.split(np.arange(len(samples)), np.cumsum(images_each)[:-1])
    return Split(samples, tuple(tuple(group.tolist()) for group in groups if len(group)))


def site_data(config, images_each, val=2, test=2):
    return SiteData(
        split(config, images_each), split(config, [1] * val, 1), split(config, [1] * test, 2)
    )


def fetcher(network, samples):
    def fetch(positions):
        images = torch.stack([torch.tensor(samples[i].image) for i in positions])
        labels = torch.stack([torch.tensor(samples[i].label) for i in positions])
        with torch.no_grad():
            return network.encode(images), labels.long()

    return fetch


def privacy_of(config, data, folder, **limits):
    """The first site's DP, with its ledger in `folder`."""
    site = config.sites[0]
    budget_for = partial(open_budget, config, site.name, folder=folder, **limits)
    return open_privacy(config, site, data, budget_for)


def paid_noise(plan, kind):
    """The noise that a budget adds to one sum under `plan`, as if that had been charged."""
    budget = Budget(plan, None, "run", plan.epsilon, plan.delta)
    budget.paid[kind] = 1
    return partial(budget.noised, kind)


class Layers(Network):
    """The given layers, then a head on two channels."""

    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.last = nn.Conv2d(2, 2, 1)

    @property
    def head(self):
        return self.last

    def decode(self, features):
        return self.last(self.body(features[0]))


class Site:
    """A site under DP that notes what it fetches and what its optimiser is handed."""

    def __init__(self, config, images_each, folder, network=None, **limits):
        self.data = site_data(config, images_each)
        self.privacy = privacy_of(config, self.data, folder, **limits)
        self.network = network or Layers(nn.Conv2d(1, 2, 1))
        self.privacy.bind(self.network, task_of(config).losses)
        self.optimiser = torch.optim.SGD(self.network.trainable().values(), lr=0.0)
        self.optimiser.register_step_pre_hook(lambda *_: self.note_step())
        self.gradients, self.draws, self._fetched = [], [], []

    def train(self, round_=1):
        self.privacy.train_round(round_, self.optimiser, self.fetch)

    def fetch(self, positions):
        self._fetched += positions
        return fetcher(self.network, self.data.train.samples)(positions)

    def note_step(self):
        parameters = self.network.trainable().values()
        self.gradients.append(torch.cat([p.grad.flatten() for p in parameters]))
        self.draws.append(self._fetched)
        self._fetched = []


def independent_epsilon(releases, delta, mesh=1e-3):
    """By Google's accountant."""
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(value_discretization_interval=mesh)
    for release in releases:
        event = dp.GaussianDpEvent(release.noise_multiplier)
        if release.sample_rate < 1:
            event = dp.PoissonSampledDpEvent(release.sample_rate, event)
        accountant.compose(event, release.count)
    return accountant.get_epsilon(delta)
