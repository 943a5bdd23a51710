"""Three small sites without DP: the audit must find what a peer finds in every round's sum."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from secure_fl.leakage import measure
from secure_fl.leakage.membership import attack
from secure_fl.leakage.regression import parts_in
from secure_fl.simulation.simulate import simulate
from secure_fl.training.peers_view import FOLDER
from tests.audit.kit import audit
from tests.audit.test_audit import memorisable
from tests.studies import tiny_study

ROUNDS = 8


@pytest.fixture(autouse=True)
def quick_reference(monkeypatch):
    monkeypatch.setattr(measure, "_REFERENCE_STEPS", 2)


def test_a_peer_picks_out_a_small_sites_patients_and_no_page_clears_it(tmp_path, capsys):
    still = {"rotation": 0, "zoom": 0, "translation": 0, "intensity": 0, "gamma": 0, "views": 1}
    config = tiny_study(
        image_size=[8, 8],
        rounds=ROUNDS,
        training={"steps": 4, "batch_size": 4, "augmentation": still},
        at={0: {"data": memorisable(tmp_path / "scans")}},
    )
    simulate(config, run := tmp_path / "run")
    result = audit(run, leakage=True)
    leakage = result["sites"]["site-a"]["leakage"]
    assert (leakage["peers_saw"]["verdict"], leakage["rounds"]) == ("leakage_found", ROUNDS)
    assert leakage["peers_saw"]["auc"]["value"] > 0.9
    assert "what its peers saw" in result.found("warning")["leakage"]

    # What release 0.2.0 stored when its attack on the last mean failed.
    nothing = attack(*[np.arange(50.0)] * 2).model_dump(mode="json")
    old = {"version": 1, "members": 50, "non_members": 50, "reference_patients": 4}
    old |= dict.fromkeys(("own", "peers_saw", "control"), nothing)
    assert nothing["verdict"] == "none_found"
    for name in config.site_names:
        (run / "sites" / name / "leakage.json").write_text(json.dumps(old))
    capsys.readouterr()
    result = audit(run)
    for shown in (capsys.readouterr().out, result.page().text):
        assert "leakage is not ruled out" in shown
        assert "in each round is not measured at every site" in shown
        assert "no result shows that patients are safe" in shown
        assert not any(words in shown.lower() for words in ("none found", "no leakage"))
    assert "none_found" not in json.dumps(result.json)


def test_the_attack_raises_no_false_alarms_among_patients_who_all_stayed_out():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        # Patients are alike in part, and differ much in the size of their gradients.
        gradients = (rng.normal(size=(48, 4)) @ rng.normal(size=(4, 200))).astype(np.float32)
        gradients = (gradients + rng.normal(size=(48, 200))) * rng.lognormal(size=(48, 1))
        steps = -rng.random((5, 12)) @ gradients[:12]
        scores = parts_in(steps, gradients[12:]).sum(axis=0)
        alarms += attack(scores[:12], scores[12:]).verdict == "leakage_found"
    assert alarms <= 4


def test_a_faulty_round_or_a_dead_weight_leaves_the_scores_finite():
    gradients = np.float32([[1, 0, np.nan, 2], [2, 0, 1, 1], [0, 0, np.inf, 5]])
    steps = np.float32([[0, 0, 0, 0], [1, 1, 1, np.nan]])
    assert np.isfinite(parts_in(steps, gradients)).all()
    assert not parts_in(steps[:1], gradients).any()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_run_of_an_earlier_release_says_that_the_rounds_are_not_measured(tmp_path, release):
    with tarfile.open(Path(__file__).parents[1] / "releases" / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert not list(tmp_path.rglob(FOLDER))
    result = audit(tmp_path / "run", leakage=True)
    assert [site["leakage"]["rounds"] for site in result["sites"].values()] == [None] * 3
    assert "in each round is not measured at every site" in result["attack"]
    assert "Not measured. The site has no usable record" in result.page().text
