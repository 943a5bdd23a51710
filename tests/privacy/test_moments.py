import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from secure_fl.merge.scores import Moments, scores
from secure_fl.privacy.moments import contributions, noised_moments
from secure_fl.privacy.plan import make_plan
from tests.privacy.sites import paid_noise, study


def released(activations, multiplier):
    plan = replace(make_plan(study(), "a"), moment_noise_multiplier=multiplier)
    return noised_moments(activations, paid_noise(plan, "moments"), multiplier)


@given(arrays(np.float32, (3, 5), elements=st.floats(width=32)))
def test_no_patient_contributes_more_than_the_sensitivity(activations):
    rows = contributions(activations)
    assert (np.linalg.norm(rows, axis=1) <= math.sqrt(2) + 1e-12).all()
    assert np.array_equal(rows[:1], contributions(activations[:1]))


def test_noise_has_the_claimed_scale_and_the_reported_variance():
    units, patients, multiplier = 40_000, 100, 3.0
    moments = released(np.zeros((patients, units), np.float32), multiplier)
    claimed = multiplier * math.sqrt(2) * math.sqrt(units) / patients
    assert moments.mean.std() == pytest.approx(claimed, rel=0.03)
    assert moments.mean_noise_variance == pytest.approx(claimed**2)


def test_a_large_site_recovers_its_moments():
    activations = np.random.default_rng(0).normal([0.3, -0.3, 0, 0], 0.3, (50_000, 4))
    moments = released(activations, 8.0)
    assert moments.mean == pytest.approx([0.3, -0.3, 0, 0], abs=0.02)
    assert moments.std == pytest.approx([0.3] * 4, abs=0.02)


def test_noise_alone_leaves_nearly_every_unit_plainly_averaged():
    activations = np.random.default_rng(0).normal(0, 0.3, (600, 2000))
    noised = [released(activations, 8.0) for _ in range(2)]
    sources = [Moments(m.mean, m.std, math.sqrt(m.mean_noise_variance)) for m in noised]
    assert (scores(sources, 1.0)[:, 0] == 0.5).mean() > 0.98
