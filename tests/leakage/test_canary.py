import itertools

import numpy as np
import pytest
import torch

from secure_fl.errors import ConfigError
from secure_fl.federation import noise
from secure_fl.leakage.canary import canary_audit
from secure_fl.privacy import spending, step
from tests.privacy.sites import study


def config(**settings):
    dp = {"epsilon": 1, "sample_rate": 0.75, "steps": 1}
    return study(dp, rounds=3, training={"batch_size": 64}, **settings)


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_honest_training_stays_below_its_claim_and_leaves_nothing(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    sites = [{"name": "a", "data": "no-such-folder"}]
    result = canary_audit(config(task=task, sites=sites), "a", canaries=400)
    assert 0.98 <= result.claimed_epsilon <= 1 < result.ceiling
    assert not result.violated
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_secretly_removed_noise_contradicts_an_epsilon_of_1(monkeypatch):
    monkeypatch.setattr(spending, "add_noise", lambda values, _: values.astype(np.float32))
    result = canary_audit(config(), "a")
    assert result.lower_bound > 2
    assert result.violated
    assert "contradicted" in result.sentence


def test_secretly_removed_clipping_contradicts_it_too(monkeypatch):
    monkeypatch.setattr(step, "_CLIP_MARGIN", 1e12)
    assert canary_audit(config(), "a").violated


@pytest.mark.parametrize("dp", [{"epsilon": 8}, {"clip_norm": 1e-32, "sample_rate": 0.02}])
def test_a_norm_in_single_precision_is_noticed_whatever_the_settings(monkeypatch, dp):
    settings = study({"epsilon": 1, "steps": 1, **dp}, rounds=1)
    assert not canary_audit(settings, "a", canaries=20).violated
    norm = torch.linalg.vector_norm

    def in_single_precision(values, *arguments, **options):
        return norm(values.float(), *arguments, **options).to(values.dtype)

    monkeypatch.setattr(torch.linalg, "vector_norm", in_single_precision)
    result = canary_audit(settings, "a", canaries=20)
    assert result.violated
    assert "Very small gradients are not protected" in result.sentence


def test_a_site_without_dp_has_no_claim_to_audit():
    with pytest.raises(ConfigError, match="without DP"):
        canary_audit(config().model_copy(update={"dp": None}), "a")


def sharing(sites):
    dp = {"epsilon": 1, "sample_rate": 1, "steps": 1, "method": "joint", "noise": "shared"}
    everyone = [{"name": f"s{number}", "data": "x"} for number in range(sites)]
    return study(dp, rounds=2, sites=everyone, training={"batch_size": 64})


@pytest.mark.parametrize("sites", [3, 20])
def test_the_sum_that_a_colluder_sees_fails_if_one_site_leaves_out_its_share(monkeypatch, sites):
    honest = canary_audit(sharing(sites), "s0", canaries=40)
    assert honest.noise_found == pytest.approx(1, abs=0.1)
    assert not honest.violated
    calls, draw = itertools.count(), noise.integer_noise

    def one_in_each_sum_is_missing(secret, size, deviation):
        return draw(secret, size, deviation) * bool(next(calls) % (sites - 1))

    monkeypatch.setattr(noise, "integer_noise", one_in_each_sum_is_missing)
    result = canary_audit(sharing(sites), "s0", canaries=40)
    assert result.violated
    assert "of the noise that was promised" in result.sentence


def test_removed_clipping_shows_in_the_sum(monkeypatch):
    monkeypatch.setattr(step, "_CLIP_MARGIN", 1e12)
    assert canary_audit(sharing(3), "s0").lower_bound > 2
