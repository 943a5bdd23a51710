"""Whole studies in which the probe learns from joint steps."""

import numpy as np
import torch

from secure_fl import load_model
from secure_fl.data.site import load_site
from secure_fl.models.probe import Probe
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
