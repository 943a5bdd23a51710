import errno
import os
import signal
import subprocess
import sys

import pytest

from secure_fl.cli import keygen
from secure_fl.cli.main import COMMANDS, main
from secure_fl.errors import ConfigError, RunError


def test_help_lists_every_command_and_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "secure_fl", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "secure_fl.cli.main" in imported
    assert not imported & {"numpy", "pydantic", "ray", "rich", "tenseal", "torch"}
    listed = {line.split()[0] for line in result.stdout.splitlines() if line.startswith("    ")}
    assert listed >= {name.replace("_", "-") for name in COMMANDS}


@pytest.mark.parametrize(
    ("error", "code", "text"),
    [
        (ConfigError("study.yaml: rounds: too few"), 2, "error: study.yaml: rounds: too few"),
        (RunError("no cohort is whole"), 1, "error: no cohort is whole"),
        (OSError(errno.ENOSPC, "No space left", "out/run.json"), 1, "out/run.json: No space left"),
        (KeyError("surprise"), 1, "SECURE_FL_DEBUG=1"),
        (KeyboardInterrupt(), 1, "interrupted"),
    ],
)
def test_error_ends_in_its_exit_code_and_no_traceback(monkeypatch, capsys, error, code, text):
    def fail(args):
        raise error

    monkeypatch.delenv("SECURE_FL_DEBUG", raising=False)
    monkeypatch.setattr(keygen, "run", fail)
    assert main(["keygen"]) == code
    printed = capsys.readouterr().err
    assert text in printed
    assert "Traceback" not in printed


def test_sigterm_unwinds_like_ctrl_c(monkeypatch, capsys):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(keygen, "run", lambda args: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["keygen"]) == 1
    assert "interrupted" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    "words",
    [
        ["{config}", "--set", "rounds=0", "seed=1"],
        ["{config}", "--set", "seed=1", "--set", "rounds=0"],
        ["--set", "seed=1", "rounds=0", "{config}"],
    ],
)
@pytest.mark.parametrize("command", ["simulate", "deploy-local"])
def test_bad_setting_exits_2_by_name_and_writes_nothing(tmp_path, capsys, words, command):
    config = tmp_path / "mine.yaml"
    config.write_text(
        "classes: [background, organ]\nimage_size: [8, 8]\nsites: [{name: a, data: 'phantom:0'}]"
    )
    words = [word.format(config=config) for word in words]
    assert main([command, "--out", str(tmp_path / "out"), *words]) == 2
    assert "mine.yaml: rounds" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_run_refuses_simulation_only_settings_before_it_looks_for_a_cluster(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("secure_fl.actors.engines.connect_to_cluster", pytest.fail)
    config = tmp_path / "study.yaml"
    config.write_text(
        "classes: [background, organ]\nimage_size: [8, 8]\n"
        "sites: [{name: a, data: images, fault: sign_flip}]"
    )
    assert main(["run", str(config), "--out", str(tmp_path / "out")]) == 2
    assert "fault" in capsys.readouterr().err


def test_configuration_left_out_of_the_upload_is_explained(tmp_path, capsys, monkeypatch):
    upload = tmp_path / "working_dir_files" / "package"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert main(["run", "studies/lungs.yaml", "--out", "out"]) == 2
    assert "`!/studies` in .rayignore" in capsys.readouterr().err
