import pytest

from secure_fl.errors import ConfigError
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.plan import make_plan
from tests.privacy.sites import independent_epsilon, study


def gradients(noise, rate, count):
    return Release(kind="gradients", noise_multiplier=noise, sample_rate=rate, count=count)


def totals(plan):
    releases = [plan.gradients.model_copy(update={"count": plan.steps * plan.rounds})]
    if plan.moment_rounds:
        releases.append(plan.moments(1).model_copy(update={"count": plan.moment_rounds}))
    return releases


@pytest.mark.parametrize(
    ("dp", "patients", "with_moments"),
    [
        ({"epsilon": 8}, 30, False),
        ({"epsilon": 8}, 5000, True),
        ({"epsilon": 3, "sample_rate": 1}, 5000, True),
        ({"epsilon": 1, "sample_rate": 0.05, "steps": 20, "delta": 1e-7}, 5000, True),
    ],
)
def test_plan_spends_its_budget_by_an_independent_accountant(dp, patients, with_moments):
    plan = make_plan(study(dp, rounds=20), "a", patients)
    assert bool(plan.moment_rounds) == with_moments
    assert 0.98 * dp["epsilon"] <= plan.planned_epsilon <= dp["epsilon"]
    assert 0 <= plan.planned_epsilon - independent_epsilon(totals(plan), plan.delta, 2e-5) <= 0.002


@pytest.mark.parametrize("budget", [0.05, 1000])
def test_extreme_budgets_are_kept(budget):
    assert 0.9 * budget <= make_plan(study({"epsilon": budget}), "a").planned_epsilon <= budget


def test_nothing_released_costs_nothing():
    assert epsilon([], 1e-5) == 0


def test_epsilon_ignores_how_releases_are_grouped():
    one, other = gradients(2.0, 0.5, 3), gradients(4.0, 1.0, 1)
    assert epsilon([one, other, one], 1e-5) == epsilon([other, gradients(2.0, 0.5, 6)], 1e-5)


def test_noise_needs_no_patient_count():
    assert make_plan(study(), "a") == make_plan(study(), "a", 4) == make_plan(study(), "a", 40)


def test_a_sites_own_dp_replaces_the_studys():
    sites = [{"name": name, "data": "x"} for name in "abc"]
    sites[1]["dp"] = {"epsilon": 1}
    config = study(sites=sites)
    assert make_plan(config, "b").noise_multiplier > 3 * make_plan(config, "a").noise_multiplier
    assert make_plan(config.model_copy(update={"dp": None}), "a") is None


def test_moments_are_paid_for_only_where_they_can_help():
    config = study()
    least = make_plan(config, "a").moments_from_patients
    small, large = make_plan(config, "a", least - 1), make_plan(config, "a", least)
    assert small.releases(1) == (small.gradients,)
    assert "averages plainly" in small.notes[-1]
    assert [release.kind for release in large.releases(5)] == ["gradients", "moments"]
    assert large.noise_multiplier > small.noise_multiplier
    assert make_plan(study(merge="average"), "a", 10**4).moment_rounds == 0
    assert make_plan(study({"moments_share": 0}), "a", 10**4).moment_rounds == 0


def test_binary_fca_pays_for_moments_during_warm_up_only():
    plan = make_plan(study(merge="fca_binary", fca={"warmup_rounds": 2}), "a", 10**4)
    assert [plan.moments(round_) is not None for round_ in (1, 2, 3)] == [True, True, False]


def test_a_batch_larger_than_the_site_is_set_aside_with_a_message():
    plan = make_plan(study(training={"batch_size": 8}), "a", 3)
    assert plan.sample_rate == 0.5
    assert "`training.batch_size` (8) only limits" in plan.notes[0]


@pytest.mark.parametrize("patients", [10, 37])
def test_delta_of_one_patient_or_more_is_refused_without_telling_the_count(patients):
    with pytest.raises(ConfigError, match=r"dp\.delta: 0\.1 .* at a") as refusal:
        make_plan(study({"delta": 0.1}), "a", patients)
    assert str(patients) not in str(refusal.value)
