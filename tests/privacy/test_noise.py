"""The noise that is really added."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from secure_fl.privacy import randomness
from secure_fl.privacy.randomness import add_noise, gaussian


@pytest.fixture
def noise(monkeypatch):
    monkeypatch.setattr(randomness, "urandom", np.random.default_rng(0).bytes)
    return add_noise(np.zeros(2_000_003), 1)


def test_noise_is_normal_in_its_body_and_in_both_tails(noise):
    assert stats.kstest(noise[:200_000], "norm").pvalue > 1e-3
    assert noise.std() == pytest.approx(1, abs=0.002)
    outer = np.array([2.5, 3, 3.2, 3.3, 3.4, 3.6, 4, np.inf])
    edges = np.concatenate([-outer[::-1], np.linspace(-2, 2, 21), outer])
    expected = len(noise) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(noise, edges)[0], expected).pvalue > 1e-3


def test_no_value_is_left_out_and_no_stretch_of_noise_follows_from_another(noise):
    assert (noise[-1000:] != 0).all()
    for values in (noise, np.abs(noise) - np.abs(noise).mean()):
        at_each_lag = np.fft.irfft(np.abs(np.fft.rfft(values, 2**21)) ** 2)
        assert np.abs(at_each_lag[1:]).max() < 6 / math.sqrt(len(values)) * at_each_lag[0]


def test_noise_has_fresh_keys_from_the_system_and_ignores_every_seed(monkeypatch):
    keys, urandom = [], randomness.urandom
    monkeypatch.setattr(randomness, "urandom", lambda size: keys.append(size) or urandom(size))

    def drawn():
        np.random.seed(0)
        torch.manual_seed(0)
        keys.clear()
        return add_noise(np.zeros(1000), 1)

    assert (drawn() == drawn()).mean() < 0.01
    assert set(keys) == {32}


def test_noise_reaches_values_in_any_layout_and_leaves_the_given_ones_alone():
    values = np.zeros((300, 400)).T
    assert add_noise(values, 1).std(axis=0).min() > 0.7
    assert not values.any()


@pytest.mark.parametrize("deviation", [1e-300, 1e-45, 1, 1e38, 1e300])
def test_noised_values_lie_on_one_grid_whatever_they_were_before(deviation):
    values = deviation * np.random.default_rng(0).normal(0, 1000, 20_000)
    noised = add_noise(values, deviation)
    assert (noised / deviation - values / deviation).std() == pytest.approx(1, abs=0.035)
    steps = noised / deviation * 2**20
    assert np.abs(steps - np.rint(steps)).max() < 1e-4


@pytest.mark.parametrize("deviation", [0, -1, math.inf, math.nan])
def test_no_sum_is_released_without_noise(deviation):
    with pytest.raises(ValueError, match="deviation"):
        add_noise(np.zeros(3), deviation)


@pytest.fixture
def drawn(monkeypatch):
    """The normal number that three given words yield. Only a tail uses the last two."""

    def of(*words):
        left = iter(word % 2**64 for word in words)
        monkeypatch.setattr(randomness, "_bits", lambda size, _: np.uint64([next(left)] * size))
        return gaussian(1)[0]

    return of


def test_far_out_in_its_tails_noise_is_still_finer_than_the_grid(drawn):
    top = 2**63 - 1
    assert 12 < drawn(top, 0, 0) == -drawn(-top - 1, 0, 0) < math.inf
    assert 0 < drawn(top, 0, 2**50) - drawn(top, 0, 2**50 + 2**12) < 2.0**-40


def test_the_body_of_the_noise_is_exact_and_meets_the_tails_without_a_gap(drawn):
    edge = 2**63 - 2**53
    for word in (-edge, *np.random.default_rng(0).integers(-edge, edge, 200).tolist(), edge):
        exact = math.copysign(stats.norm.isf((2**63 - abs(word)) / 2**64), word)
        assert abs(drawn(word, 0, 0) - exact) < 2.0**-40
    assert abs(drawn(edge, 0, 0) - drawn(edge + 2**10, -1, -1)) < 2.0**-40
