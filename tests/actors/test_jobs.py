"""Studies submitted with the real `ray job submit`, to a head and a node for each site."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from secure_fl.actors.private import NodeSpec, PrivateRay, environment_with, private_ray
from secure_fl.cli.main import main
from secure_fl.storage.new_identity import create_identity
from secure_fl.storage.policy import Policy
from secure_fl.storage.policy_file import write_policy
from tests.private_ray import PATIENCE, alive, loopback_only, until
from tests.studies import tiny_study

pytestmark = pytest.mark.ray

STUDY = tiny_study(3, engine="ray")
SITES = STUDY.site_names
SCRIPTS = Path(sys.executable).parent


@dataclass
class Consortium:
    ray: PrivateRay
    root: Path
    roster: dict
    parents: dict = field(default_factory=dict)
    """For each job's process that was seen: its parent's id and title, and whether it had torch."""

    def home(self, site):
        """Each node is told of its own site's folder only, as if no disk were shared."""
        return self.root / f"node-{site}" / site

    def set_policy(self, site, **terms):
        data = f"phantom:{SITES.index(site)}:8"
        fixed = {"site": site, "data": data, "roster": self.roster, "cohorts": (SITES,)}
        write_policy(self.home(site), Policy(**fixed | terms))

    def call(self, *command, **variables):
        environment = environment_with({**self.ray.environment, "no_proxy": "*", **variables})
        return subprocess.run(
            command,
            cwd=self.root / "study",
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )

    def submit(self, *arguments):
        submit = (SCRIPTS / "ray", "job", "submit", "--address", self.ray.jobs_url)
        return self.call(*submit, "--working-dir", ".", "--", "secure-fl", "run", *arguments)

    def note_jobs(self):
        for process in psutil.Process(self.ray.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if "secure_fl.jobs" in process.cmdline():
                    gate = process.parent()
                    torch = "libtorch" in Path(f"/proc/{gate.pid}/maps").read_text()
                    self.parents[process] = gate.pid, gate.cmdline()[0].partition(".")[0], torch

    def workers(self):
        family = alive(psutil.Process(self.ray.pid).children(recursive=True))
        titles = ("".join(process.as_dict(["cmdline"])["cmdline"] or ()) for process in family)
        return [title for title in titles if title.startswith(("ray::Site", "ray::Aggregator"))]


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    root = tmp_path_factory.mktemp("consortium")
    (root / "study" / "scans").mkdir(parents=True)
    (root / "study" / "scans" / "IM000001").write_text("a scan")
    (root / "study" / "identity.key").write_text("a key")
    (root / "study" / "study.yaml").write_text(STUDY.model_dump_json())
    shutil.copy(Path(__file__).parents[2] / ".rayignore", root / "study")
    roster = {site: create_identity(root / f"node-{site}" / site) for site in SITES}
    nodes = [
        NodeSpec(
            1, 0, {f"site:{site}": 1}, variables={"SECURE_FL_HOME": str(root / f"node-{site}")}
        )
        for site in SITES
    ]
    with pytest.MonkeyPatch.context() as patch, loopback_only():
        patch.setenv("PATH", str(SCRIPTS), prepend=os.pathsep)
        patch.setenv("no_proxy", "*")
        with private_ray([NodeSpec(1, 0), *nodes], jobs=True) as ray:
            yield Consortium(ray, root, roster)


@pytest.fixture(scope="module")
def finished(consortium):
    """The driver's folder of a job that has ended well. Only the first site shares metrics."""
    for site in SITES:
        consortium.set_policy(site, require_dp=False, share_metrics=site == SITES[0])
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(consortium.submit, "study.yaml", "--out", "runs/first")
        until(lambda: submitted.done() or consortium.note_jobs(), pause=1)
    job = submitted.result()
    assert job.returncode == 0, job.stdout
    # Under the home folder of the driver's node, and not in the upload, which Ray may delete.
    return Path(consortium.ray.environment["RAY_TMPDIR"], "home", "runs", "first")


def test_job_ends_with_a_model_at_every_site_and_none_at_the_driver(consortium, finished):
    summary = json.loads((finished / "summary.json").read_text())
    assert summary["rounds_completed"] == STUDY.rounds
    assert ["dice" in summary["sites"][site] for site in SITES] == [True, False, False]
    for site in SITES:
        assert list(consortium.home(site).glob("runs/*/model/*.safetensors"))
    assert not list(finished.rglob("*.safetensors"))


def test_each_sites_job_is_a_child_of_its_gates_actor_and_ends_with_the_run(consortium, finished):
    gates = set(consortium.parents.values())
    assert [gate[1:] for gate in gates] == [("ray::SiteWorker", False)] * len(SITES)
    until(lambda: not alive(consortium.parents))


def test_job_passes_its_audit_at_the_driver_and_at_every_site(consortium, finished):
    at_sites = [next(consortium.home(site).glob("runs/*")) for site in SITES]
    for folder in (finished, *at_sites):
        assert main(["audit", str(folder)]) == 0
        assert (folder / "audit.html").exists()


def test_neither_scan_nor_key_reaches_any_node(consortium, finished):
    session = Path(consortium.ray.environment["RAY_TMPDIR"], "ray", "session_latest")
    uploaded = {path.name for path in session.glob("runtime_resources/working_dir_files/**/*")}
    assert "study.yaml" in uploaded
    assert not uploaded & {"scans", "IM000001", "identity.key"}


def test_job_that_loosens_a_sites_epsilon_cap_fails_and_leaves_no_actor(consortium, tmp_path):
    # One site, since each takes seconds to load its libraries.
    site, study = SITES[0], tiny_study(1, engine="ray", dp={"epsilon": 8})
    alone = {"roster": {site: consortium.roster[site]}, "cohorts": ((site,),), "smallest_cohort": 1}
    consortium.set_policy(site, epsilon_cap=2, **alone)
    (consortium.root / "study" / "alone.yaml").write_text(study.model_dump_json())
    job = consortium.submit("alone.yaml", "--out", tmp_path / "out")
    assert job.returncode != 0
    assert "refuses the study: `dp.epsilon` is above its cap" in job.stdout
    assert "exit code 2" in job.stdout
    until(lambda: not consortium.workers())


def test_missing_site_and_gpu_are_named_before_anything_starts(consortium, tmp_path):
    changes = ("--set", "sites.2.name=stranger", "resources.gpus=0.5")
    command = (SCRIPTS / "secure-fl", "run", "study.yaml", "--out", tmp_path / "out", *changes)
    result = consortium.call(*command, RAY_ADDRESS=consortium.ray.address)
    assert result.returncode == 2, result.stdout
    assert "no node has the resource 'site:stranger'" in result.stdout
    assert f"site {SITES[0]}: a GPU was asked for" in result.stdout
    assert not (tmp_path / "out").exists()
