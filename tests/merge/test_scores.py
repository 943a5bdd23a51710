import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from secure_fl.merge.scores import Moments, scores, specificity


@st.composite
def sources(draw):
    units = draw(st.integers(1, 8))
    one = st.builds(
        Moments,
        mean=arrays(np.float64, units, elements=st.floats(-1e6, 1e6)),
        std=arrays(np.float64, units, elements=st.floats(0, 1e6)),
        noise=st.floats(0, 100),
        missing=st.booleans(),
    )
    return draw(st.lists(one, min_size=1, max_size=6))


@given(sources(), st.floats(1e-6, 1e9))
def test_every_score_row_is_a_distribution(moments, temperature):
    score = scores(moments, temperature)
    assert (score >= 0).all()
    np.testing.assert_allclose(score.sum(axis=1), 1)
    assert ((specificity(score) >= 0) & (specificity(score) <= 1)).all()


def test_scores_are_the_gaussian_posterior():
    own, other = (
        Moments(np.array([0.0]), np.array([1.0])),
        Moments(np.array([3.0]), np.array([2.0])),
    )
    odds = np.exp(-9 / (2 * 2.5))
    np.testing.assert_allclose(scores([own, other], 1.0), [[1 / (1 + odds), odds / (1 + odds)]])


def _sites(offsets, patients=30):
    rng = np.random.default_rng(0)
    return [Moments.of(rng.normal(offset, 1, (patients, len(offset)))) for offset in offsets]


def test_scores_separate_site_specific_from_common_units():
    specific = np.arange(200) < 50
    value = specificity(scores(_sites([4.0 * site * specific for site in range(3)]), 1.0))
    assert value[specific].min() > 0.25 > value[~specific].max()


def test_identical_sites_leave_nearly_all_units_global():
    value = specificity(scores(_sites([np.zeros(500)] * 3, patients=14), 1.0))
    assert (value > 0.25).mean() < 0.01


def test_differences_within_the_dp_noise_give_plain_averaging():
    rng = np.random.default_rng(0)
    noised = [Moments(rng.normal(0, 2, 1000), np.full(1000, 0.1), noise=2.0) for _ in range(3)]
    assert np.isclose(scores(noised, 1.0), 1 / 3).all(axis=1).mean() > 0.98


@pytest.mark.parametrize("silent", [0, 1])
def test_a_site_without_moments_is_averaged_plainly(silent):
    moments = _sites([np.zeros(4), np.full(4, 9.0)])
    moments[silent] = Moments.unknown(4)
    np.testing.assert_allclose(scores(moments, 1.0), 0.5)


def test_one_silent_member_marks_the_whole_cohorts_moments():
    vectors = [m.to_vector(16) for m in [*_sites([np.zeros(4)] * 63), Moments.unknown(4)]]
    assert Moments.from_vector(np.mean(vectors, axis=0)).missing
    assert not Moments.from_vector(np.mean(vectors[:-1], axis=0)).missing


def test_a_few_stray_moments_are_clipped_and_many_are_left_for_the_upload_to_refuse():
    mean, std = np.array([np.nan, 1e30, *[0] * 10]), np.array([np.inf, *[1] * 11])
    assert Moments(mean, std).to_vector(16).tolist() == [0, 16, *[0] * 10, 16, *[1] * 11, 0, 0]
    assert 2e-3 < Moments(mean, std).to_vector(1e-3).max() < np.inf
