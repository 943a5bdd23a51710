"""The report's figures, from made-up runs."""

import pytest
from scipy import stats

from secure_fl.lab.comparison.report import markdown
from secure_fl.lab.comparison.results import Measured, Result, SiteScore, Tally
from secure_fl.lab.comparison.statistics import Rate, summarise


def run(method, seed, sites, *, faulty=(), fault="", cohorts=None, tallies=()):
    scores = {
        name: SiteScore(dice=s) if isinstance(s, float) else SiteScore(confusion=s)
        for name, s in sites.items()
    }
    return Result(
        method=method,
        encrypted=False,
        cohorts=cohorts,
        scenario=fault or "no faults",
        fault=fault,
        placement="packed" if fault else "",
        faulty=faulty,
        seed=seed,
        work="",
        measured=Measured(sites=scores, tallies=tallies, cpu_seconds=0, screening_share=None),
    )


def test_intervals_pair_the_seeds_that_both_methods_have():
    ours, theirs = [0.91, 0.85, 0.88, 0.5], [0.90, 0.83, 0.875]
    runs = [run("guarded", seed, {"a": score}) for seed, score in enumerate(ours)]
    runs += [run("alone", seed, {"a": score}) for seed, score in enumerate(theirs)]

    comparison = summarise(runs, "Dice", "test")

    alone, guarded = comparison.rows
    expected = stats.ttest_rel(ours[:3], theirs).confidence_interval()
    assert guarded.against["alone"].interval == pytest.approx([100 * end for end in expected])
    assert alone.against == {}
    assert " n=3" in markdown(comparison)


def test_faulty_sites_are_not_scored_and_the_worst_is_over_seeds():
    runs = [
        run("alone", seed, {"a": a, "b": 0.8, "c": 0.1}, faulty=("c",), fault="noise")
        for seed, a in enumerate([0.7, 1.0])
    ]
    (row,) = summarise(runs, "Dice", "test").rows
    assert (row.mean, row.worst_site) == (pytest.approx(82.5), "b")


def test_balanced_accuracy_pools_predictions_before_it_averages_classes():
    sites = {"a": [[9, 0, 0], [1, 0, 0], [0, 0, 0]], "b": [[0, 1, 0], [0, 3, 0], [0, 0, 0]]}
    (row,) = summarise([run("alone", 0, sites)], "balanced accuracy", "test").rows
    assert row.mean == pytest.approx(100 * (9 / 10 + 3 / 4) / 2)
    assert row.accuracy == pytest.approx(100 * 12 / 14)


def test_a_method_is_held_against_the_oracle_with_its_own_cohorts():
    singles, whole = (("a",), ("b",)), (("a", "b"),)
    runs = [
        run("oracle:cohort_size=1", 0, {"a": 0.9}, cohorts=singles),
        run("oracle:cohort_size=2", 0, {"a": 0.7}, cohorts=whole),
        run("guarded", 0, {"a": 0.6}, cohorts=whole),
        run("krum", 0, {"a": 0.6}),
    ]
    rows = summarise(runs, "Dice", "test").rows
    gaps = {row.method: round(gap.mean) for row in rows for gap in row.against.values()}
    assert gaps == {"guarded": -10, "krum": -30}


def test_error_rates_leave_out_round_1_and_name_the_unusual_site():
    def tally(candidate, faulty, first, accepted, rejected):
        counts = {"accepted": accepted, "rejected": rejected}
        return Tally(judge="a", candidate=candidate, faulty=faulty, first_round=first, **counts)

    tallies = [
        tally(("b",), False, True, 0, 1),
        tally(("b",), False, False, 9, 0),
        tally(("odd",), False, False, 6, 3),
        tally(("bad",), True, False, 2, 7),
    ]
    sites = dict.fromkeys(["a", "b", "odd"], 0.9)
    (row,) = summarise([run("ntk", 0, sites, tallies=tallies)], "Dice", "test").rows
    assert row.errors.false_rejection == Rate(wrong=3, of=18)
    assert row.errors.false_acceptance == Rate(wrong=2, of=9)
    assert row.errors.first_round_false_rejection == Rate(wrong=1, of=1)
    assert row.errors.false_rejection_by_sender["odd"] == Rate(wrong=3, of=9)
