from types import SimpleNamespace

import numpy as np
import pytest

from secure_fl.merge.ownership import NO_UNIT, Ownership
from secure_fl.training.tailoring import tailored
from tests.training.test_learner import learners, play

UNITS = Ownership(2, np.array([0, 1, NO_UNIT], np.int32))


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        (None, [0.25, 0.85, 0.25]),
        (lambda share: (1 - share, 1 - share), [0.25, 0.85, 0.25]),
        (lambda share: (1 + share, 1 - share), [0, 0, 0]),
        (lambda share: (abs(share - 0.6), 0.9), [0.5, 0.9, 0.5]),
        (lambda share: (2 - share, share), [1, 1, 1]),
        (lambda share: (np.nan if share else 1, 0), [0, 0, 0]),
    ],
)
def test_a_site_keeps_a_quarter_of_its_tuning_unless_loss_and_score_agree_on_another_share(
    judge, expected
):
    def observe(weights):
        loss, score = judge(weights[0])
        return SimpleNamespace(loss=loss, score=score)

    shared, tuned = np.zeros(3, np.float32), np.ones(3, np.float32)
    found = tailored(shared, tuned, UNITS, np.array([0, 0.8]), judge and observe)
    np.testing.assert_allclose(found.weights, expected)


def test_sites_share_one_model_until_each_tailors_it_once():
    sites = learners([None] * 2, rounds=2, fca={"tailoring": 0.5}, screening="none")
    play(sites, 1), play(sites, 2)
    np.testing.assert_allclose(sites[0].weights(), sites[1].weights(), atol=1e-6)
    stored, shared = sites[0].state(), sites[0].weights()
    sites[0].tailor()
    own = sites[0].weights()
    assert np.abs(own - shared).max() > 1e-3
    sites[0].tailor()
    np.testing.assert_array_equal(sites[0].weights(), own)
    sites[0].restore(stored)
    sites[0].tailor()
    np.testing.assert_array_equal(sites[0].weights(), own)
