"""Under DP, no validation or test patient has any effect on what leaves a site."""

import json
import secrets

import numpy as np
import pytest
import torch
from PIL import Image

from secure_fl.federation.transport import AGGREGATOR
from secure_fl.gate import noise
from secure_fl.privacy import randomness
from secure_fl.protocol.session import Session
from secure_fl.storage.home import site_home
from secure_fl.storage.journal import read_journal
from secure_fl.storage.metrics import read_metrics
from secure_fl.tasks.table import task_of
from tests.federation.harness import Rig, make_homes, run_folder, write_images
from tests.studies import tiny_study

# These follow from keys and clocks, which differ in every run.
DRAWN = {"roster", "bytes_sent", "bytes_received", "ending", "receipt"}
TELLING = {"dp", "data_warning", "rollback", "merged", "metrics_shared", "keeps_rejecting"}


def without_keys(said):
    if not isinstance(said, dict):
        return said
    return {key: without_keys(each) for key, each in said.items() if key not in {*DRAWN, "mark"}}


@pytest.mark.parametrize("method", ["joint", "separate"])
def test_changing_them_changes_nothing_that_leaves(tmp_path, monkeypatch, method):
    summed, contribute = [], Session.contribute

    def watched(self, sum_, values):
        summed.append({name: vector.tobytes() for name, vector in values.items()})
        return contribute(self, sum_, values)

    def observe(name, spoiled=()):
        """Returns what left, and the scores that stayed."""
        monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / name / "homes"))
        patients = [f"p{number}" for number in (0, 1, 2, 3, 4, 6)]
        at = {i: {"data": write_images(tmp_path / name / str(i), patients)} for i in range(3)}
        for patient in spoiled:
            mask = tmp_path / name / "0" / f"{patient}-mask.png"
            Image.fromarray(1 - np.array(Image.open(mask))).save(mask)
            Image.fromarray(np.eye(16, dtype=np.uint8) * int(patient[1:]) * 40).save(
                mask.with_name(f"{patient}.png")
            )
        dp = {"epsilon": 8, "steps": 1, "sample_rate": 1, "method": method}
        config = tiny_study(at=at, dp=dp, training={"keep": "best"})
        make_homes(config, share_metrics=True)
        summed.clear()
        (rig := Rig(tmp_path / name / "out", learners=None)).run(config)
        folder = run_folder("site-a")
        replies = [json.loads(each.reply) for each in rig.exchanges if each.party != AGGREGATOR]
        lines = [each.fields for each in read_journal(folder) if each.event in TELLING]
        weights = next((folder / "model").glob("*.safetensors")).read_bytes()
        card = (folder / "model" / "README.md").read_text()
        assert "4 training, 1 validation" in (folder / "evaluation.md").read_text()
        assert "4 training" not in card and "| Dice |" not in card
        left = list(summed), list(map(without_keys, replies + lines)), weights
        return left, (folder / "evaluation.md").read_text()

    monkeypatch.setattr(randomness, "urandom", bytes)
    monkeypatch.setattr(noise, "token_hex", lambda size: "00" * size)
    monkeypatch.setattr(secrets, "randbits", lambda bits: 1)
    monkeypatch.setattr(Session, "contribute", watched)
    left, scores = observe("before")
    sides = json.loads((site_home("site-a") / "split.json").read_text())["patients"]
    held_out = [patient for patient, side in sides.items() if side != "train"]
    assert {sides[patient] for patient in held_out} == {"val", "test"}
    left_after, scores_after = observe("after", held_out)
    for after, before in zip(left_after, left, strict=True):
        assert after == before
    assert scores_after != scores


def test_a_model_that_mixes_a_batch_lets_no_test_patient_move_anothers_score():
    task = task_of(tiny_study(dp={"epsilon": 8}, channels=2))
    network = torch.nn.BatchNorm2d(2, track_running_stats=False)
    first, second = np.random.default_rng(0).random((2, 2, 16, 16), np.float32)
    alone, beside = (next(task.probabilities(network, each)) for each in ([first], [first, second]))
    assert np.array_equal(alone, beside)


@pytest.mark.parametrize("fault", ["sign_flip", "noise", "random"])
def test_separate_steps_reject_a_broken_sum_with_no_patients_help(tmp_path, fault):
    dp, rig = {"epsilon": 8, "steps": 2, "method": "separate"}, Rig(tmp_path)
    config = tiny_study(6, patients=4, dp=dp, at={0: {"fault": fault}})
    rig.simulate(config)
    for site in config.site_names[1:]:
        played = read_metrics(rig.site(site))
        assert [[each.accepted for each in r.decisions] for r in played] == [[False, True]] * 2
