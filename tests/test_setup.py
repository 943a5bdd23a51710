"""`scripts/setup` picks torch's build. pip and nvidia-smi are mocks, so nothing is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a choice")

CHECKOUT = Path(__file__).parents[1]
# Like the real one, it finds a special build only in PyTorch's own index.
PIP = 'echo "$*" >>pip.log; case "$*" in *--index-url*) ;; *torch==*+*) exit 1 ;; esac'


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)


@pytest.fixture
def set_up(tmp_path):
    """Runs the script beside an nvidia-smi, and gives pip's commands and the script's warnings."""
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/setup", "pyproject.toml", "constraints.txt"):
        shutil.copy(CHECKOUT / name, tmp_path / name)
    program(tmp_path / ".venv/bin/pip", "exit 1")
    program(tmp_path / ".venv/bin/python", PIP)

    def run(nvidia_smi):
        program(tmp_path / "bin/nvidia-smi", nvidia_smi)
        (log := tmp_path / "pip.log").write_text("")
        variables = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PYTHON": "true"}
        script = tmp_path / "scripts/setup"
        done = subprocess.run([script], env=variables, capture_output=True, text=True, check=True)
        return log.read_text(), done.stderr

    return run


@pytest.mark.parametrize(
    ("nvidia_smi", "build", "needs"),
    [
        ("exit 127", "cpu", None),
        ("echo 'Failed to initialize NVML'; exit 18", "cpu", None),
        ("echo '580.65.06, 9.0'", None, None),
        ("echo '590.10, 7.5'", None, None),
        ("echo '550.54.15, 8.0'", "cu126", None),
        ("echo '580.65.06, 7.0'", "cu126", None),
        ("echo '580.65.06, 8.0'; echo '580.65.06, 6.1'", "cu126", None),
        ("echo '570.86.10, 12.0'", None, "580"),
        ('case "$1" in *compute_cap*) exit 2 ;; esac; echo 470.82.01', "cu126", "525"),
    ],
)
def test_the_build_fits_the_gpu_and_its_driver_and_is_installed_once(
    set_up, nvidia_smi, build, needs
):
    commands, warnings = set_up(nvidia_smi)
    special = f"+{build} --index-url https://download.pytorch.org/whl/{build}"
    assert special in commands if build else "torch" not in commands
    assert "--editable ." in commands.splitlines()[-1]
    assert f"driver {needs} or newer" in warnings if needs else "driver" not in warnings
    assert set_up(nvidia_smi)[0] == ""


def test_a_cpu_build_is_replaced_when_a_gpu_comes_but_not_the_reverse(set_up, tmp_path):
    set_up("exit 127")
    (tmp_path / ".venv/lib/python3.11/site-packages/torch-2.13.0+cpu.dist-info").mkdir(parents=True)
    assert "uninstall --quiet --yes torch" in set_up("echo '580.65.06, 9.0'")[0]
    assert set_up("exit 9")[0] == ""
