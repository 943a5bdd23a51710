from dataclasses import replace

import numpy as np
import pytest

from secure_fl.config.learning import GuardConfig
from secure_fl.merge.ownership import Ownership
from secure_fl.screening.reach import Reach
from secure_fl.screening.screen import Behaviour, guarded, tolerated_loss
from secure_fl.training.merging import Merger, Own
from secure_fl.update import Source, Update
from tests.studies import tiny_study


def behaviour(loss, features=0):
    """Models with different `features` have kernels that disagree."""
    rows = np.random.default_rng(features).standard_normal((500, 4)).astype(np.float32)
    return Behaviour(loss, 0.5, 8, 1.3, rows[:8], rows)


@pytest.mark.parametrize(
    ("candidate", "stepped", "tolerated", "reason"),
    [
        (behaviour(0.3, features=1), 9.0, None, "accepted"),
        (behaviour(0.55, features=1), 0.5, None, "accepted"),
        (behaviour(0.9, features=1), 0.5, None, "disagrees"),
        (behaviour(0.9, features=1), 0.7, 0.75, "in_step"),
        (behaviour(0.9), 0.8, 0.75, "different"),
        (behaviour(5.0, features=1), 0.7, 0.75, "different"),
        (behaviour(5.0), 0.7, None, "raises_loss"),
        (behaviour(float("nan")), 0.5, 0.75, "non_finite"),
    ],
)
def test_what_a_site_with_a_loss_of_one_half_makes_of(candidate, stepped, tolerated, reason):
    found = guarded(
        behaviour(0.5),
        candidate,
        lambda: stepped,
        GuardConfig(),
        first_round=False,
        tolerated=tolerated,
    )
    assert found.reason == reason


def test_one_validation_patient_is_given_a_wider_margin():
    one, many = (replace(behaviour(0.4), patients=n) for n in (1, 64))
    assert tolerated_loss(one, 0.1, GuardConfig()) > tolerated_loss(many, 0.1, GuardConfig()) > 0.5


def test_bad_merges_never_become_the_yardstick():
    own = replace(behaviour(0.4), guessing_loss=1.8)
    limits = [tolerated_loss(own, 1.62, GuardConfig(), round_) for round_ in (1, 6)]
    assert 1.1 >= limits[0] > limits[1] > tolerated_loss(own, 0.4, GuardConfig())


def test_a_large_change_to_a_small_tensor_is_out_of_reach():
    start, step = np.zeros(1002, np.float32), np.full(1002, 0.01, np.float32)
    reach = Reach(start, step, [1000, 2])
    assert reach.covers(-2 * step)
    assert not reach.covers(np.append(step[:1000], [0.2, 0.2]))


def test_a_poor_site_takes_a_better_model_even_if_their_mean_is_worse_than_both():
    def observe(weights):
        return behaviour({0: 1.0, 1: 0.3}.get(weights[0], 3.0), features=int(weights[0]))

    own, better = (Update(np.full(2, w, np.float32), np.zeros(0)) for w in (0, 1))
    units = Ownership(1, [np.zeros(2, np.int32)])
    merger = Merger(tiny_study(merge="average"), units, observe, partial=False)
    outcome = merger.merge(2, Own(own, behaviour(1.0), None, 1.0), [Source(0, 2, better)])
    assert outcome.weights.tolist() == [1, 1]
    assert outcome.decisions[0].accepted
