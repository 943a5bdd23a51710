"""Real signals to the real processes of one simulation on Ray, which still ends as it should."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import secure_fl
from secure_fl.federation.lines import Lines
from secure_fl.federation.progress import RoundStarted, SiteProgress
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.run_state import read_run_state
from tests.private_ray import PATIENCE, alive, loopback_only, until
from tests.studies import tiny_study

pytestmark = pytest.mark.ray

# One thread, as in this process, so that the arithmetic is the same.
STUDY = tiny_study(3, rounds=5, engine="ray", resources={"cpus": 1})
CHECKOUT = Path(__file__).parents[2]


def strike_at_first_upload(monkeypatch, blows):
    """Call `blows[round]` once, in the middle of that round. The sites get a single worker."""
    show, now = Lines.__call__, 0

    def listener(self, event):
        nonlocal now
        show(self, event)
        if isinstance(event, RoundStarted):
            now = event.round
        if isinstance(event, SiteProgress) and event.activity == "uploaded" and now in blows:
            blows.pop(now)()

    monkeypatch.setattr(Lines, "__call__", listener)
    monkeypatch.setattr("secure_fl.actors.placement.BYTES_A_WORKER", 2**60)


def kill_worker(title):
    family = alive(psutil.Process().children(recursive=True))
    (worker,) = (process for process in family if title in "".join(process.cmdline()))
    worker.kill()


def doomed_driver(round_, signal_number, *arguments):
    """The command, which lists its processes and then signals its group, as a terminal does."""
    from secure_fl.cli.main import main

    def blow():
        pids = [process.pid for process in psutil.Process().children(recursive=True)]
        print(json.dumps({"pids": pids, "folder": os.environ["RAY_TMPDIR"]}), flush=True)
        os.killpg(0, int(signal_number))

    strike_at_first_upload(pytest.MonkeyPatch(), {int(round_): blow})
    sys.exit(main(arguments))


def run_doomed(round_, signal_number, *arguments):
    """Returns once Ray's processes and folder are gone."""
    code = "import sys, tests.actors.test_kills as t; t.doomed_driver(*sys.argv[1:])"
    command = [sys.executable, "-c", code, *map(str, (round_, int(signal_number), *arguments))]
    result = subprocess.run(
        command,
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=PATIENCE,
    )
    assert "{" in result.stdout, result.stderr
    ray = json.loads(result.stdout.splitlines()[-1])
    assert len(ray["pids"]) > 4
    if signal_number == signal.SIGKILL:
        until(lambda: not Path(ray["folder"]).exists())
        until(lambda: not living(ray["pids"]))
    assert not living(ray["pids"])
    assert not Path(ray["folder"]).exists()
    return result


def living(pids):
    return alive(process for process in psutil.process_iter() if process.pid in pids)


def test_study_survives_the_death_of_driver_sites_and_aggregator(tmp_path, monkeypatch, capsys):
    config, out = tmp_path / "study.yaml", tmp_path / "out"
    config.write_text(STUDY.model_dump_json())
    command = ("simulate", config, "--out", out)
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), psutil.Process().children()
    with loopback_only():
        assert run_doomed(2, signal.SIGKILL, *command).returncode == -signal.SIGKILL
        assert read_run_state(out).completed == 1

        stopped = run_doomed(3, signal.SIGTERM, *command, "--resume")
        assert (stopped.returncode, read_run_state(out).completed) == (1, 2)
        assert "--resume" in stopped.stderr
        assert "Traceback" not in stopped.stderr

        blows = {
            3: lambda: kill_worker("ray::SiteWorker"),
            4: lambda: kill_worker("ray::AggregatorWorker"),
        }
        strike_at_first_upload(monkeypatch, blows)
        summary = secure_fl.simulate(config, out=out, resume=True)
    after = dict(os.environ), signal.getsignal(signal.SIGTERM), psutil.Process().children()
    assert after == before

    printed = capsys.readouterr().out
    assert "Round 3 is tried again" in printed
    assert "Round 4 is tried again, since the aggregator died" in printed
    undisturbed = simulate(STUDY, tmp_path / "undisturbed")
    assert summary.rounds_completed == 5
    for name, site in undisturbed.sites.items():
        assert summary.sites[name].metrics["dice"] == site.metrics["dice"] > 0


def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path):
    command = [sys.executable, "-m", "secure_fl", "simulate", "--out", tmp_path / "out"]
    with (
        loopback_only(),
        psutil.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell starts its background jobs, perhaps this test, deaf to Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as driver,
    ):
        until(lambda: "raylet" in map(name_of, driver.children(recursive=True)))
        family = driver.children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)
        _, complaint = driver.communicate(timeout=PATIENCE)
    assert driver.returncode == 1
    assert "interrupted" in complaint
    assert "Traceback" not in complaint
    assert not alive(family)


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None
