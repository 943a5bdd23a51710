"""Whole encrypted studies of each task, and what their exported models give."""

import csv
import json

import monai
import numpy as np
import pytest
from PIL import Image

import secure_fl
from tests.studies import tiny_study
from tests.tasks import scenes

TRAINING = {"steps": 8, "learning_rate": 0.01}


def simulate(config, out):
    return secure_fl.simulate(config, out=out, progress=False)


def mean(summary, name):
    return np.mean([site.metrics[name] for site in summary.sites.values()])


def gain(config, name, folder):
    together = mean(simulate(config, folder / "run"), name)
    alone = (
        secure_fl.compare(config, out=folder / "alone", methods=["alone"], seeds=1).rows[0].mean
        / 100
    )
    return together - alone


def both_ways(folder):
    """Predict a site's images with `predict` and with its bundle, which must agree."""
    root, images = folder / "run/sites/site-a/model", folder / "site-a/images"
    written = secure_fl.predict(root, images, out=folder / "predicted")
    monai.bundle.run(
        config_file=str(root / "configs/inference.json"),
        bundle_root=str(root),
        dataset_dir=str(images),
        output_dir=str(folder / "bundled"),
    )
    for path in written:
        assert path.read_bytes() == (folder / "bundled" / path.name).read_bytes()
    metadata = json.loads((root / "configs/metadata.json").read_text())
    outputs = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
    return list(outputs.values()), json.loads((root.parent / "evaluation.json").read_text())


def test_a_multilabel_study_beats_training_alone_and_predicts_each_finding(tmp_path):
    settings = {"task": "multilabel", "classes": scenes.FINDINGS, "training": TRAINING}
    config = scenes.study_of(tmp_path, scenes.findings, 6, (8, 4, 16), rounds=10, **settings)
    assert gain(config, "auc", tmp_path) > 0.03

    outputs, report = both_ways(tmp_path)
    assert outputs == list(report["by_class"]) == scenes.FINDINGS
    with (tmp_path / "predicted/predictions.csv").open() as file:
        rows = {row["image"].rpartition("/")[2]: row for row in csv.DictReader(file)}
    for image in report["images"]:
        row = rows[image["image"].rpartition("/")[2]]
        chances = dict(zip(scenes.FINDINGS, image["probabilities"], strict=True))
        assert {name: float(row[name]) for name in chances} == pytest.approx(chances, abs=1e-4)
        assert row["findings"] == "|".join(name for name in chances if chances[name] > 0.5)
    assert any("|" in row["findings"] for row in rows.values())


def test_nested_regions_beat_training_alone_and_predict_writes_the_masks_that_were_scored(tmp_path):
    settings = {"classes": scenes.TUMOUR, "regions": scenes.REGIONS, "training": TRAINING}
    config = scenes.study_of(tmp_path, scenes.tumour, 6, (1, 2, 6), rounds=8, **settings)
    assert gain(config, "dice", tmp_path) > 0.02

    outputs, report = both_ways(tmp_path)
    assert outputs == report["structures"] == ["whole", "core"]
    for patient in report["patients"]:
        name = patient["images"][0].rpartition("/")[2]
        ours, truth = (
            np.array(Image.open(tmp_path / f / name)) for f in ("predicted", "site-a/labels")
        )
        pairs = ((ours >= least, truth >= least) for least in (1, 2))
        assert patient["dice"] == pytest.approx(
            [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
        )


@pytest.mark.parametrize("settings", [{}, {"regions": scenes.REGIONS}])
def test_the_labels_under_an_ignored_value_change_no_weight_and_no_score(settings, tmp_path):
    def run(name, under):
        def change(mask):
            """A band is ignored. With `under`, its values still say what lies beneath."""
            return np.where(np.arange(scenes.SIZE) < 9, 7 + under * mask, mask)

        site = {"ignore_values": [7, 8, 9]}
        at, relabel = dict.fromkeys(range(3), site), dict.fromkeys(range(3), change)
        config = scenes.study_of(
            tmp_path / name,
            scenes.tumour,
            3,
            (2, 1, 2),
            at,
            relabel,
            classes=scenes.TUMOUR,
            **settings,
        )
        metrics = simulate(config, tmp_path / name / "run").sites["site-a"].metrics
        return metrics, (
            tmp_path / name / "run/sites/site-a/model/weights.safetensors"
        ).read_bytes()

    assert run("one", False) == run("other", True)


@pytest.mark.parametrize("study", [{"version": 2}, {"fca": {"temperature": 1}}])
def test_sites_find_the_organ_that_only_their_peers_outline(study, tmp_path):
    at = {0: {"annotates": ["bright"]}, 1: {"annotates": ["dark"]}}
    relabel = {0: lambda mask: mask * (mask == 1), 1: lambda mask: mask * (mask == 2)}
    settings = {"classes": scenes.ORGANS, "training": TRAINING, "rounds": 8, **study}
    config = scenes.study_of(tmp_path, scenes.organs, 3, (4, 2, 2), at, relabel, **settings)
    summary = simulate(config, tmp_path / "run")

    truth = np.array(Image.open(tmp_path / "site-c/labels/7.png"))
    for name, own, other in (("site-a", "bright", 2), ("site-b", "dark", 1)):
        assert list(summary.sites[name].metrics["dice_by_class"]) == [own]
        folder = tmp_path / "run/sites" / name / "model"
        found = secure_fl.load_model(folder).predict(tmp_path / "site-c/images/7.png") == other
        assert 2 * (found & (truth == other)).sum() / (found.sum() + (truth == other).sum()) > 0.85
        assert f"not tested here: {scenes.ORGANS[other]}" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "multilabel", "at": {0: {"annotates": "rim"}}},
        {"regions": scenes.REGIONS, "at": {0: {"annotates": "whole"}}},
        {"at": {0: {"annotates": "rim"}}, "training": {"loss": "monai.losses:DiceFocalLoss"}},
    ],
)
def test_each_task_trains_under_dp_and_passes_its_audit(settings, tmp_path):
    config = tiny_study(classes=scenes.TUMOUR, dp={"epsilon": 8, "steps": 1}, rounds=1, **settings)
    assert all(0 < site.epsilon <= 8 for site in simulate(config, tmp_path).sites.values())
    audit = secure_fl.audit_run(tmp_path, leakage=False)
    assert not [finding for finding in audit.findings if finding.level == "failure"]


def test_masks_that_number_a_sites_only_organ_as_another_are_a_problem(tmp_path):
    at, relabel = {0: {"annotates": ["dark"]}}, {0: lambda mask: mask == 2}
    config = scenes.study_of(
        tmp_path, scenes.organs, 1, (1, 1, 1), at, relabel, classes=scenes.ORGANS
    )
    check = secure_fl.check(config, data_only=True)
    (problem,), (warning,) = check.problems, check.study_warnings
    assert "no site that trains has 'bright'" in warning
    assert "the masks show bright, and nothing that `annotates` lists" in problem
