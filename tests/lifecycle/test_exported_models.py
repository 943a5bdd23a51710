"""What can be done with an exported model: score it elsewhere, and start a new study from it."""

import json
import shutil

import pytest
import torch

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.errors import ConfigError, InputError
from secure_fl.models.build import build_network
from tests.federation.harness import Rig, write_images
from tests.studies import tiny_study


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write_images(folder / "data", [f"p{number}" for number in range(8)])
    config = tiny_study(1, at={0: {"data": data}}, training={"steps": 15, "learning_rate": 0.03})
    Rig(folder / "run", learners=None).simulate(config)
    return folder / "run/sites/site-a/model", folder / "data"


def dice_by_patient(folder):
    patients = json.loads((folder / "evaluation.json").read_text())["patients"]
    return {each["patient"]: each["dice"] for each in patients}


def test_evaluate_scores_every_case_as_the_site_scored_its_test_patients(trained, tmp_path, capsys):
    model, data = trained
    assert main(["evaluate", str(model), str(data / "manifest.csv"), "--out", str(tmp_path)]) == 0
    assert "Dice: " in capsys.readouterr().out
    everyone, at_the_site = dice_by_patient(tmp_path), dice_by_patient(model.parent)
    assert len(everyone) == 8
    assert at_the_site.items() <= everyone.items()
    with pytest.raises(InputError, match="--overwrite"):
        secure_fl.evaluate(model, data / "manifest.csv", out=tmp_path)


def test_evaluate_reads_labels_as_a_site_would(trained, tmp_path, capsys):
    model, manifest = trained[0], trained[1] / "manifest.csv"
    assert secure_fl.evaluate(model, manifest, out=tmp_path / "a")["dice"] > 0.7
    command = ["evaluate", str(model), str(manifest), "--out", str(tmp_path / "b"), "--set"]
    assert main([*command, "annotates=[liver]"]) == main([*command, "dp={epsilon: 1}"]) == 2
    errors = capsys.readouterr().err
    assert "liver" in errors
    assert "dp: cannot be set here" in errors
    assert main([*command, "label_map={0: organ, 1: background}"]) == 0
    assert json.loads((tmp_path / "b/evaluation.json").read_text())["summary"]["dice"] < 0.3


def warm(folder, model, *overrides):
    (folder / "study.yaml").write_text(
        "classes: [background, organ]\nimage_size: [16, 16]\nchannels: 1\nrounds: 1\n"
        f"model: {{weights: '{model}'}}\ntraining: {{steps: 1}}\nengine: in_process\n"
        "sites: [{name: late, data: 'phantom:4:8'}]\n"
    )
    return load_config(folder / "study.yaml", overrides)


def differing(network, model):
    before = secure_fl.load_model(model, "cpu").network.state_dict()
    return {
        name for name, now in network.state_dict().items() if not torch.equal(now, before[name])
    }


def test_a_warm_start_is_the_exported_model_and_exports_one_that_stands_alone(trained, tmp_path):
    start = shutil.copytree(trained[0], tmp_path / "start")
    config = warm(tmp_path, start)
    assert differing(build_network(config), start) == set()
    Rig(tmp_path / "run", learners=None).simulate(config)
    assert secure_fl.audit_run(tmp_path / "run", leakage=False).passed
    shutil.rmtree(start)
    assert differing(secure_fl.load_model(tmp_path / "run/sites/late/model").network, trained[0])


@pytest.mark.parametrize("classes", ["[background, liver]", "[background, organ, cyst]"])
def test_other_classes_get_a_new_head_and_keep_the_rest(trained, tmp_path, classes):
    network = build_network(warm(tmp_path, trained[0], f"classes={classes}"))
    assert differing(network, trained[0]) == {"output.weight", "output.bias"}


@pytest.mark.parametrize(
    ("override", "message"),
    [("model.width=4", r"model\.width: is 4, but"), ("channels=3", "does not fit the model")],
)
def test_a_study_that_does_not_fit_the_exported_model_is_refused(
    trained, tmp_path, override, message
):
    with pytest.raises(ConfigError, match=message):
        build_network(warm(tmp_path, trained[0], override))


def test_changed_weights_are_refused(trained, tmp_path):
    start = shutil.copytree(trained[0], tmp_path / "start")
    with (start / "weights.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(ConfigError, match="damaged or from another model"):
        build_network(warm(tmp_path, start))
