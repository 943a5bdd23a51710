"""The commands as real processes, with real signals."""

import json
import signal
import socket
import subprocess
import sys

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.errors import InputError
from secure_fl.gate.record import read_run_record
from secure_fl.operations.local import deploy, set_up
from tests.network.kit import until
from tests.studies import tiny_study


def test_local_deployment_gives_each_party_a_process_and_each_site_a_model(tmp_path):
    config, processes = tiny_study(2, allow_peer_visibility=True), {}
    assert deploy(config, tmp_path / "out", processes.update).rounds_completed == 2
    assert [party.process.returncode for party in processes.values()] == [0] * 3
    assert len(list(tmp_path.glob("out/homes/*/runs/*/model/*.safetensors"))) == 2
    assert "https://127.0.0.1" in processes[""].log.read_text()
    assert secure_fl.audit_run(tmp_path / "out" / "coordinator").passed
    with pytest.raises(InputError, match="is not empty"):
        secure_fl.deploy_local(config, out=tmp_path / "out")


def test_ctrl_c_lets_a_local_deployments_sites_store_their_round_of_dp(tmp_path):
    # Only separate steps can lose a round. A joint step is worked out again at no cost.
    dp = {"epsilon": 8, "each_image_is_a_patient": True, "steps": 100, "method": "separate"}
    parties = {}

    def press_ctrl_c(now):
        parties.update(now)
        if "site-a" in now and "is training round 1" in now["site-a"].log.read_text():
            for party in now.values():  # As a terminal does.
                party.process.send_signal(signal.SIGINT)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deploy(tiny_study(1, dp=dp), tmp_path / "out", press_ctrl_c)
    assert [party.process.returncode for party in parties.values()] == [1, 1]
    assert "Stopping once this round is stored" in parties["site-a"].log.read_text()
    (run,) = tmp_path.glob("out/homes/site-a/runs/*")
    assert read_run_record(run).state.contribution


def test_both_commands_stop_on_sigterm_and_go_on_with_the_same_run(stack, tmp_path):
    folder = tmp_path / "deployed"
    set_up(tiny_study(1), folder, "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = {
        "coordinate": ["--out", folder / "out", "--listen", address, "--resume"],
        "join": ["--site", "site-a", "--coordinator", f"http://{address}"],
    }

    def start(name):
        command = [sys.executable, "-m", "secure_fl", name, folder / "study.yaml", *commands[name]]
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        stack.callback(process.kill)
        return process

    def stop(process, at):
        assert any(at in line for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        rest = process.stdout.read()
        assert (process.wait(), "interrupted" in rest, "Traceback" in rest) == (1, True, False), (
            rest
        )

    stop(start("coordinate"), at="Listening")
    run = secure_fl.status(folder / "out").run
    assert not secure_fl.status(folder / "out").running
    stop(start("join"), at="nothing listens")
    coordinator = start("coordinate")
    stop(start("join"), at="loading its data")
    site = start("join")
    until(lambda: site.poll() is not None)
    assert (site.returncode, coordinator.wait()) == (0, 0), site.stdout.read()
    assert json.loads((folder / "out" / "run.json").read_text())["run"] == run
    assert [path.name for path in (folder / "homes" / "site-a" / "runs").iterdir()] == [run]
    for name in commands:
        assert "finished" in start(name).stdout.read()


def test_study_without_keys_or_with_a_fault_is_refused_before_a_folder_is_made(tmp_path, capsys):
    for config, text in (
        (tiny_study(), "no `key`"),
        (tiny_study(at={0: {"fault": "nan"}}), "simulations"),
    ):
        (tmp_path / "study.yaml").write_text(config.model_dump_json())
        options = ["--out", str(tmp_path / "out"), "--listen", "127.0.0.1:0"]
        assert main(["coordinate", str(tmp_path / "study.yaml"), *options]) == 2
        assert text in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
