"""Whole studies in which the probe learns from joint steps."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from secure_fl import load_model
from secure_fl.data.site import load_site
from secure_fl.federation import noise
from secure_fl.models.build import build_network
from secure_fl.models.probe import Probe
from secure_fl.privacy.randomness import integer_noise
from secure_fl.training.parameters import Parameters
from secure_fl.training.probe_descent import ProbeDescent
from tests.federation.harness import Rig
from tests.studies import tiny_study


def test_it_encodes_once_finds_the_centre_and_learns(tmp_path, monkeypatch, probe):
    encoded, parts, encode, part = [], [], Probe._tokens, ProbeDescent.part

    def counted(self, images, blocks):
        encoded.append(len(images))
        return encode(self, images, blocks)

    def watched(self, drawn, step):
        before = len(encoded)
        total = part(self, drawn, step)
        parts.append((step, len(encoded) - before))
        assert 0 < np.linalg.norm(total) <= len(drawn) * self._dp.clip_norm
        return total

    monkeypatch.setattr(Probe, "_tokens", counted)
    monkeypatch.setattr(ProbeDescent, "part", watched)
    # Seeded noise, or the scores of these few test patients would differ from run to run.
    secrets = (number.to_bytes(32) for number in itertools.count())
    monkeypatch.setattr(
        noise, "integer_noise", lambda _, *rest: integer_noise(next(secrets), *rest)
    )
    dp = {"epsilon": 1000, "noise": "shared", "sample_rate": 1}
    config = tiny_study(4, model=probe, dp=dp, image_size=[24, 24], at={3: {"role": "test_only"}})
    summary = Rig(tmp_path, learners=None).simulate(config)
    assert {step for step, images in parts if images} == {0}
    assert min(site.metrics["dice"] for site in summary.sites.values()) > 0.6
    first, last = (load_model(tmp_path / "sites" / f"site-{n}" / "model").network for n in "ad")
    torch.testing.assert_close(first.state_dict(), last.state_dict(), atol=0, rtol=0)
    samples = [s for site in config.sites[:3] for s in load_site(config, site).train.samples]
    features = first.encode(torch.from_numpy(np.stack([each.image for each in samples])))
    true = first.mean_token(features).mean(0)
    assert (first.centre.weight - true).norm() < 0.4 * true.norm()


@pytest.mark.parametrize(("second", "turns_back"), [(-0.1, True), (0.1, False)])
def test_a_gradient_against_the_momentum_turns_the_descent_at_once(probe, second, turns_back):
    config = tiny_study(model=probe, dp={"epsilon": 8}, image_size=[24, 24], rounds=1)
    parameters = Parameters(network := build_network(config))
    descent = ProbeDescent(network, SimpleNamespace(parameters=parameters), None, config, config.dp)
    gradient = np.full(len(parameters.initial), 1e-3)
    descent.apply(gradient, 0.0, 0)
    first = parameters.read()
    descent.apply(second * gradient, 0.0, 1)
    assert ((parameters.read() - first) @ first < 0) == turns_back
