"""The accountant, against exact values, Google's accountant and Opacus's."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from scipy import optimize, stats

from secure_fl.privacy import prv
from secure_fl.privacy.accounting import Release, epsilon
from secure_fl.privacy.ledger import Entry, LedgerRecord
from secure_fl.privacy.plan import Earlier, make_plan
from tests.privacy.sites import independent_epsilon, study


def seeded(examples):
    return settings(derandomize=True, max_examples=examples, deadline=None)


def powers(low, high):
    exponents = st.floats(math.log10(low), math.log10(high))
    return exponents.map(lambda exponent: min(max(10.0**exponent, low), high))


def histories(noise, rate, count):
    kind = st.tuples(powers(*noise), powers(*rate) | st.just(1.0), powers(*count).map(int))
    return st.lists(kind, min_size=1, max_size=3)


def releases(*history):
    return [
        Release(kind="gradients", noise_multiplier=noise, sample_rate=rate, count=count)
        for noise, rate, count in history
    ]


def exact_of_one_step(noise, rate, delta):
    def excess(e):
        z = noise * (e + math.log1p((rate - 1) * math.exp(-e)) - math.log(rate)) + 0.5 / noise
        present = (1 - rate) * stats.norm.sf(z) + rate * stats.norm.sf(z - 1 / noise)
        return present - math.exp(e + stats.norm.logsf(z)) - delta

    return optimize.brentq(excess, 0, 1e4) if excess(0) > 0 else 0.0


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "known"),
    [(1.0, 0.01, 1000, 1.8282), (1.1, 0.1, 200, 8.3842), (2.0, 0.25, 100, 6.4492)],
)
def test_epsilon_is_just_above_the_reference_values(noise, rate, steps, known):
    assert 0 <= epsilon(releases((noise, rate, steps)), 1e-5) - known <= 0.001


@pytest.mark.parametrize("rate", [1.0, 1 - 1e-12])
@pytest.mark.parametrize(
    ("mu", "steps", "delta"),
    [(0.02, 80, 1e-5), (1, 4000, 1e-10), (5, 1, 1e-10), (10, 80, 1e-5), (2, 10**7, 1e-10)],
)
def test_epsilon_is_just_above_the_exact_one_of_a_gaussian(mu, steps, delta, rate):
    found = epsilon(releases((math.sqrt(steps) / mu, rate, steps)), delta)
    assert 0 <= found - exact_of_one_step(1 / mu, 1, delta) <= 0.001


@seeded(30)
@given(powers(0.1, 100), powers(1, 10**6).map(int), powers(1e-20, 0.1))
def test_the_grid_alone_is_just_above_the_exact_epsilon_of_many_steps(noise, steps, delta):
    with np.errstate(all="ignore"):
        found = prv._on_grid([(noise * math.sqrt(steps), 1.0, steps)], delta)
    exact = exact_of_one_step(noise, 1, delta)
    assert exact <= found <= 1.005 * exact + 0.002


@seeded(40)
@given(powers(0.2, 100), powers(1e-4, 1), powers(1e-12, 0.5))
def test_epsilon_is_just_above_the_exact_one_of_a_sampled_step(noise, rate, delta):
    found = epsilon(releases((noise, rate, 1)), delta)
    assert 0 <= found - exact_of_one_step(noise, rate, delta) <= 0.005


def test_a_tiny_epsilon_is_above_googles_upper_bound_on_a_fine_grid():
    """That proves ours an upper bound, although it is below Google's on the usual grid."""
    history = releases((10.0, 1e-3, 100))
    fine, usual = (independent_epsilon(history, 1e-6, mesh) for mesh in (1e-7, 1e-4))
    assert fine <= epsilon(history, 1e-6) <= 1.001 * fine < usual


@pytest.mark.filterwarnings("ignore")
@seeded(20)
@given(histories((1.5, 30), (1e-3, 1), (1, 200)), powers(1e-8, 1e-3))
@example([(1.0, 0.01, 300), (1.5, 0.05, 40), (9.0, 1.0, 5)], 1e-5)
@example([(10.0, 1e-3, 100)], 1e-6)
@example([(0.6, 1e-4, 1000)], 1e-8)
def test_epsilon_agrees_with_google_and_is_just_below_opacus(history, delta):
    found = epsilon(releases(*history), delta)
    # Google's figure is an upper bound too, and a tight one only on a grid far finer than epsilon.
    mesh = min(max(found / 1000, 1e-6), 1e-4)
    assert -2e-4 <= found - independent_epsilon(releases(*history), delta, mesh) <= 0.005
    stock = PRVAccountant()
    stock.history = history
    assert 0 <= stock.get_epsilon(delta) - found <= 0.02


@pytest.mark.filterwarnings("ignore")
@seeded(20)
@given(histories((0.1, 1000), (1e-4, 1), (1, 10**7)), powers(1e-10, 0.1))
def test_the_loose_bound_is_the_renyi_bound_that_older_journals_may_hold(history, delta):
    orders = prv._ORDERS.tolist()
    total = sum(compute_rdp(q=q, noise_multiplier=s, steps=n, orders=orders) for s, q, n in history)
    theirs = max(get_privacy_spent(orders=orders, rdp=total, delta=delta)[0], 0)
    assert epsilon(releases(*history), delta, loose=True) == pytest.approx(theirs, 1e-6, 1e-6)


@pytest.mark.filterwarnings("error")
@seeded(100)
@given(
    histories((1e-30, 1e30), (1e-300, 1), (1, 10**9)) | histories((0.02, 1e4), (1e-9, 1), (1, 1e9)),
    powers(1e-300, 1 - 1e-9) | powers(1e-12, 0.9),
)
def test_any_ledger_gets_a_finite_bound_that_covers_each_of_its_steps(history, delta):
    found = epsilon(releases(*history), delta)
    assert 0 <= found < math.inf
    for noise, rate, _ in history:
        if 0.02 <= noise <= 1e4 and rate >= 1e-9 and delta >= 1e-12:
            assert found >= exact_of_one_step(noise, rate, delta)


@pytest.mark.parametrize(("kinds", "steps"), [(1, 10**7), (1, 10**9), (100, 10**6), (2000, 100)])
def test_long_ledgers_are_accounted_in_bounded_memory(kinds, steps):
    history = [(math.sqrt(kinds * steps) + i / kinds, 0.5, steps) for i in range(kinds)]
    central_limit = sum(n * rate**2 / noise**2 for noise, rate, n in history) ** -0.5
    tracemalloc.start()
    found = epsilon(releases(*history), 1e-5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 <= found / exact_of_one_step(central_limit, 1, 1e-5) <= 1.15
    assert peak < 2**27


@pytest.mark.parametrize("budget", [0.05, 1, 8])
def test_a_run_begun_with_more_noise_keeps_it_and_so_fits_the_cap_that_it_was_checked_for(budget):
    config = study({"epsilon": budget}, rounds=10)
    fresh = make_plan(config, "a")
    begun = fresh.gradients.model_copy(update={"noise_multiplier": 1.02 * fresh.noise_multiplier})
    other = fresh.gradients.model_copy(update={"noise_multiplier": 1e3})
    entries = [
        Entry(run=run, round=round_, time="", delta=1e-5, release=release)
        for run, round_, release in [("this", 1, begun), ("this", 2, begun), ("other", 1, other)]
    ]
    ledger = LedgerRecord(site="a", id="", entries=entries)
    resumed = make_plan(config, "a", None, Earlier.of(ledger, "this"))
    assert resumed.gradients == begun
    assert resumed.planned_epsilon <= budget
    assert make_plan(config, "a", None, Earlier.of(ledger, "new")) == fresh
    assert Earlier.of(ledger, "this", 2) == Earlier(2, (begun, begun))
