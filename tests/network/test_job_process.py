"""The job of `join` is another process, which its gate replaces and which ends with it."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from secure_fl.actors.single import job_actors
from secure_fl.federation import work
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import Refusal
from secure_fl.federation.progress import ignore
from secure_fl.federation.steps import ShakeHands, StatePosition
from secure_fl.gate.job import child
from secure_fl.site.join import child_jobs
from tests.network.test_site import OPEN, SITE, Puppet
from tests.private_ray import alive, loopback_only, until
from tests.studies import tiny_study

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TITLES = {"in_process": "-m secure_fl.jobs", "ray": "ray::JobWorker"}


@pytest.fixture(params=["in_process", pytest.param("ray", marks=pytest.mark.ray)])
def puppet(request, stack, tmp_path):
    stack.enter_context(loopback_only())
    return Puppet(stack, tmp_path / "deployed", sites=1, engine=request.param)


def title_of(process):
    return " ".join(process.as_dict(["cmdline"])["cmdline"] or ())


def job_of(gate, puppet):
    title, family = TITLES[puppet.config.engine], alive(gate.children(recursive=True))
    (job,) = (process for process in family if title in title_of(process))
    return job


def has_torch(process):
    return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def test_job_is_apart_from_the_gate_is_replaced_if_killed_and_ends_with_the_gate(puppet, stack):
    study, log = puppet.folder / "study.yaml", puppet.folder / "join.log"
    command = [sys.executable, "-m", "secure_fl", "join", study, "--site", SITE]
    command += ["--coordinator", puppet.relay.url, "--set", f"engine={puppet.config.engine}"]
    output = stack.enter_context(log.open("w"))
    gate = stack.enter_context(psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT))
    stack.callback(lambda: gate.poll() is None and gate.kill())

    def ask(request, *parcels):
        puppet.call = call = puppet.post(request, *parcels)
        until(lambda: call.answer or gate.poll() is not None)
        assert call.answer, log.read_text()
        return json.loads(call.answer.reply)["code"]

    assert ask(OPEN) == "ok", log.read_text()
    for step in ("hello", "join", "confirm", "begin"):
        assert ask(ShakeHands(step=step), tuple(puppet.call.answer.parcel)) == "ok"
    first = job_of(gate, puppet)
    assert (has_torch(gate), has_torch(first)) == (False, True)
    assert not [each for each in gate.children(recursive=True) if "SiteWorker" in title_of(each)]
    # As systemd does by default. Only the gate may decide when a round of DP is given up.
    first.terminate()
    assert ask(StatePosition()) == "ok"
    first.kill()
    assert ask(StatePosition()) == "died"
    assert ask(OPEN) == "ok"
    second, family = job_of(gate, puppet), gate.children(recursive=True)
    assert second != first
    gate.kill()
    until(lambda: not alive(family), patience=60)


def test_frozen_job_is_ended_and_its_replacement_works(puppet, stack):
    config, gate = puppet.config, psutil.Process()
    jobs = job_actors(config, SITE, ignore) if config.engine == "ray" else child_jobs(config, SITE)
    start_job = stack.enter_context(jobs)
    describe = work.Describe(config=without_paths(config), site=SITE, home=str(puppet.home))
    with contextlib.closing(start_job()) as job:
        (frozen := job_of(gate, puppet)).send_signal(signal.SIGSTOP)
        job._link.settimeout(0.2)
        with pytest.raises(Refusal) as caught:
            job.call(describe, None)
    assert caught.value.code == "late"
    with contextlib.closing(start_job()) as job:
        assert not alive([frozen])
        assert job.call(describe, None).shape.weights


@pytest.mark.parametrize("puppet", [pytest.param("ray", marks=pytest.mark.ray)], indirect=True)
def test_job_that_ray_kills_for_memory_says_so(puppet, stack, monkeypatch):
    """The kill is real. Ray's verdict is not, since that would take all the machine's memory."""
    import ray

    job = stack.enter_context(job_actors(puppet.config, SITE, ignore))()
    stack.callback(job.close)
    job_of(psutil.Process(), puppet).kill()
    for code in ("died", "memory"):
        with pytest.raises(Refusal) as caught:
            job.call(work.Check(round=1), None)
        assert caught.value.code == code
        monkeypatch.setattr(ray, "get", Mock(side_effect=ray.exceptions.OutOfMemoryError("")))


def test_job_ends_in_the_middle_of_its_work_once_its_gate_has_gone(tmp_path, monkeypatch):
    """The model's own code never returns, so the job does not read from its socket."""
    (tmp_path / "endless.py").write_text(
        f"import time\nopen({str(tmp_path / 'began')!r}, 'w').close()\ntime.sleep(3600)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    config, before = tiny_study(1, model={"backbone": "endless:net"}), psutil.Process().children()
    with child() as link:
        (job,) = set(psutil.Process().children()) - set(before)
        work.send(link, work.Describe(config=without_paths(config), site=SITE, home=str(tmp_path)))
        until((tmp_path / "began").exists, patience=120)
        link.close()
        until(lambda: not alive([job]), patience=30)
