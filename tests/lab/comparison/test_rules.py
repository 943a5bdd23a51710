"""Each published rule, on cases small enough to work out by hand."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.lab.comparison import rules
from secure_fl.lab.comparison.methods import Afa, Asmr, Balance, Cfl, Krum


def models(rows, images=None, previous=0.0):
    rows = np.array(rows, float)
    images = np.ones(len(rows)) if images is None else np.array(images, float)
    sites = tuple(f"site-{i}" for i in range(len(rows)))
    return rules.Models(rows, sites, images, previous + np.zeros(rows.shape[1]))


def crowd(honest, flipped, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=200) + 0.1 * rng.normal(size=(honest + flipped, 200))
    rows[honest:] *= -1
    return models(rows)


def test_krum_scores_by_the_n_minus_f_minus_2_nearest():
    line = np.array([[0.0], [1], [3], [6], [7.5]])
    # With two neighbours the scores: 10, 5, 13, 11.25, 22.5; with three 46, 30, 22, 36.25, 64.75.
    assert np.flatnonzero(rules.krum(line, Krum(), faulty=1)).tolist() == [1]
    assert np.flatnonzero(rules.krum(line, Krum(f=0), faulty=1)).tolist() == [2]
    assert np.flatnonzero(rules.krum(line, Krum(m=3), faulty=1)).tolist() == [0, 1, 3]
    assert np.flatnonzero(rules.krum(line, Krum(), faulty=4)).tolist() == [1]


def test_asmr_cuts_at_the_widest_gap_and_so_follows_the_majority():
    assert rules.asmr(crowd(4, 2), Asmr()).tolist() == [True] * 4 + [False] * 2
    assert rules.asmr(crowd(2, 4), Asmr()).tolist() == [False] * 2 + [True] * 4


def test_afa_drops_an_outlier_and_blocks_it_after_six_rounds():
    # Beta(3, 8) has 0.945 of its mass below a half, and Beta(3, 9) has 0.967.
    for bad_rounds, heard_again in ((5, True), (6, False)):
        afa = rules.AdaptiveAveraging(Afa())
        for _ in range(bad_rounds):
            assert afa.weights(crowd(5, 1))[-1] == 0
        assert (afa.weights(models(np.ones((6, 3))))[-1] > 0) == heard_again


def test_afa_weighs_by_trust_times_images():
    afa, same = rules.AdaptiveAveraging(Afa()), models(np.ones((3, 2)), images=[2, 4, 6])
    assert afa.weights(same) == pytest.approx([1, 2, 3])
    assert afa.weights(same) == pytest.approx(np.array([2, 4, 6]) * 4 / 7)


@given(st.integers(2, 6), st.integers(0, 10_000))
def test_the_bipartition_is_the_best_of_all_splits(count, seed):
    rows = np.random.default_rng(seed).normal(size=(count, 4))
    similarity = rows @ rows.T
    splits = [np.array(s) for s in itertools.product([True, False], repeat=count)][1:-1]
    side, across = rules.bipartition(similarity)
    assert across == similarity[side][:, ~side].max()
    assert across == pytest.approx(min(similarity[s][:, ~s].max() for s in splits))


@pytest.mark.parametrize("lasting", [True, False])
def test_cfl_expels_the_smaller_of_two_opposed_clusters(lasting):
    cfl = rules.Clustering(Cfl(lasting=lasting))
    assert cfl.choose(crowd(6, 0)).all()
    assert cfl.choose(crowd(4, 2)).tolist() == [True] * 4 + [False] * 2
    assert cfl.choose(crowd(6, 0)).sum() == (4 if lasting else 6)


def test_cfl_looks_at_updates_not_models():
    close = models([[10, 1], [10, 1.1], [10, -1]], previous=np.array([10, 0]))
    assert rules.Clustering(Cfl()).choose(close).tolist() == [True, True, False]


def test_balance_accepts_within_a_radius_that_shrinks():
    own, peers = np.array([10.0, 0]), np.array([[10.0, 1], [10, 2], [10, 3.1]])
    merged, near = rules.balance(own, peers, Balance(), progress=0)
    assert (merged.tolist(), near.tolist()) == ([10, 0.75], [True, True, False])
    assert rules.balance(own, peers, Balance(), math.log(2))[1].tolist() == [True, False, False]
    assert rules.balance(own, peers[2:], Balance(), 0)[0].tolist() == own.tolist()


@pytest.mark.parametrize(
    ("tau", "faulty", "expected"),
    [(1.5, 0, (1 + 1.5 - 1.5) / 4), (None, 1, (1 + 2 - 2) / 4), (None, 0, -97 / 4), (None, 3, 0)],
)
def test_scclip_bounds_how_far_each_peer_can_pull(tau, faulty, expected):
    own, peers = np.array([5.0]), np.array([[6.0], [7], [-95]])
    assert rules.self_centred_clipping(own, peers, tau, faulty) == pytest.approx(5 + expected)
