"""Noise and sampling cannot be seeded, so the margins here are six deviations or more."""

from dataclasses import replace
from functools import reduce
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from secure_fl.errors import ConfigError, RunError
from secure_fl.federation.failures import code_of
from secure_fl.models.devices import without_tf32
from secure_fl.privacy import randomness
from secure_fl.privacy.ledger import LedgerError, read_ledger
from secure_fl.privacy.spending import BudgetSpent
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.simulation.simulate import simulate
from secure_fl.training.learner import Learner
from secure_fl.training.parameters import flatten
from tests.privacy.sites import Layers, Site, independent_epsilon, privacy_of, site_data, study
from tests.studies import tiny_study


def wide():
    return Layers(nn.Conv2d(1, 20_000, 1), nn.Conv2d(20_000, 2, 1))


def spend_all(site):
    rounds = 0
    while site.privacy.budget.can_afford(site.privacy.plan.gradients):
        rounds += 1
        site.train(rounds)
    site.privacy.budget.close()
    return rounds


def test_the_noise_really_added_has_the_claimed_scale(tmp_path):
    site = Site(study({"clip_norm": 0.3}, image_size=[2, 2]), [1] * 6, tmp_path, wide())
    site.train()
    charged = read_ledger(tmp_path).entries[0].release
    first, second = (g.numpy() * 0.5 * 6 / (0.3 * charged.noise_multiplier) for g in site.gradients)
    assert first.std() == pytest.approx(1, abs=0.02)
    assert stats.kstest(first, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.025


def test_an_empty_draw_adds_noise_and_counts(tmp_path, monkeypatch):
    real = randomness.uniform
    monkeypatch.setattr(
        randomness, "uniform", lambda n, *keys: real(n, *keys) if keys else np.ones(n)
    )
    config = study({"sample_rate": 0.1, "steps": 1, "clip_norm": 1}, image_size=[2, 2])
    site = Site(config, [1] * 10, tmp_path, wide())
    site.train()
    assert site.draws == [[]]
    assert site.gradients[0].std() == pytest.approx(site.privacy.plan.noise_multiplier, rel=0.02)
    assert [release.count for release in read_ledger(tmp_path).releases()] == [1]
    assert site.privacy.epsilon() > 0


def test_patients_not_slices_are_drawn_at_the_accounted_rate(tmp_path):
    config = study({"sample_rate": 0.3, "steps": 150}, rounds=1, training={"batch_size": 64})
    site = Site(config, [50] * 20, tmp_path)
    site.train()
    slices = np.array([np.bincount(np.array(d, int) // 50, minlength=20) for d in site.draws])
    assert set(slices.flat) == {0, site.privacy.plan.images_per_patient}
    sizes = (slices > 0).sum(axis=1)
    assert sizes.mean() / 20 == pytest.approx(read_ledger(tmp_path).releases()[0].sample_rate, 0.17)
    assert sizes.var() > 1.3  # Poisson sampling gives 4.2, and a fixed batch 0
    assert len({position for draw in site.draws for position in draw}) > 900


def test_two_runs_with_one_seed_differ_in_samples_noise_and_dropout(tmp_path):
    sites, masks = [], []
    for name in "xy":
        torch.manual_seed(0)
        np.random.seed(0)
        network = Layers(nn.Dropout(0.5), nn.Conv2d(1, 2, 1))
        site = Site(study(), [1] * 60, tmp_path / name, network)
        seen = []
        network.body[0].register_forward_hook(lambda _, __, out, seen=seen: seen.append(out == 0))
        generator = torch.get_rng_state()
        site.train()
        assert torch.equal(generator, torch.get_rng_state())
        sites.append(site)
        masks.append(seen[0][0])
    assert set(sites[0].draws[0]) != set(sites[1].draws[0])
    assert not torch.equal(*masks)
    assert not (sites[0].gradients[0] == sites[1].gradients[0]).any()


def test_the_studys_seed_fixes_neither_a_learners_augmentation_nor_its_upload(tmp_path):
    config = study({"sample_rate": 1, "steps": 40})
    data, seen, uploads = site_data(config, [1], val=0), [], []
    for name in "xy":
        privacy = privacy_of(config, data, tmp_path / name)
        learner = Learner(config, config.sites[0], data, privacy=privacy)
        views, encode = set(), learner.network.encode
        learner.network.encode = lambda x, v=views, f=encode: (v.add(x.numpy().tobytes()), f(x))[1]
        uploads.append(learner.train(1).update.weights)
        seen.append(views - {data.train.samples[0].image.tobytes()})
    assert seen[0]
    assert not seen[0] & seen[1]
    assert not np.array_equal(*uploads)


def test_a_rollback_refunds_nothing(tmp_path):
    config = study(sites=[{"name": "a", "data": "x", "fault": "nan"}])
    data = site_data(config, [1] * 4)
    privacy = privacy_of(config, data, tmp_path)
    assert FaultyLearner(config, config.sites[0], data, privacy=privacy).train(1).rollback
    assert read_ledger(tmp_path).releases() == [privacy.plan.gradients]


@pytest.mark.parametrize(
    ("merge", "screening", "moments"),
    [
        ("fca_smooth", "guarded", 2),
        ("fca_binary", "ntk", 1),
        ("average", "none", 0),
        ("none", "guarded", 0),
    ],
)
def test_a_study_spends_its_epsilon_moments_included(
    tmp_path, monkeypatch, merge, screening, moments
):
    monkeypatch.setattr("secure_fl.privacy.plan._NOMINAL_UNITS", 0.01)  # any site is large
    config = tiny_study(
        dp={"epsilon": 8, "steps": 1, "method": "separate"},
        merge=merge,
        screening=screening,
        fca={"warmup_rounds": 1},
    )
    summary = simulate(config, tmp_path)
    for name, site in summary.sites.items():
        releases = read_ledger(tmp_path / "sites" / name / "ledger").releases()
        assert [release.kind for release in releases].count("moments") == moments
        assert (site.status, site.rounds) == ("finished", 2)
        assert 7.9 <= site.epsilon <= 8
    assert site.epsilon == pytest.approx(independent_epsilon(releases, 1e-5), abs=0.02)


def test_a_channels_last_weight_moves_against_its_own_gradient(tmp_path):
    network = Layers(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 2, 3, padding=1))
    site = Site(
        study({"steps": 1}), [1] * 4, tmp_path, network.to(memory_format=torch.channels_last)
    )
    parameters = list(network.parameters())
    before = flatten(parameters)
    site.optimiser = torch.optim.AdamW(parameters, 0.1, eps=0, weight_decay=0, fused=True)
    site.optimiser.register_step_pre_hook(lambda *_: site.note_step())
    site.train()
    assert np.array_equal(np.sign(before - flatten(parameters)), site.gradients[0].sign())


def test_the_charge_comes_before_training_and_survives_a_crash(tmp_path):
    site = Site(study({"sample_rate": 1}), [1] * 4, tmp_path)

    def crash(_):
        assert len(read_ledger(tmp_path).entries) == 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        site.privacy.train_round(1, site.optimiser, crash)
    site.privacy.budget.close()
    resumed = Site(study({"sample_rate": 1}), [1] * 4, tmp_path)
    assert resumed.privacy.epsilon() == site.privacy.epsilon() > 0
    assert spend_all(resumed) == 4
    assert resumed.privacy.epsilon() <= 8


def test_a_batch_that_does_not_fit_fails_before_any_charge(tmp_path):
    def small_memory(_, inputs):
        if len(inputs[0]) > 8:
            raise torch.OutOfMemoryError

    network = Layers(nn.Conv2d(1, 2, 1))
    network.last.register_forward_pre_hook(small_memory)
    config = study(model={"backbone": "unet"}, training={"batch_size": 16})
    with pytest.raises(torch.OutOfMemoryError):
        Site(config, [1] * 40, tmp_path / "large", network)
    assert not read_ledger(tmp_path / "large").entries
    # However large the setting, a batch holds no more images than a site has.
    site = Site(config, [1] * 8, tmp_path / "small", network)
    assert site.privacy.budget.last_charged() == 0
    site.train(1)
    assert site.privacy.budget.last_charged() == 1


def test_noise_is_given_only_for_the_sums_that_were_paid_for(tmp_path):
    config, values = study(), np.zeros(3)
    budget = privacy_of(config, site_data(config, [1] * 4), tmp_path).budget
    with pytest.raises(BudgetSpent):
        budget.noised("gradients", values)
    assert budget.charge("gradients", 1)
    with pytest.raises(BudgetSpent):
        budget.noised("moments", values)
    assert all(budget.noised("gradients", values).any() for _ in range(budget.plan.steps))
    with pytest.raises(BudgetSpent):
        budget.noised("gradients", values)


def test_a_site_stops_at_its_cap(tmp_path):
    site = Site(study(), [1] * 4, tmp_path, cap=6.0)
    assert 0 < spend_all(site) < 5
    assert site.privacy.epsilon() <= 6
    again = Site(study(), [1] * 4, tmp_path, cap=6.0)
    with pytest.raises(BudgetSpent):
        again.train()
    assert not again.gradients


def test_a_second_run_adds_to_the_first_and_keeps_to_its_own_epsilon(tmp_path):
    assert spend_all(Site(study(), [1] * 4, tmp_path, run="first")) == 5
    assert spend_all(Site(study(), [1] * 4, tmp_path, run="no cap")) == 0
    second = Site(study(), [1] * 4, tmp_path, cap=50.0, run="second")
    assert spend_all(second) == 5
    assert second.privacy.epsilon() > 11
    whole = second.privacy.plan.gradients.model_copy(update={"count": 20})
    assert second.privacy.epsilon() == pytest.approx(independent_epsilon([whole], 1e-5), abs=0.02)


def test_a_larger_delta_does_not_stretch_the_cap(tmp_path):
    config = study({"delta": 0.1})
    assert spend_all(Site(config, [1] * 4, tmp_path / "x", cap=8.0)) == 5
    assert spend_all(Site(config, [1] * 4, tmp_path / "y", cap=8.0, cap_delta=1e-5)) < 2


def test_a_lost_ledger_stops_training(tmp_path):
    site = Site(study(), [1] * 4, tmp_path)
    (tmp_path / "ledger.json").unlink()
    with pytest.raises(LedgerError):
        site.train()
    assert not site.gradients


def test_moments_are_charged_for_and_a_small_site_never_computes_them(tmp_path):
    small = Site(study(), [1] * 4, tmp_path / "small")
    assert small.privacy.moments(1, lambda _: pytest.fail("measured")) is None
    assert small.privacy.epsilon() == 0
    large = Site(study(), [1] * 400, tmp_path / "large")
    assert large.privacy.moments(1, lambda patients: np.zeros((len(patients), 3))).mean.all()
    assert [release.kind for release in read_ledger(tmp_path / "large").releases()] == ["moments"]


class Tf32(nn.Module):
    """Rounds by the size of its batch while TF32 is allowed, as a GPU's convolution may."""

    def forward(self, x):
        return x * (1 + 1e-2 * len(x) * torch.backends.cudnn.allow_tf32)


def test_tf32_is_off_for_the_checks_and_the_moments_and_then_on_again(tmp_path):
    site, allowed = Site(study(), [1] * 400, tmp_path, Layers(nn.Conv2d(1, 2, 1), Tf32())), []

    def activations(patients):
        allowed.append(torch.backends.cudnn.allow_tf32)
        return np.zeros((len(patients), 3))

    site.privacy.moments(1, activations)
    assert (set(allowed), torch.backends.cudnn.allow_tf32) == ({False}, True)


@pytest.mark.parametrize("setting", ["", "cudnn", "cudnn.conv", "cuda.matmul"])
def test_a_users_fp32_precision_is_set_aside_under_dp_and_then_put_back(tmp_path, setting):
    backends, found = torch.backends, set()
    chosen = reduce(getattr, filter(None, setting.split(".")), backends)
    operations = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)

    def precisions():
        return tuple(operation.fp32_precision for operation in operations)

    # The outer context puts back, for later tests, what this one sets.
    with without_tf32():
        was = chosen.fp32_precision
        backends.cudnn.rnn.fp32_precision, chosen.fp32_precision = "tf32", "tf32"
        try:
            before, site = precisions(), Site(study(), [1] * 40, tmp_path)
            site.network.last.register_forward_hook(lambda *_: found.add(precisions()))
            site.train(1)
            assert (found, precisions()) == ({("ieee",) * 3}, before)
        finally:
            chosen.fp32_precision = was


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "memory"),
        ("CUDA error: unspecified launch failure", "gpu_fault"),
    ],
)
def test_the_checks_do_not_blame_a_layer_for_the_machine(tmp_path, monkeypatch, text, code):
    monkeypatch.setattr(torch, "bmm", Mock(side_effect=RuntimeError(text)))
    with pytest.raises(RuntimeError) as caught:
        Site(study(), [1] * 4, tmp_path, Layers(nn.Conv2d(1, 2, 1)))
    assert code_of(caught.value) == code


def test_dp_without_patient_ids_needs_a_declaration(tmp_path):
    config = study()
    data = replace(site_data(config, [1] * 4), identified=False)
    with pytest.raises(ConfigError, match="each_image_is_a_patient"):
        privacy_of(config, data, tmp_path)
    declared = study({"each_image_is_a_patient": True})
    privacy = privacy_of(declared, data, tmp_path)
    assert privacy.budget.can_afford(privacy.plan.gradients)


def test_a_parameter_that_dp_has_not_checked_is_refused(tmp_path):
    site = Site(study(), [1] * 4, tmp_path)
    site.optimiser.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    with pytest.raises(RunError, match="has not checked"):
        site.train()


@pytest.mark.parametrize(
    ("merge", "patients"), [("fca_smooth", 6), ("fca_smooth", 200), ("fca_binary", 200)]
)
def test_training_images_reach_an_upload_only_through_noised_sums(
    tmp_path, monkeypatch, merge, patients
):
    """With every noised sum replaced by fixed values, two different data sets upload the same."""

    def fixed(values, _):
        return np.random.default_rng(0).normal(size=values.shape).astype(np.float32)

    monkeypatch.setattr("secure_fl.privacy.spending.add_noise", fixed)
    config = study({"sample_rate": 0.05}, merge=merge, rounds=2, training={"proximal": 0.1})
    one = site_data(config, [1] * patients)
    other = replace(one, train=site_data(config, [3] * 3 + [1] * (patients - 3)).train)
    other.train.samples.reverse()
    uploads = []
    for name, data in (("x", one), ("y", other)):
        privacy = privacy_of(config, data, tmp_path / name)
        learner = Learner(config, config.sites[0], data, privacy=privacy)
        for round_ in (1, 2):
            trained = learner.train(round_)
            learner.merge(round_, [])
        assert trained.loss is None
        assert bool(privacy.plan.moment_rounds) == (patients == 200)
        uploads.append(np.concatenate([trained.update.weights, trained.update.moments]))
    assert trained.update.weights.any()
    assert np.array_equal(*uploads)
