from copy import deepcopy
from dataclasses import replace
from functools import cache

import monai
import numpy as np
import pytest
import torch

from secure_fl.config.study import StudyConfig
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError
from secure_fl.simulation.faults import fires
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.tasks.table import task_of
from secure_fl.training import learner
from secure_fl.update import Source, Update
from tests.studies import tiny_study

TINY = {"backbone": "unet", "arguments": {"channels": [8, 8], "strides": [2], "num_res_units": 1}}


def learners(faults=(None,), training=(), **settings):
    config = StudyConfig(
        classes=["background", "organ"],
        image_size=[16, 16],
        channels=1,
        model=TINY,
        training={"steps": 6, "learning_rate": 0.02, **dict(training)},
        sites=[{"name": f"s{i}", "data": "phantom:0", "fault": f} for i, f in enumerate(faults)],
        cohort_size=1,
        allow_peer_visibility=True,
        **settings,
    )
    return [FaultyLearner(config, site, load_site(config, site)) for site in config.sites]


def play(sites, round_):
    updates = [site.train(round_).update for site in sites]
    return [
        site.merge(round_, [Source(j, 1, u) for j, u in enumerate(updates) if j != i])
        for i, site in enumerate(sites)
    ]


@cache
def warm_states():
    sites = learners([None] * 3)
    for round_ in range(1, 5):
        play(sites, round_)
    return [site.state() for site in sites]


def warmed_up(kind, **settings):
    """Two honest sites, and one whose fault starts now, in round 5."""
    sites = learners([None, None, {"kind": kind, "start_round": 5}], **settings)
    for site, state in zip(sites, warm_states(), strict=True):
        site.restore(deepcopy(state))
    return sites


def after_warm_up(kind, **settings):
    """What an honest site makes of an honest and a faulty peer."""
    return play(warmed_up(kind, **settings), 5)[0].decisions


def test_loss_is_monais_dice_plus_cross_entropy_on_each_image():
    logits, labels = torch.randn(3, 4, 5, 6), torch.randint(4, (3, 5, 6))
    reference = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    expected = [reference(x[None], y[None, None]) for x, y in zip(logits, labels, strict=True)]
    task = task_of(tiny_study(classes=list("abcd")))
    torch.testing.assert_close(task.losses(logits, labels), torch.stack(expected))


def test_ntk_accepts_a_flipped_head_and_guarded_rejects_it():
    assert [d.accepted for d in after_warm_up("head_flip", screening="ntk")] == [True, True]
    honest, flipped = after_warm_up("head_flip", screening="guarded")
    assert honest.accepted
    assert (flipped.reason, flipped.agreement > 0.9) == ("raises_loss", True)


@pytest.mark.parametrize("kind", ["noise", "sign_flip", "random"])
def test_guarded_rejects_a_faulty_peer_and_keeps_the_honest_one(kind):
    assert [d.accepted for d in after_warm_up(kind)] == [True, False]


def test_flipped_labels_are_rejected_by_their_second_round_and_before_they_do_harm():
    sites = learners([None, None, {"kind": "label_flip", "start_round": 5}])
    before, first, second = [play(sites, round_)[0] for round_ in range(1, 7)][-3:]
    assert first.validation_score > before.validation_score - 0.02
    assert [d.accepted for d in second.decisions] == [True, False]


def test_screening_takes_one_pass_for_an_ordinary_candidate_and_two_more(monkeypatch):
    sites = learners([None] * 3, merge="average")
    play(sites, 1)
    passes, observe = [], learner.observe
    monkeypatch.setattr(learner, "observe", lambda *a: passes.append(1) or observe(*a))
    play(sites, 2)
    assert len(passes) == 3 * (2 + 2)


def test_gamma_decays_the_merge_step_from_one():
    (site,) = learners(merge="average", screening="none", gamma=0.5)
    for round_, step in ((1, 1.0), (3, 0.25)):
        own = site.train(round_).update
        site.merge(round_, [Source(1, 1, Update(own.weights + 0.2, own.moments))])
        np.testing.assert_allclose(site.weights() - own.weights, 0.1 * step, atol=1e-6)


def test_a_non_finite_round_is_rolled_back_with_its_optimiser():
    (site,) = learners([{"kind": "nan", "start_round": 2}])
    play([site], 1)
    before, weights = site.state(), site.weights()
    trained = site.train(2)
    assert trained.rollback == "non_finite"
    np.testing.assert_array_equal(trained.update.weights, weights)
    np.testing.assert_equal(site.state().arrays, before.arrays | {"start": weights})


def test_repeated_saturation_names_the_setting():
    (site,) = learners(quantisation={"weights": 1e-4})
    assert [site.train(round_).rollback for round_ in (1, 2)] == ["out_of_range"] * 2
    with pytest.raises(ConfigError, match=r"quantisation\.weights.*Raise it"):
        site.train(3)


@pytest.mark.parametrize("merge", ["fca_smooth", "average"])
def test_a_restored_learner_goes_on_exactly(merge):
    first, second = (learners([None] * 2, merge=merge) for _ in range(2))
    play(first, 1)
    for a, b in zip(first, second, strict=True):
        b.restore(a.state())
    play(first, 2), play(second, 2)
    np.testing.assert_array_equal(first[0].weights(), second[0].weights())


def test_a_channels_last_model_is_restored_with_its_optimiser():
    (first,), (second,) = learners(), learners()
    for site in (first, second):
        site.network.to(memory_format=torch.channels_last)
    first.train(1)
    # A checkpoint holds every array in C order.
    stored = {name: np.asarray(array, order="C") for name, array in first.state().arrays.items()}
    second.restore(replace(first.state(), arrays=stored))
    first.train(2), second.train(2)
    np.testing.assert_array_equal(first.weights(), second.weights())


def test_local_units_leave_the_upload_and_stay_as_trained():
    sites = learners([None] * 2, merge="fca_binary", screening="none")
    play(sites, 1)
    whole = sites[0].shared_parameters
    mask = np.arange(len(sites[0].votes())) % 2 == 0
    for site in sites:
        site.adopt(mask)
    updates = [site.train(2).update for site in sites]
    assert len(updates[0].weights) == sites[0].shared_parameters < 0.7 * whole
    assert not len(updates[0].moments)
    trained = sites[0].weights()
    sites[0].merge(2, [Source(1, 1, updates[1])])
    kept = np.isclose(sites[0].weights(), trained, atol=1e-7, rtol=0)
    assert whole - len(updates[0].weights) <= kept.sum() < 0.7 * whole


def test_the_proximal_term_holds_training_near_the_last_merged_model():
    free, held = (learners(training={"proximal": mu})[0].train(1).update for mu in (0, 50))
    assert np.linalg.norm(held.weights) < 0.6 * np.linalg.norm(free.weights)


def test_a_fault_fires_from_its_start_round_with_its_probability():
    (site,) = learners([{"kind": "dynamic", "start_round": 11, "probability": 0.3}])
    kinds = [fires(site.config, site.site, round_) for round_ in range(1, 511)]
    assert set(kinds[:10]) == {None}
    assert set(kinds) == {None, "noise", "sign_flip", "random"}
    assert 120 < sum(kind is not None for kind in kinds) < 180
