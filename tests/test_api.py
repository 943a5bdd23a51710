import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import secure_fl
from secure_fl.api.arguments import DEMO, as_study
from secure_fl.config.load import load_config
from tests.studies import tiny_study

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))
    (tmp_path / "study.yaml").write_text(tiny_study().model_dump_json())
    return tmp_path / "study.yaml"


def test_every_export_exists_and_is_typed_and_documented():
    stub = ast.parse(Path(secure_fl.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    assert {alias.asname for node in imports for alias in node.names} == set(secure_fl.__all__)
    manual = (CHECKOUT / "docs" / "api.md").read_text()
    for name in secure_fl.__all__:
        assert getattr(secure_fl, name).__doc__
        assert f"`{name}" in manual


def test_functions_load_no_heavy_library_until_they_are_called():
    code = "import sys, secure_fl; secure_fl.simulate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "secure_fl.api" in loaded.split()
    assert not {"ray", "tenseal", "torch"} & set(loaded.split())


def test_study_goes_from_check_to_prediction_in_silence(config, tmp_path, capsys):
    assert secure_fl.check(config, sites="site-a").problems == ()
    changes = {"rounds": np.int64(1), "training.learning_rate": 1e-05, "image_size": (8, 8)}
    summary = secure_fl.simulate(
        config, out=str(tmp_path / "run"), overrides=changes, progress=False
    )
    assert isinstance(summary, secure_fl.Summary)
    assert summary.rounds_completed == 1
    Image.new("L", (9, 6), 128).save(tmp_path / "scan.png")
    model = tmp_path / "run" / "sites" / "site-a" / "model"
    (mask,) = secure_fl.predict(model, tmp_path / "scan.png", out=tmp_path / "masks")
    assert Image.open(mask).size == (9, 6)
    assert secure_fl.load_model(model).image_size == (8, 8)
    assert capsys.readouterr().out == ""


def test_init_writes_a_configuration_with_the_ignore_rules_beside_it(tmp_path):
    mask = np.zeros((16, 16), np.uint8)
    mask[4:9, 4:9] = 1
    for patient in range(6):
        for kind, pixels in (("images", mask * 100 + patient), ("labels", mask)):
            (tmp_path / "north" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "north" / kind / f"{patient}.png")
    assert load_config(secure_fl.init(tmp_path / "north", out=tmp_path)).site_names == ("north",)
    assert (tmp_path / ".rayignore").read_text() == (CHECKOUT / ".rayignore").read_text()


def test_compare_returns_a_row_for_each_method(config, tmp_path):
    methods = ("alone", "fedavg")
    comparison = secure_fl.compare(config, out=tmp_path / "c", methods=methods, seeds=1)
    assert {row.method for row in comparison.rows} == set(methods)


@pytest.mark.parametrize("overrides", [{"rounds": 0}, {"ronuds": 3}, {"rounds": object()}])
def test_bad_override_is_an_input_error(config, tmp_path, overrides):
    with pytest.raises(secure_fl.InputError):
        secure_fl.simulate(config, out=tmp_path / "run", overrides=overrides)
    assert not (tmp_path / "run").exists()


def test_override_may_hold_any_character(config):
    title = "\U00020bb7\u7530 study"
    assert as_study(config, {"about.title": title}).about.title == title


def test_demo_is_six_synthetic_sites_that_need_no_download():
    demo = load_config(DEMO)
    assert [site.data for site in demo.sites] == [f"phantom:{i}" for i in range(6)]
    assert all("synthetic" in name for name in demo.site_names)
    assert (demo.model.backbone, demo.model.weights, demo.engine) == ("unet", None, "ray")


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("configs/*.yaml")), ids=lambda p: p.name)
def test_example_configuration_is_valid_and_hides_each_site(path):
    assert min(map(len, load_config(path).cohort_members)) >= 3
