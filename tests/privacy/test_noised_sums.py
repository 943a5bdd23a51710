"""The noise that a gate adds to a sum: its size, its charge, and that nobody can get round it."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from secure_fl.errors import ConfigError
from secure_fl.federation.amendment import check_extension
from secure_fl.federation.codes import Refusal
from secure_fl.gate.noise import noised
from secure_fl.gate.record import RecordFile, RunRecord, read_run_record
from secure_fl.privacy import allowances
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.plan import Earlier, make_plan
from secure_fl.privacy.randomness import integer_noise
from secure_fl.privacy.rounding import StepCode
from secure_fl.privacy.spending import open_budget
from secure_fl.protocol.joint_step import step_quantities
from secure_fl.protocol.sums import STEP_SLOTS, Quantity, Turn, widest
from tests.privacy.sites import independent_epsilon
from tests.studies import tiny_study

DP = {"epsilon": 3, "steps": 2, "sample_rate": 1}
SHARED = DP | {"noise": "shared"}
TESTER = {"role": "test_only"}
COUNTS = (Quantity("counts", 4000, widest(5), exact=True, sensitivity=1024),)
STEP = Turn(0, STEP_SLOTS[0])


@given(
    weights=st.integers(1, 50_000),
    clip=st.floats(-6, 6).map(lambda power: 10.0**power),
    others=st.integers(0, 10**6),
    seed=st.integers(0, 2**32),
    worst=st.booleans(),
)
def test_one_patient_moves_the_rounded_vector_by_at_most_its_sensitivity(
    weights, clip, others, seed, worst
):
    quantity, rng = step_quantities(tiny_study(dp=DP), weights)[0], np.random.default_rng(seed)
    code = StepCode(weights, clip, quantity.sensitivity, quantity.bound)
    gradient = np.ones(weights) if worst else rng.standard_cauchy(weights)
    gradient *= clip / np.linalg.norm(gradient)
    total = rng.standard_normal(weights) * clip * others / math.sqrt(weights)
    if worst:
        # Every entry is rounded down without the patient, and so as far as can be with them.
        total = (np.rint(total * code.scale) + 0.4999) / code.scale
    moved = code.encode(total + gradient, others + 1) - code.encode(total, others)
    assert 0.99 * quantity.sensitivity < np.linalg.norm(moved) <= quantity.sensitivity


def test_integer_noise_is_gaussian_and_follows_from_its_secret_alone():
    noise = integer_noise(b"1" * 32, 100_000, 1000.0)
    assert stats.kstest(noise / 1000, "norm").pvalue > 1e-3
    assert np.array_equal(noise, integer_noise(b"1" * 32, 100_000, 1000.0))
    assert abs(np.corrcoef(noise, integer_noise(b"2" * 32, 100_000, 1000.0))[0, 1]) < 0.02


@pytest.mark.parametrize(("sites", "colluders", "rate"), [(6, 1, 1), (20, 2, 1), (4, 1, 0.2)])
def test_both_epsilons_agree_with_an_independent_accountant(sites, colluders, rate):
    dp = SHARED | {"colluders": colluders, "sample_rate": rate}
    plan = make_plan(tiny_study(sites, dp=dp, rounds=10), "site-a")
    whole = Release(
        kind="gradients", noise_multiplier=plan.noise_multiplier, sample_rate=rate, count=20
    )
    share = plan.noise_multiplier / math.sqrt(sites - colluders)
    own = whole.model_copy(update={"noise_multiplier": share})
    assert 2.96 < plan.planned_epsilon <= 3 < plan.epsilon_alone
    assert plan.planned_epsilon == pytest.approx(independent_epsilon([whole], 1e-5), abs=0.01)
    assert plan.epsilon_alone == pytest.approx(independent_epsilon([own], 1e-5), abs=0.01)


def test_training_and_test_patients_each_have_the_whole_budget():
    def release(patients):
        return Release(
            kind="results", noise_multiplier=2, sample_rate=1, count=1, patients=patients
        )

    once, twice = (epsilon([release("training")] * count, 1e-5) for count in (1, 2))
    assert epsilon([release("training"), release("test")], 1e-5) == once
    assert epsilon([release("training"), release("test"), release("all")], 1e-5) == twice


class Site:
    """A gate's budget and record, in a study with a survey and results."""

    def __init__(self, folder, name="site-a", dp=DP, sites=5, **terms):
        config = tiny_study(sites, dp=dp, at={sites - 1: TESTER})
        self.budget = open_budget(config, name, None, folder / "ledger", **terms)
        stored = (folder / "record.json").exists()
        self.file = RecordFile(
            folder, read_run_record(folder) if stored else RunRecord(first_batch=1)
        )

    def give(self, kind, value=10**6, turn=Turn(0, 2)):  # noqa: B008
        values = {"counts": np.full(4000, value)}
        return noised(self.budget, self.file, kind, turn, COUNTS, values)["counts"]

    @property
    def releases(self):
        return self.budget.ledger.record.releases()


@pytest.fixture
def _allowances(monkeypatch):
    for kind in list(allowances.ALLOWANCES):
        monkeypatch.delitem(allowances.ALLOWANCES, kind)
    for kind, patients, share in (("survey", "training", 0.1), ("results", "test", 1.0)):
        allowance = allowances.Allowance(patients, lambda config, share=share: share)
        monkeypatch.setitem(allowances.ALLOWANCES, kind, allowance)


@pytest.mark.usefixtures("_allowances")
class TestAllowances:
    @pytest.mark.parametrize(("dp", "shares"), [(DP, 1), (SHARED, 3)])
    def test_a_sum_is_charged_once_and_resent_with_the_same_noise(self, tmp_path, dp, shares):
        first = (site := Site(tmp_path, dp=dp)).give("survey")
        (release,), again = site.releases, Site(tmp_path, dp=dp)
        assert first.std() == pytest.approx(1024 * release.noise_multiplier / shares**0.5, rel=0.06)
        assert np.array_equal(again.give("survey"), first)
        for turn in (Turn(0, 2), Turn(0, 3)):
            with pytest.raises(Refusal):
                again.give("survey", 10**6 + 1, turn)
        assert again.releases == [release]

    def test_all_of_a_studys_sums_fit_its_epsilon_and_use_it_up(self, tmp_path):
        site = Site(tmp_path)
        given = [site.give("survey")]
        for round_, slot in itertools.product((0, 1), STEP_SLOTS[:2]):
            given.append(site.give("gradients", turn=Turn(round_, slot)))
        given.append(site.give("results", turn=Turn(2, 0)))
        assert all(each.mean() == pytest.approx(10**6, rel=0.01) for each in given)
        assert abs(np.corrcoef(given) - np.eye(6)).max() < 0.1
        for patients in ("training", "test"):
            own = [each for each in site.releases if each.patients == patients]
            assert 2.96 < independent_epsilon(own, 1e-5) <= 3
        with pytest.raises(Refusal):
            site.give("gradients", turn=STEP)

    def test_a_draw_from_before_a_site_was_dropped_holds_its_share_too(self, tmp_path):
        before, after = (
            Site(tmp_path, dp=SHARED, sites=sites, run="one").give("gradients", turn=STEP)
            for sites in (5, 4)
        )
        assert after.var() / before.var() == pytest.approx(3 / 2, rel=0.01)

    def test_a_site_that_cannot_pay_sends_its_noise_alone(self, tmp_path):
        given = (site := Site(tmp_path, dp=SHARED, cap=0.5)).give("results")
        assert abs(given.mean()) < 100 < 500 < given.std()
        assert not site.releases

    def test_a_site_that_only_tests_charges_all_of_its_patients(self, tmp_path):
        site = Site(tmp_path, "site-e")
        assert not site.give("survey").any()
        assert site.give("results").std() > 1000
        assert [each.patients for each in site.releases] == ["all"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cohort_size": 3}, "every site is in it"),
        ({"absence": "continue"}, "every site is in it"),
        ({"dp": SHARED | {"colluders": 5}, "at": {5: TESTER}}, "sites that train, which is 5"),
        ({"at": {0: {"dp": DP}}}, "the same `epsilon`"),
        ({"at": {0: {"dp": SHARED | {"epsilon": 9}}}}, "the same `epsilon`"),
        ({"dp": None, "at": {i: {"dp": SHARED} for i in range(5)}}, "a site trains without DP"),
        ({"at": {i: {"dp": DP} for i in range(5)} | {5: TESTER}}, "the same `epsilon`"),
        ({"merge": "fca_binary"}, "keeps weights at each site"),
        ({"dp": SHARED | {"method": "separate"}}, "needs joint steps"),
        ({"dp": DP | {"colluders": 2}}, "is for `noise: shared`"),
        ({"dp": DP | {"method": "joint"}, "merge": "none"}, "cannot be `joint`"),
    ],
)
def test_no_study_can_promise_noise_that_a_sum_would_lack(settings, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_study(6, **{"dp": SHARED} | settings)


def test_a_study_takes_joint_steps_unless_it_cannot_and_then_keeps_to_that():
    assert tiny_study(6, dp=DP, at={0: {"dp": DP | {"epsilon": 1}}}).joint_steps
    assert len(tiny_study(6, dp=SHARED).summed_cohorts) == 1
    mixed = tiny_study(4, at={i: {"dp": DP} for i in range(3)})
    stored = mixed.model_dump()
    amended = type(mixed).model_validate(stored | {"sites": stored["sites"][:3]})
    assert not (mixed.joint_steps or amended.joint_steps)


def test_a_run_with_shared_noise_is_not_extended():
    longer = tiny_study(dp=SHARED | {"epsilon": 5}, rounds=4)
    with pytest.raises(ConfigError, match="cannot be given more rounds"):
        check_extension(tiny_study(dp=SHARED), longer)


def test_a_survey_that_was_charged_before_a_site_was_dropped_gets_its_share(monkeypatch):
    survey = allowances.Allowance("training", lambda config: 0.05)
    monkeypatch.setitem(allowances.ALLOWANCES, "survey", survey)
    before = make_plan(tiny_study(4, dp=SHARED), "site-a")
    charged = before.release("survey", 0)
    after = make_plan(tiny_study(3, dp=SHARED), "site-a", earlier=Earlier(0, (charged,)))
    assert after.release("survey", 0).own_noise == charged.noise_multiplier / math.sqrt(2)
    assert after.noise_multiplier == before.noise_multiplier
