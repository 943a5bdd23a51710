"""Pooled figures equal those of all the patients together."""

import csv

import numpy as np
import pytest
from scipy import stats

from secure_fl.reports.results import write_results_page
from secure_fl.results.report import read_results, write_results
from secure_fl.results.tally import Patients
from tests.results.pool import classified, dealt, pool
from tests.studies import tiny_study

CLASSES = {"task": "classification", "classes": ["benign", "malignant"]}


def test_means_and_intervals_are_those_of_the_patients_together():
    sites = dealt({"a": 25, "b": 14})
    for patient in (each for site in sites for each in site):
        patient.scores["gain", None] = patient.scores["score", None][0] ** 2 - 0.5, 1
    config = tiny_study(4, results={"subgroups": "x", "against_alone": True})
    for _, value, cell in pool(config, sites).results.cells():
        own = [p.scores for site in sites for p in site if value in ("", p.values[0])]
        assert cell.patients == len(own)
        for name, measure in ("dice", "score"), ("gain", "gain"):
            scores = [each[measure, None][0] for each in own]
            mean, ends = cell.figures()[name]
            assert mean == pytest.approx(np.mean(scores), abs=1e-7)
            assert ends == pytest.approx(
                stats.ttest_1samp(scores, 0).confidence_interval(), abs=1e-5
            )


@pytest.mark.parametrize(("spread", "shift"), [(0.01, 0.0), (0.05, 1.0), (1.0, 2.0), (8.0, 0.0)])
def test_the_auc_is_that_of_all_images_however_confident_the_model(spread, shift):
    rng = np.random.default_rng(0)
    labels, site = rng.integers(0, 2, 200), np.arange(200) % 4
    chances = 1 / (1 + np.exp(-spread * (labels + site + rng.normal(size=200) - 2) - shift))
    images = np.array(list(zip(labels, chances, strict=True)))
    sites = [[classified([(int(y), p)]) for y, p in images[site == n]] for n in range(4)]
    overall = pool(tiny_study(4, results={}, **CLASSES), sites).results.overall
    wins = stats.mannwhitneyu(chances[labels == 1], chances[labels == 0]).statistic
    assert overall.auc == pytest.approx(wins / labels.sum() / (1 - labels).sum(), abs=0.001)
    assert (
        overall.auc_interval[0] < overall.auc - 0.05 < overall.auc + 0.05 < overall.auc_interval[1]
    )
    assert overall.accuracy == pytest.approx(((chances > 0.5) == labels).mean())


def test_copies_of_a_patients_image_narrow_no_interval():
    def overall(copies):
        patients = [classified([(n % 2, n / 61)] * copies) for n in range(61)]
        sites = [patients[n::3] for n in range(3)]
        return pool(tiny_study(results={}, **CLASSES), sites).results.overall

    one, many = overall(1), overall(20)
    assert many.accuracy_interval == pytest.approx(one.accuracy_interval)
    assert many.auc_interval == pytest.approx(one.auc_interval)


def test_calibration_joins_bands_until_each_has_ten_patients_from_three_sites():
    low, high = [(0, 0.05)] * 18 + [(1, 0.05)] * 2, [(1, 0.85)] * 15 + [(0, 0.85)] * 5
    patients = [classified([image]) for image in (*low, *high, (1, 0.99))]
    sites = [patients[n::3] for n in range(3)]
    sites[0] += [classified([(1, 0.55)])] * 15
    cell = pool(tiny_study(results={}, **CLASSES), sites).results.overall.by_class["malignant"]
    groups = [(each.images, each.predicted, each.observed) for each in cell.calibration]
    assert groups == [(20, 0.05, 0.1), (30, 0.73, 0.86)]


def test_curves_weigh_sites_by_their_patients():
    curves = [[(0.2, 2.0), (0.4, 1.0)], [(0.5, 1.0), (0.7, 1.0)], [(0.5, 1.0), (1.0, 0.0)]]
    sites = [Patients([], [], count, own) for count, own in zip((10, 5, 5), curves, strict=True)]
    found = pool(tiny_study(results={}), sites).results.curves
    assert [(r.validation_score, r.validation_loss) for r in found] == [(0.35, 1.5), (0.625, 0.75)]


def test_a_value_is_only_text_in_the_table_and_on_the_page(tmp_path):
    sites = dealt({"=1+1": 12, "<script>": 12})
    results = pool(tiny_study(4, results={"subgroups": ["x"]}), sites).results
    write_results(tmp_path, results)
    write_results_page(tmp_path / "results.html", results)
    assert read_results(tmp_path) == results
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert {row["value"] for row in rows} == {"", "'=1+1", "<script>"}
    page = (tmp_path / "results.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
