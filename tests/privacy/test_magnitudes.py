"""Clipping and noise at every magnitude that a gradient or a setting can have."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from secure_fl.config.limits import RANGES
from secure_fl.errors import ConfigError
from secure_fl.privacy import randomness
from secure_fl.privacy.plan import make_plan
from secure_fl.privacy.step import clipped_sum, noised_gradient
from tests.privacy.sites import Layers, Site, independent_epsilon, paid_noise, study

seeded = settings(derandomize=True, max_examples=150, deadline=None)


def powers(low, high):
    return st.floats(math.log10(low), math.log10(high)).map(lambda exponent: 10.0**exponent)


def gradient(magnitudes, size, seed):
    rng = np.random.default_rng(seed)
    values = rng.choice(magnitudes, size) * rng.choice([-1, 1], size) * rng.uniform(1, 3, size)
    return torch.tensor(values).float()


magnitudes = st.lists(powers(1e-45, 1e38), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def plan():
    return make_plan(study(), "a")


@seeded
@given(magnitudes, powers(1e-46, 1e6), st.integers(1, 3000), st.integers(1, 3))
@example([1e-45], 1e-46, 3000, 1)
@example([1e-24], 1e-32, 1000, 1)
@example([1e38], 1e-6, 3000, 3)
@example([1e-45, 1e38], 1e6, 3000, 1)
def test_a_clipped_norm_is_within_its_bound(magnitudes, bound, size, images):
    rows = torch.stack([gradient(magnitudes, size, seed) for seed in range(images)])
    total = clipped_sum([range(images)], lambda at: rows[at], bound, torch.zeros(size), chunk=2)
    norm = math.hypot(*total.tolist())
    assert norm <= bound
    if images == 1:
        assert norm == pytest.approx(min(bound, math.hypot(*rows[0].tolist())), rel=2e-5, abs=0)


@seeded
@given(st.lists(magnitudes, min_size=2, max_size=9), powers(1e-40, 1e6), st.booleans())
def test_one_patient_more_moves_the_sum_by_at_most_the_bound(each, bound, alone):
    rows = torch.stack([gradient(sizes, 50, seed) for seed, sizes in enumerate(each)])
    patients, zero = [[i] for i in range(len(rows))], torch.zeros(50)
    with_it, without = (
        clipped_sum(some, lambda at: rows[at], bound, zero, chunk=4, alone=alone)
        for some in (patients, patients[1:])
    )
    assert math.hypot(*(with_it - without).tolist()) <= bound


@seeded
@given(powers(*RANGES["dp.clip_norm"]), powers(0.01, 1e7), powers(1e-4, 1), st.integers(1, 3000))
@example(1e-6, 0.01, 1, 3000)
@example(1e6, 1e7, 1e-4, 1)
def test_the_optimiser_gets_noise_of_the_claimed_scale(plan, clip, multiplier, rate, patients):
    plan = replace(plan, clip_norm=clip, noise_multiplier=multiplier, sample_rate=rate)
    zero = torch.zeros(10_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(randomness, "urandom", np.random.default_rng(patients).bytes)
        patch.setattr("secure_fl.privacy.step.draw", lambda *_: [])
        noised = noised_gradient(
            plan, [[0]] * patients, None, zero, 4, paid_noise(plan, "gradients")
        )
    noise = noised.double().numpy() * rate * patients / (clip * multiplier)
    assert noise.std() == pytest.approx(1, abs=0.035)
    assert stats.kstest(noise, "norm").pvalue > 1e-6
    # Adam squares it.
    assert 0 < noised.square().median() <= noised.square().max() < math.inf


@pytest.mark.parametrize(
    ("dp", "rounds"),
    [
        ({"epsilon": 0.05, "delta": 1e-10, "sample_rate": 1, "steps": 10}, 10),
        ({"epsilon": 0.05, "delta": 0.5, "sample_rate": 1e-4, "steps": 1}, 1),
        ({"epsilon": 1000, "delta": 1e-10, "sample_rate": 1, "steps": 1}, 1),
        ({"epsilon": 1, "delta": 1e-5, "sample_rate": 1e-4, "steps": 1}, 1),
    ],
)
def test_plans_at_the_ends_of_the_ranges_keep_their_epsilon(dp, rounds):
    plan = make_plan(study(dp, rounds=rounds, merge="average"), "a")
    assert 0.01 <= plan.noise_multiplier <= 1e7
    if plan.sample_rate == 1:
        mu = math.sqrt(plan.steps * rounds) / plan.noise_multiplier
        ends = stats.norm.logcdf(-plan.epsilon / mu + np.array([mu, -mu]) / 2)
        assert math.exp(ends[0]) - math.exp(plan.epsilon + ends[1]) <= plan.delta
    else:
        assert independent_epsilon([plan.gradients], plan.delta) <= plan.epsilon


class Faint(nn.Module):
    """Mixes the images of a batch, at a scale whose square is 0 in single precision."""

    def forward(self, x):
        return 1e-26 * (x - x.mean(0))


def test_a_layer_that_mixes_patients_cannot_hide_behind_tiny_gradients(tmp_path):
    network = Layers(nn.Conv2d(1, 2, 1), Faint())
    network.last.requires_grad_(False)
    with pytest.raises(ConfigError, match="Faint"):
        Site(study(), [1] * 4, tmp_path, network)


@pytest.mark.parametrize(
    ("model", "most"),
    [({"arguments": {"act": "relu"}}, 1), ({"frozen": ["norm"]}, 1), ({}, 2)],
)
def test_in_a_network_that_the_study_shapes_no_two_patients_share_a_batch(tmp_path, model, most):
    config = study({"sample_rate": 1, "steps": 1}, model={"backbone": "unet", **model})
    site, batches = Site(config, [2] * 4, tmp_path), []

    def fetch(positions):
        batches.append({position // 2 for position in positions})
        assert not torch.backends.cudnn.allow_tf32
        return site.fetch(positions)

    site.privacy.train_round(1, site.optimiser, fetch)
    assert max(map(len, batches)) == most
    assert torch.backends.cudnn.allow_tf32
