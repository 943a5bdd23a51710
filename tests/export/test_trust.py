"""A folder that somebody sent runs no code unless the user says so."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import monai
import pytest
import yaml

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.config.trust import needs_trust
from secure_fl.errors import ConfigError, InputError
from secure_fl.export.predict import Model, load_model
from secure_fl.models.build import build_network
from tests.data.files import paired, study
from tests.export.test_export import trained
from tests.studies import tiny_study

MARK = "open('ran', 'w').close()\n"
CODE = f"""{MARK}
from torch import nn

def make(in_channels, out_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 1), nn.ReLU(), nn.Conv2d(4, out_channels, 1))

def loss():
    return nn.CrossEntropyLoss()
"""
NAME = "sent.net:make"
UNET = {"backbone": "monai.networks.nets:UNet", "arguments": {"channels": [4, 8], "strides": [2]}}


def forget():
    Path("ran").unlink(missing_ok=True)
    for name in ("sent", "sent.net"):
        sys.modules.pop(name, None)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with data, and with code in `sent/`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(Path(entry).absolute()) for entry in sys.path if entry])
    paired(tmp_path / "data", 6)
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/net.py").write_text(CODE)
    yield tmp_path
    forget()


def export(here, model):
    trained(study(here / "data", model=model), here, 0)
    shutil.copytree(here / "model", here / "sent", dirs_exist_ok=True)
    forget()
    return next((here / "data").rglob("*.png"))


def rewrite(change):
    fields = json.loads(Path("sent/model.json").read_text())
    change(fields)
    Path("sent/model.json").write_text(json.dumps(fields))


def test_a_models_own_code_runs_only_when_it_is_trusted(here, capsys):
    image = export(here, {"backbone": NAME})
    commands = (["predict", "sent", str(image)], ["evaluate", "sent", "data"])
    for command in commands:
        assert main([*command, "--out", "out"]) == 2
        error = capsys.readouterr().err
        assert NAME in error and "--trust-code" in error
    for call in (
        lambda: secure_fl.load_model("sent"),
        lambda: secure_fl.predict("sent", image, out="out"),
        lambda: secure_fl.evaluate("sent", "data", out="out"),
        lambda: Model.for_bundle(Path("sent/model.json").read_text()),
    ):
        with pytest.raises(InputError, match=f"{NAME}.*trust_code=True"):
            call()
    assert not Path("ran").exists() and not Path("out").exists()
    for command in commands:
        assert main([*command, "--out", "out", "--trust-code"]) == 0
    assert Path("ran").exists()
    assert secure_fl.predict("sent", image, out="other", trust_code=True)
    card = Path("sent/README.md").read_text()
    assert f"runs `{NAME}`" in card and "--out DIR --trust-code" in card


def test_the_bundle_of_such_a_model_asks_too(here):
    image = export(here, {"backbone": NAME})
    settings = {"config_file": "sent/configs/inference.json", "bundle_root": "sent"}
    with pytest.raises(RuntimeError):
        monai.bundle.run(**settings, dataset_dir=str(image))
    assert not Path("ran").exists()
    monai.bundle.run(**settings, dataset_dir=str(image), trust_code=True)
    assert list(Path("predictions").iterdir())


def test_a_study_takes_no_code_from_the_model_that_it_starts_from(here):
    export(here, {"backbone": NAME})
    settings = {
        "classes": ["background", "organ"],
        "image_size": [32, 32],
        "model": {"weights": "./sent"},
        "sites": [{"name": "north", "data": "data"}],
    }
    Path("study.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(ConfigError, match=f"{NAME}.*does not name"):
        load_config(Path("study.yaml"))
    assert main(["check", "study.yaml"]) == main(["simulate", "study.yaml", "--out", "run"]) == 2
    assert load_config(Path("study.yaml"), [f"model.backbone={NAME}"]).code == (NAME,)
    rewrite(lambda fields: fields["model"].update(arguments={"command": "anything"}))
    with pytest.raises(ConfigError, match="anything"):
        load_config(Path("study.yaml"), [f"model.backbone={NAME}"])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "settings", [{"model": {"backbone": NAME}}, {"training": {"loss": "sent.net:loss"}}], ids=str
)
def test_an_audit_runs_a_studys_code_only_when_it_is_trusted(settings, here):
    config = tiny_study(**settings, rounds=1, global_model=True)
    secure_fl.simulate(config, out="run", progress=False)
    forget()
    site = f"run/sites/{config.site_names[0]}"
    for call in (
        lambda: secure_fl.audit_run("run"),
        lambda: secure_fl.audit_run("run", leakage=False, canaries=10),
        lambda: secure_fl.make_extract(site, "extract", leakage=True),
    ):
        with pytest.raises(InputError, match=r"sent\.net:.*--trust-code"):
            call()
    assert secure_fl.audit_run("run", leakage=False).passed
    assert "--trust-code" in Path("run/report.html").read_text()
    assert not Path("ran").exists()
    assert main(["audit", "run", "--trust-code"]) == 0
    assert Path("ran").exists() and Path("run/every-model.json").exists()


@pytest.mark.parametrize(
    "model, network",
    [
        ({"backbone": "monai.bundle:load"}, {}),
        ({"backbone": "monai.networks.nets.unet:torch.hub.load"}, {}),
        ({"backbone": "monai.networks.nets:UNet.__init__"}, {}),
        ({"backbone": "monai.networks.nets.hovernet:download_url"}, {}),
        ({"backbone": "monai.networks.nets:TorchVisionFCModel"}, {}),
        ({"backbone": "monai.networks.nets:ResNet", "arguments": {"pretrained": "a.pt"}}, {}),
        ({"backbone": "monai_extra.networks.nets:UNet"}, {}),
        ({"backbone": "secure_fl.models.bundles:build_architecture"}, {}),
        ({"backbone": "bundle", "weights": "b"}, {"network": "Transchex", "arguments": {}}),
        (
            {"backbone": "bundle", "weights": "b"},
            {"network": "HoVerNet", "arguments": {"pretrained_url": "a.pt"}},
        ),
    ],
    ids=str,
)
def test_a_name_within_monai_or_secure_fl_is_not_trusted_for_its_prefix(model, network, here):
    export(here, UNET)
    rewrite(lambda fields: fields.update(model=fields["model"] | model, network=network))
    with pytest.raises(InputError, match="--trust-code"):
        load_model("sent")


def test_a_study_cannot_start_from_a_bundles_network_that_runs_outside_code(here):
    export(here, UNET)
    model = {"backbone": "bundle", "weights": str(here / "sent"), "arguments": {}}
    network = {"network": "TorchVisionFCModel", "arguments": {}}
    rewrite(lambda fields: fields.update(model=fields["model"] | model, network=network))
    with pytest.raises(ConfigError, match=r"TorchVisionFCModel.*does not name"):
        build_network(study(here / "data", model=model))


def test_only_monais_plain_losses_metrics_and_transforms_need_no_trust():
    plain = ("losses:DiceFocalLoss", "metrics:MeanIoU", "transforms:RandGaussianNoise")
    others = ("losses:PerceptualLoss", "transforms:LoadImage", "transforms:RandTorchVision")
    assert not any(needs_trust(f"monai.{name}", {}) for name in plain)
    assert all(needs_trust(f"monai.{name}", {}) for name in others)


def test_a_model_cannot_name_a_loss_or_a_metric(here):
    export(here, UNET)
    rewrite(lambda fields: fields["recipe"].update(training={"metrics": NAME}))
    with pytest.raises(InputError, match="damaged"):
        secure_fl.evaluate("sent", "data", out="out")
    assert not Path("ran").exists()


def python(*arguments):
    checkout = str(Path(secure_fl.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": checkout + os.pathsep + os.environ["PYTHONPATH"]}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def test_files_in_the_working_folder_stand_in_for_no_library(here):
    image = export(here, UNET)
    assert "none from outside" in Path("sent/README.md").read_text()
    # MONAI tries to import `itk` and `lmdb`, which need not be installed.
    for name in ("monai", "itk", "lmdb"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text(MARK)
    done = python("-m", "secure_fl", "predict", "sent", str(image), "--out", "out")
    assert done.returncode == 0, done.stderr
    assert "--trust-code" in python("-c", "import secure_fl; secure_fl.load_model('sent')").stderr
    assert not Path("ran").exists()


def test_a_models_folder_that_python_would_import_is_refused(here):
    export(here, UNET)
    sys.path.append(str(here))
    assert load_model("sent").classes
    Path("sent/__init__.py").write_text(MARK)
    with pytest.raises(InputError, match=r"__init__\.py"):
        load_model("sent")


def test_a_saved_transformer_passes_on_nothing_but_its_shape():
    from secure_fl.models.trunks import blank_trunk

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
    named = {"auto_map": {"AutoModel": "net.Model"}, "attn_implementation": "eager"}
    plain, given = (blank_trunk("dinov2", {"encoder": each}) for each in (shape, shape | named))
    assert repr(given.model) == repr(plain.model)
    assert given.model.layernorm.normalized_shape == (8,)
