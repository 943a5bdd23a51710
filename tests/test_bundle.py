"""Sealing an offline bundle, and installing it. The test makes its one package itself."""

import ensurepip
import json
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from secure_fl.models.hub import INSTALLED

SCRIPTS = Path(__file__).parents[1] / "scripts"
WEIGHTS = "maker/net/model.safetensors"


def write_wheel(folder, tag="py3-none-any"):
    with zipfile.ZipFile(folder / f"ward-1.0+cpu-{tag}.whl", "w") as wheel:
        wheel.writestr("ward.py", "BEDS = 12")
        about = "ward-1.0+cpu.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: ward\nVersion: 1.0+cpu\n")
        wheel.writestr(f"{about}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{about}/RECORD", "")


@pytest.fixture
def bundle(tmp_path):
    (wheels := tmp_path / "a bundle/wheels").mkdir(parents=True)
    shutil.copy(next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")), wheels)
    (weights := wheels.parent / "weights" / WEIGHTS).parent.mkdir(parents=True)
    weights.write_bytes(b"weights")
    return wheels.parent


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    return runpy.run_path(str(SCRIPTS / "bundle"))


def install(bundle, env):
    command = sys.executable, bundle / "install.py", env, "--no-compile"
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_it_installs_the_wheels_and_puts_the_weights_where_they_are_sought(
    bundle, script, tmp_path
):
    write_wheel(bundle / "wheels")
    digest, env = script["seal"](bundle), tmp_path / "env"
    (bundle / "weights/unlisted").write_text("")
    code, said = install(bundle, env)
    assert (code, digest in said) == (0, True), said
    beds = subprocess.check_output([env / "bin/python", "-c", "import ward; print(ward.BEDS)"])
    weights = env / INSTALLED.relative_to(sys.prefix)
    assert (int(beds), (weights / WEIGHTS).read_bytes()) == (12, b"weights")
    assert not (weights / "unlisted").exists()
    assert "is not empty" in install(bundle, env)[1]
    assert (weights / WEIGHTS).exists()


@pytest.mark.parametrize("name", [f"weights/{WEIGHTS}", "requirements.txt", "SHA256SUMS"])
def test_a_file_that_was_cut_short_is_named_and_nothing_is_installed(
    bundle, script, tmp_path, name
):
    script["seal"](bundle)
    (bundle / name).write_text("")
    code, said = install(bundle, tmp_path / "env")
    assert (code, f"{name}. Copy the bundle again" in said) == (1, True)
    assert not (tmp_path / "env").exists()


def test_a_bundle_for_another_python_says_which(bundle, script, tmp_path):
    script["seal"](bundle)
    target = json.loads((bundle / "target.json").read_text())
    (bundle / "target.json").write_text(json.dumps(target | {"python": "3.99"}))
    assert "Run python3.99" in install(bundle, tmp_path / "env")[1]


def test_after_pip_fails_the_folder_is_empty_again(bundle, script, tmp_path):
    write_wheel(bundle / "wheels", "py3-none-manylinux_2_99_x86_64")
    script["seal"](bundle)
    code, said = install(bundle, tmp_path / "env")
    assert (code, "older Linux" in said, list((tmp_path / "env").iterdir())) == (1, True, [])
