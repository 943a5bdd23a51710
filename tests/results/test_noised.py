"""Results under differential privacy."""

import numpy as np
import pytest

import secure_fl
from secure_fl.errors import ConfigError
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.privacy.totals import total_noise
from secure_fl.protocol.wire import parse
from secure_fl.results.release import noised_stage
from secure_fl.results.report import read_results
from secure_fl.results.sums import EMPTY, UNIT, Figures, Order
from secure_fl.results.tally import Patient, Patients, tally
from secure_fl.simulation.job import SimulatedJob
from secure_fl.storage.home import site_home
from secure_fl.storage.run_state import read_run_state
from tests.federation.harness import DriverKilled, Rig, amend_policy, make_homes, once
from tests.results.pool import classified, dealt, pool
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 1}
CLASSES = {"task": "classification", "classes": ["benign", "malignant"]}


def gaussian(multiplier, seed=0):
    rng = np.random.default_rng(seed)

    def noised(stage, totals):
        scale = multiplier * len(totals) ** 0.5
        noise = {
            k: rng.normal(0, scale * stage.sensitivities[k], len(v)) for k, v in totals.items()
        }
        return {name: total + noise[name].round().astype(int) for name, total in totals.items()}

    return noised


@pytest.mark.parametrize("task", ["segmentation", "classification", "multilabel"])
def test_no_patient_moves_a_sum_by_more_than_its_sensitivity(task):
    wanted = {"subgroups": ["x", "y"]}
    config = tiny_study(task=task, classes=[*"abc"], dp=DP, global_model=True, results=wanted)
    rng, stage = np.random.default_rng(0), noised_stage(config.scope, (("F",), ("é" * 9, "q")))
    largest = dict.fromkeys(stage.lengths, 0.0)
    for _ in range(60):
        images = int(rng.choice([1, 1, 3, 5000]))
        patient = Patient(
            (str(rng.choice(["F", "", "M" * 48])), str(rng.choice(["é" * 9, "q"]))),
            tuple(rng.permutation(3)[: min(images, rng.integers(1, 4))]),
            {each: (rng.choice([0, 9]) * images, images) for each in config.scope.measures},
            {c: [(True, rng.random())] * images for c in range(3) if task != "segmentation"},
        )
        for name, vector in tally(config, stage.order, Patients([patient])).items():
            largest[name] = max(largest[name], np.linalg.norm(vector))
        sketch = tally(config, Order(stage="sketch", values=(("",), ("",))), Patients([patient]))
        assert np.linalg.norm(sketch["sketch"]) <= UNIT
    for name, norm in largest.items():
        assert 0.99 < norm / stage.sensitivities[name] <= 1 + 1e-12


def test_only_test_patients_shape_a_noised_sum():
    config, test = tiny_study(4, dp=DP, results={"subgroups": "x"}), dealt({"a": 30})
    others = [Patients(own, dealt({"b": 200})[0], 9, [(0.5, 1.0)] * 2) for own in test]
    assert pool(config, others).figures == pool(config, test).figures


def test_common_values_are_read_through_the_noise_and_rare_ones_are_not():
    groups = {("DCM", "F"): 90, ("DCM2", "M"): 90, ("Éa", "M"): 90, ("Fabry", "X"): 2}
    config = tiny_study(4, dp=DP, results={"subgroups": ["diagnosis", "sex"]})
    for multiplier in (0.01, 2):
        values = pool(config, dealt(groups), gaussian(multiplier)).figures.values
        assert values == (("DCM", "DCM2", "Éa"), ("F", "M"))


def test_intervals_allow_for_the_noise():
    rng = np.random.default_rng(0)
    chances = 1 / (1 + np.exp(-rng.normal(0, 2, 400)))
    patients = [classified([(int(rng.random() < p), p)]) for p in chances]
    config, sites = tiny_study(dp=DP, results={}, **CLASSES), [patients]
    exact = pool(config, sites).results.overall
    found = [pool(config, sites, gaussian(8, seed)).results.overall for seed in range(20)]
    for name in ("accuracy", "auc"):
        (true, narrow), figures = (
            exact.figures()[name],
            [f[name] for f in (c.figures() for c in found) if name in f],
        )
        assert np.mean([low <= true <= high for _, (low, high) in figures]) >= 0.9
        assert np.mean([np.ptp(ends) for _, ends in figures]) > 1.3 * np.ptp(narrow)


def charges(rig, site):
    return [each.release.kind for each in read_ledger(rig.site(site) / "ledger").entries]


def test_each_release_is_noised_and_charged_once_and_the_gain_stays_at_the_site(tmp_path):
    wanted = {"subgroups": ["kind"], "against_alone": True}
    config = tiny_study(
        4, patients=40, at={3: {"role": "test_only"}}, rounds=1, dp=DP, results=wanted
    )
    first = Rig(tmp_path, once("kills_driver", "release", slot=None), learners=None)
    with pytest.raises(DriverKilled):
        first.simulate(config)
    before = read_results(first.site("site-a"))
    (rig := Rig(tmp_path, learners=None)).simulate(config, resume=True)

    assert read_results(tmp_path) == before, "a repeat must not draw new noise"
    assert before.overall.gain is None and not before.curves
    assert (rig.site("site-a") / "evaluation-alone.json").exists()
    for site in config.site_names:
        assert [kind for kind in charges(rig, site) if kind != "gradients"] == ["names", "results"]
        releases = read_ledger(rig.site(site) / "ledger").releases()
        assert 7.5 < epsilon([each for each in releases if each.patients != "training"], 1e-5) <= 8
    signed = bytes.fromhex((tmp_path / "aggregator" / "results.signed").read_text().split()[0])
    noised = Figures.model_validate_json(bytes(parse(signed).body)).noised
    # A patient moves the classes' count and score, and the sum's vectors share the budget.
    planned = total_noise(config, "results") * UNIT * (2 * len(noised)) ** 0.5
    assert np.std(noised["classes"][-EMPTY:]) == pytest.approx(planned, rel=0.25)
    assert not [
        c.problems for c in secure_fl.audit_run(tmp_path, leakage=False).checks if c.problems
    ]


def test_a_later_release_is_charged_too_and_refused_past_the_cap(tmp_path, monkeypatch):
    monkeypatch.delattr(SimulatedJob, "earlier_run")  # These sites are real.
    first = tiny_study(rounds=1, dp=DP)
    policies = make_homes(first, epsilon_cap=8)
    Rig(tmp_path / "first", learners=None).run(first)

    def report(title):
        wanted = {"of_run": read_run_state(tmp_path / "first").run}
        config = tiny_study(rounds=0, dp=DP, results=wanted, about={"title": title})
        for policy in policies.values():
            amend_policy(policy, configurations=(config.digest().hex(),))
        Rig(tmp_path / title, learners=None).run(config)

    report("once")
    releases = read_ledger(site_home("site-a") / "ledger").releases()
    assert [(each.kind, each.patients) for each in releases[1:]] == [("results", "test")]
    assert read_results(tmp_path / "once").epsilon == 8
    with pytest.raises(ConfigError, match="epsilon_cap"):
        report("twice")
