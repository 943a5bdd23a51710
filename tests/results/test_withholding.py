"""No withheld cell is opened, named or solvable, whatever the columns hold."""

from itertools import combinations

import numpy as np
import pytest

from secure_fl.results import names
from secure_fl.results.tally import Patient, Patients
from tests.results.pool import classified, dealt, outlined, pool
from tests.studies import tiny_study


def study(*columns, sites=4, **settings):
    return tiny_study(sites, results={"subgroups": columns}, **settings)


def shown(results):
    return {value for _, value, cell in results.cells() if cell and value}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"a": 10, "b": 10, "c": 30}, "abc"),
        ({"a": 9, "b": 12, "c": 30}, "c"),
        ({"a": 5, "b": 5, "c": 30, "d": 11}, "cd"),
        ({"a": (40, [0, 1]), "b": 12, "c": 30}, "c"),
        ({"a": (10, [0, 1, 2]), "b": 12}, "ab"),
        ({"a": 40, "": 1}, ""),
    ],
)
def test_a_cell_needs_ten_patients_from_three_sites_and_so_does_the_rest(groups, expected):
    assert shown(pool(study("x"), dealt(groups)).results) == set(expected)


@pytest.mark.parametrize("sites", [dealt({"a": 9}), dealt({"a": (50, [0, 1])})])
def test_too_few_patients_or_sites_open_no_score_at_all(sites):
    pooled = pool(study("x"), sites)
    assert pooled.results.overall is None
    assert pooled.results.population["test"].patients is None
    assert not any(total.any() for total in pooled.totals("scores")[1].values())


def test_two_columns_that_differ_in_one_patient_are_not_both_shown():
    sites = dealt({("F", "old"): 30, ("M", "new"): 30, ("M", "old"): 1})
    assert shown(pool(study("sex", "scanner"), sites).results) == {"F", "M"}


def test_another_column_does_not_give_away_the_cell_of_one_site():
    groups = {("a", "p"): 30, ("b", "q"): 30, ("c", "q"): 20, ("own", "p"): (25, [0])}
    found = shown(pool(study("scanner", "maker"), dealt(groups)).results)
    assert found == {"a", "b"}


def test_two_columns_that_differ_only_at_one_site_are_not_both_shown():
    groups = {("a", "p"): 30, ("b", "q"): 30, ("a", "q"): (25, [0])}
    sites = [Patients(own, own) for own in dealt(groups)]
    results = pool(study("maker", "strength"), sites).results
    assert shown(results) == {"a", "b"}
    assert results.population["development"].subgroups["strength"] == {"p": None, "q": None}


def test_independent_and_nested_columns_are_shown_in_full():
    groups = {(sex, kind, kind[0]): 12 for sex in "FM" for kind in ("a1", "a2", "b1")}
    found = shown(pool(study("sex", "kind", "family"), dealt(groups)).results)
    assert found == {"F", "M", "a1", "a2", "b1", "a", "b"}


def _spans(rows, vector):
    return np.linalg.matrix_rank(np.vstack([rows, vector])) == np.linalg.matrix_rank(rows)


@pytest.mark.parametrize("seed", range(25))
def test_no_combination_of_opened_cells_gives_a_withheld_one_or_a_few_patients(seed):
    rng, count = np.random.default_rng(seed), 120
    first = rng.choice(4, count, p=rng.dirichlet(np.full(4, 2.0)))
    strays = (rng.random(count) < rng.choice([0, 0.02, 0.1, 1]) for _ in range(2))
    table = np.array([first, *(np.where(s, rng.choice(3, count), first % 3) for s in strays)]).T
    site = np.where((first == 0) & (seed % 3 == 0), 0, rng.choice(4, count))
    sites = [[outlined(0.5, *map(str, row)) for row in table[site == n]] for n in range(4)]
    pooled = pool(study("0", "1", "2"), sites)
    cells = {(str(c), str(v)): table[:, c] == v for c in range(3) for v in set(table[:, c])}
    given = {(column, value) for column, value, cell in pooled.results.cells() if cell and column}
    rows = np.array([np.ones(count), *(cells[key] for key in given)])

    assert len({cell for cell, _ in pooled.totals("scores")[0].order.scores}) == len(rows)
    assert all(cells[key].sum() >= 10 and len(set(site[cells[key]])) >= 3 for key in given)
    assert not [key for key in cells.keys() - given if _spans(rows, cells[key])]
    assert all(
        np.linalg.matrix_rank(rows[:, site != n]) == np.linalg.matrix_rank(rows) for n in range(4)
    )
    # A combination is zero outside some patients only if the others leave it undetermined.
    kinds, kind = np.unique(rows.T, axis=0, return_inverse=True)
    sizes, rank = np.bincount(kind), np.linalg.matrix_rank(kinds)
    small = np.flatnonzero(sizes < 10)
    for few in (list(each) for n in range(1, 5) for each in combinations(small, n)):
        if sizes[few].sum() < 10:
            assert np.linalg.matrix_rank(np.delete(kinds, few, axis=0)) == rank


def test_a_class_less_a_subgroup_does_not_give_a_withheld_subgroup():
    kinds = [(0, "cyst")] * 40 + [(1, "carcinoma")] * 30 + [(1, "lymphoma")] * 4
    patients = [classified([(label, 0.7)], kind) for label, kind in kinds]
    config = study("diagnosis", task="classification", classes=["benign", "malignant"])
    results = pool(config, [patients[n::4] for n in range(4)]).results
    assert results.overall.by_class["malignant"].patients == 34
    assert results.subgroups["diagnosis"]["carcinoma"] is None
    assert results.population["test"].subgroups["diagnosis"] == {"carcinoma": None, "cyst": 40}


def test_a_rare_class_opens_no_histogram():
    patients = [classified([(int(n < 5), 0.3)]) for n in range(60)]
    config = study(task="classification", classes=["benign", "malignant"])
    pooled = pool(config, [patients[n::4] for n in range(4)])
    assert pooled.results.overall.by_class == {"benign": None, "malignant": None}
    assert pooled.results.overall.auc is None
    assert not pooled.totals("scores")[1]["histograms"].size


def test_a_rare_finding_opens_neither_of_its_sides():
    def patient(present):
        side = "sensitivity" if present else "specificity"
        return Patient((), scores={("score", None): (1, 1), (side, 0): (1, 1)})

    config = study(task="multilabel", classes=["rare", "other"])
    pooled = pool(config, [[patient(n == 0) for n in range(15)]] * 4)
    assert [measure for _, measure, _ in pooled.figures.scores] == [0]


def test_a_measure_that_one_site_lacks_has_no_exact_count_and_no_subgroups():
    sites = dealt({"a": 22, "b": 22})
    for patient in (each for site in sites[:3] for each in site):
        patient.scores["hd95", None] = 4.0, 1
        patient.scores["dice", 2] = patient.scores["global", None] = 0.5, 1
    config = study("x", classes=["background", "organ", "lesion"], global_model=True)
    results = pool(config, sites).results
    lesion = results.overall.by_class["lesion"]
    assert (lesion.patients, lesion.at_least, lesion.dice) == (30, True, 0.5)
    assert results.subgroups["x"]["a"].by_class["lesion"] is None
    assert results.overall.global_model is None
    assert results.overall.patients_by_measure == {"hd95": 30}


def test_the_population_and_the_curves_are_withheld_like_the_scores():
    others = dealt({"a": 30, "b": 3})
    sites = [
        Patients(test, rest, 8 * (n < 2), [(0.5, 1.0)] * 2 * (n < 2))
        for n, (test, rest) in enumerate(zip(dealt({"a": 20, "b": 20}), others, strict=True))
    ]
    pooled = pool(study("x"), sites)
    development = pooled.results.population["development"]
    assert (development.patients, development.subgroups["x"]) == (33, {"a": None, "b": None})
    assert not pooled.results.curves and not pooled.totals("scores")[1]["curves"].any()


def test_a_rare_or_local_value_is_never_spelt_and_its_hash_is_not_followed():
    groups = {"common": 30, "usual": 20, "Fabry": 9, "one site's": (30, [0]), "two": (30, [0, 1])}
    pooled = pool(study("x"), dealt(groups))
    assert pooled.figures.values == (("common", "usual"),)
    stage, totals = pooled.totals("letters")
    assert set(stage.order.values[0]) == {names.hash_of("common"), names.hash_of("usual")}
    assert np.count_nonzero(totals["letters"]) == 2 + len("common") + len("usual")
    followed = {start for stage, _ in pooled.opened[:7] for start in stage.order.values[0]}
    for value in ("Fabry", "one site's", "two"):
        assert names.hash_of(value)[:3] not in followed


def test_spellings_of_one_value_are_one_subgroup():
    sites = dealt({"Male": (12, [0, 1, 2]), "MALE": (3, [3]), "Éa 1.5T": 12, "1": 6, "1.0": 6})
    cells = pool(study("x"), sites).results.subgroups["x"]
    assert {v: cell.patients for v, cell in cells.items()} == {"Male": 15, "Éa 1.5T": 12, "1": 12}


def test_a_column_of_ids_gives_no_value():
    sites = [[Patient((f"{site}-{n}",)) for n in range(400)] for site in range(4)]
    assert pool(study("id"), sites).results.subgroups == {"id": {}}
