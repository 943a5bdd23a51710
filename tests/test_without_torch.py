"""A coordinator in an environment that holds only what requirements-coordinator.txt brings."""

import contextlib
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
import requests
import yaml
from packaging.requirements import Requirement

import secure_fl
from secure_fl.files.records import read_record
from secure_fl.jobs.finish import finish
from secure_fl.network.live import STATUS, CoordinatorLive
from tests.network.kit import Deployment, in_thread, until
from tests.studies import tiny_study

CHECKOUT = Path(__file__).parents[1]


def with_dependencies(names):
    found, waiting = {}, list(names)
    while waiting:
        if (each := distribution(waiting.pop())).name not in found:
            found[each.name] = each
            needs = map(Requirement, each.requires or ())
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """The packages are links to those of this environment."""
    env = tmp_path_factory.mktemp("coordinator")
    venv.create(env, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": env}))
    listed = (CHECKOUT / "requirements-coordinator.txt").read_text()
    needed = with_dependencies(re.findall(r"^\w\S*", listed, re.MULTILINE))
    assert not {"torch", "monai", "ray", "opacus"} & needed.keys()
    links = {
        f.parts[0]: each.locate_file(f.parts[0]) for each in needed.values() for f in each.files
    }
    for name, target in (links | {"secure_fl": CHECKOUT / "secure_fl"}).items():
        if name not in ("..", "__pycache__"):
            (packages / name).symlink_to(target)
    return [env / "bin" / Path(sys.executable).name, "-I", "-m", "secure_fl"]


def run(*command, code=0):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


@contextlib.contextmanager
def started(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_invites_and_says_what_a_sites_command_lacks(command, tmp_path):
    sites = [{"name": name} for name in ("north", "south", "west")]
    study = {"classes": ["background", "organ"], "sites": sites, "dp": {"epsilon": 8}}
    (path := tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    out = "--out", tmp_path / "out"
    lines = run(*command, "invite", path, *out, "--coordinator", "https://coordinator.invalid")
    assert lines.count("coordinator.invalid") == 3
    assert "an installation for a coordinator leaves out" in run(*command, "self-test", code=1)


def test_it_coordinates_shows_and_audits_a_study_and_keeps_the_released_model(command, tmp_path):
    results = {"results": {"release_model": True}, "global_model": True}
    config = tiny_study(rounds=1, engine="ray", dp={"epsilon": 8, "steps": 1}, **results)
    with contextlib.ExitStack() as stack:
        sites = Deployment(stack, config, tmp_path, finish)
        study, out = tmp_path / "study.yaml", sites.out
        listen = "--out", out, "--listen", "127.0.0.1:0"
        coordinator = stack.enter_context(started(*command, "coordinate", study, *listen))
        until(lambda: (out / STATUS).exists() or coordinator.poll())
        sites._port = int(read_record(out / STATUS, CoordinatorLive).url.rpartition(":")[2])
        joined = [in_thread(sites.join, name) for name in config.site_names]
        said = coordinator.communicate()[0]
        assert coordinator.returncode == 0
        assert all((each.result() / "model").is_dir() for each in joined)
    assert "Ray is not installed" in said
    assert "needs PyTorch" in said
    assert "finished" in run(*command, "status", out)
    run(*command, "audit", out)
    with started(*command, "console", out) as console, requests.Session() as browser:
        browser.trust_env = False
        first = browser.get(console.stdout.readline().split()[-1])
        pages = first, *(browser.get(first.url + page) for page in ("results", "files/audit.html"))
    assert [(page.status_code, "site-a" in page.text) for page in pages[::2]] == [(200, True)] * 2
    assert pages[1].ok

    settings = {"overrides": {"engine": "in_process"}, "progress": False}
    secure_fl.coordinate(study, out=out, listen="127.0.0.1:0", resume=True, **settings)
    assert secure_fl.load_model(out / "global", "cpu").network
