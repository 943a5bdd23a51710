"""A study's own transforms and metrics, the policy on such code, and the example that uses them."""

import hashlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import secure_fl
from secure_fl.config.load import load_config
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError
from secure_fl.evaluation.evaluate import evaluate, score
from secure_fl.models.build import build_network
from secure_fl.storage.pins import not_allowed, pinned
from secure_fl.tasks.own_code import vet_own_code
from secure_fl.tasks.own_transforms import OwnTransforms
from secure_fl.tasks.table import task_of
from secure_fl.training.learner import Learner
from tests.studies import tiny_study

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "dynunet"


def transformed(quirk=None, **settings):
    named = {"factory": "tests.tasks.clinic:transforms", "arguments": {"quirk": quirk}}
    return tiny_study(1, training={"steps": 2, "transforms": named}, **settings)


def measured(*metrics, **settings):
    return tiny_study(1, patients=30, training={"metrics": metrics}, **settings)


@pytest.mark.parametrize("quirk", [None, "numpy"])
def test_transforms_repeat_with_their_seed_and_leave_other_randomness_alone(quirk):
    transforms = OwnTransforms(transformed(quirk, dp={"epsilon": 8}))
    image, label = torch.rand(1, 16, 16), torch.eye(16, dtype=torch.uint8)
    state = np.random.get_state()[1].copy(), torch.get_rng_state()

    first, again, other = (transforms(image, label, seed) for seed in (1, 1, 2))

    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], other[0])
    assert (type(first[0]), first[1].dtype, first[1].shape) == (torch.Tensor, label.dtype, (16, 16))
    assert np.array_equal(state[0], np.random.get_state()[1])
    assert torch.equal(state[1], torch.get_rng_state())


def test_transforms_change_training_and_not_validation():
    def first_round(config):
        learner = Learner(config, config.sites[0], load_site(config, config.sites[0]))
        before = learner.merge(1, []).validation_loss
        return before, learner.train(1).update.weights

    plain, own, again = map(first_round, (tiny_study(1), transformed(), transformed()))
    assert plain[0] == own[0]
    assert not np.array_equal(plain[1], own[1])
    assert np.array_equal(own[1], again[1])


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        ("array", "names end in `d`"),
        ("image_only", "RandFlipd move the image apart from its mask"),
        ("smooth_label", 'mode="nearest"'),
        ("crop", "changed the shapes"),
        ("several", "returned a list"),
        ("load", "reads the files itself"),
        ("blend", "one patient's image could carry another's"),
    ],
)
def test_transforms_that_would_spoil_training_are_refused(quirk, cause):
    with pytest.raises(ConfigError, match=cause):
        vet_own_code(task_of(transformed(quirk, dp={"epsilon": 8})))


def test_a_transform_that_predict_would_lack_is_warned_of():
    (warning,) = secure_fl.check(transformed("normalise")).study_warnings
    assert "NormalizeIntensityd is not random" in warning


def summary_of(task, split, logits):
    chances = iter(task.activate(logits).numpy())
    return score(task, split, map(task.decide, chances) if logits.ndim > 2 else chances).summary()


def test_monais_metrics_agree_with_the_built_in_ones():
    for metric, ours, settings in (
        ("DiceMetric", "dice", {}),
        ("DiceMetric", "dice", {"classes": ["no", "a", "b"], "regions": {"ab": ["a", "b"]}}),
        ("ROCAUCMetric", "auc", {"task": "classification"}),
    ):
        config = measured(f"monai.metrics:{metric}", **settings)
        task, split = task_of(config), load_site(config, config.sites[0]).train
        vet_own_code(task)
        logits = torch.randn(len(split.samples), *config.outputs.shape(config.image_size))
        summary = summary_of(task, split, logits)
        assert summary["extra"] == {metric: pytest.approx(summary[ours], abs=1e-6)}


def test_on_a_large_image_a_metric_gets_one_structure_at_a_time(monkeypatch):
    monkeypatch.setattr("secure_fl.tasks.own_metrics.MOST_VALUES", 0)
    config = measured("monai.metrics:DiceMetric", classes=["no", "a", "b"])
    task, split = task_of(config), load_site(config, config.sites[0]).train
    logits = torch.randn(len(split.samples), *config.outputs.shape(config.image_size))
    summary = summary_of(task, split, logits)
    assert summary["extra"] == {"DiceMetric": pytest.approx(summary["dice"], abs=1e-6)}


def test_a_metric_is_built_for_the_structures_that_the_site_outlines():
    config = measured("monai.metrics:DiceMetric", classes=["no", "a", "b"])
    vet_own_code(task_of(config, config.sites[0].model_copy(update={"annotates": ("b",)})))


def test_a_metric_that_fails_is_refused_early_or_else_costs_only_its_own_figure():
    def failing(after):
        return {"factory": "tests.tasks.clinic:agreement", "arguments": {"fail_after": after}}

    with pytest.raises(ConfigError, match=r"training\.metrics: agreement fails.*tired"):
        vet_own_code(task_of(measured(failing(0))))
    config = measured(failing(3), failing(None))
    vet_own_code(task_of(config))
    found = evaluate(
        build_network(config), task_of(config), load_site(config, config.sites[0]), "test"
    )
    assert found.extra["agreement"] is None
    assert 0 < found.extra["agreement_2"] < 1
    assert found.extra_failures == {"agreement": "ValueError: tired"}


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield tmp_path
    sys.modules.pop("clinic", None)


def test_a_pin_holds_the_content_of_a_file_and_is_checked_without_running_it(working_folder):
    source = b"raise SystemExit('imported')\n"
    (working_folder / "clinic.py").write_bytes(source)
    pin = f"clinic:loss@sha256:{hashlib.sha256(source).hexdigest()}"
    assert pinned("clinic:loss") == pin
    assert not_allowed(["clinic:loss", "clinic:other"], [pin]) == ["clinic:other"]

    (working_folder / "clinic.py").write_bytes(source + b"#")
    assert not_allowed(["clinic:loss"], [pin, "clinic:loss"]) == ["clinic:loss"]
    assert not_allowed(["clinic:loss"], ["clinic:loss"]) == []
    assert not_allowed(["absent:loss"], ["absent:loss@sha256:"]) == ["absent:loss"]


def test_a_pin_covers_every_file_of_a_package(working_folder):
    (working_folder / "ward/deep/__pycache__").mkdir(parents=True)
    for name in ("__init__.py", "losses.py", "deep/helper.py"):
        (working_folder / "ward" / name).write_text("raise SystemExit('imported')\n")
    pin = pinned("ward.losses:build")
    (working_folder / "ward/deep/__pycache__/helper.pyc").write_text("compiled")
    assert not not_allowed(["ward.losses:build"], [pin])
    (working_folder / "ward/deep/helper.py").write_text("changed = True\n")
    assert not_allowed(["ward.losses:build"], [pin])


def test_the_example_fine_tunes_a_dynunet_from_its_checkpoint(working_folder):
    for name in ("clinic.py", "pretrain.py", "study.yaml"):
        shutil.copy(EXAMPLE / name, working_folder)
    lines = [
        line for name in ("clinic.py", "study.yaml") for line in Path(name).read_text().splitlines()
    ]
    assert len(lines) < 40
    torch.manual_seed(0)
    np.random.seed(0)
    runpy.run_path("pretrain.py")
    saved = torch.load("discs.pt", weights_only=True)["state_dict"]
    start = build_network(load_config(Path("study.yaml"))).module.state_dict()
    first, aside = "input_block.conv1.conv.weight", "deep_supervision_heads.0.conv.conv.weight"
    assert torch.equal(start[first], saved[first])

    overrides = {"engine": "in_process", "rounds": 3, "training.steps": 10}
    summary = secure_fl.simulate("study.yaml", out="run", overrides=overrides, progress=False)

    for site in summary.sites.values():
        assert site.metrics["dice"] > 0.6
        assert 0.4 < site.metrics["extra"]["MeanIoU"] < site.metrics["dice"]
    trained = secure_fl.load_model(
        "run/sites/north/model", trust_code=True
    ).network.module.state_dict()
    assert not torch.equal(trained[aside], start[aside])
    assert "extra" in json.loads(Path("run/sites/north/evaluation.json").read_text())
