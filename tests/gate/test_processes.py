"""A real site is two processes: a small gate with the keys, and a job that can be replaced."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grimp
import psutil
import pytest

import secure_fl
from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.federation import steps, work
from secure_fl.federation.host import Host
from secure_fl.files.records import read_record
from secure_fl.gate.job import JobProcess, child
from secure_fl.gate.site import Gate
from secure_fl.jobs.stored_update import read_update
from secure_fl.network.live import STATUS, CoordinatorLive
from secure_fl.operations import local
from secure_fl.site.opening import Sites
from tests.federation import harness
from tests.gate.faults import FLAG
from tests.private_ray import until
from tests.studies import tiny_study

PACKAGE = Path(secure_fl.__file__).parent
LIBRARIES = {"cryptography", "filelock", "numpy", "pydantic", "requests", "scipy", "tenseal"}
LIBRARIES |= {"urllib3", "zstandard"}
HEAVY = {"torch", "monai", "PIL", "nibabel", "pydicom", "nrrd", "tifffile", "SimpleITK"}
LOSS = "tests.gate.faults:loss"

needs_proc = pytest.mark.skipif(not Path("/proc/self/mem").exists(), reason="it reads /proc")


def test_all_that_the_gate_can_import_is_small_and_reads_no_image():
    graph = grimp.build_graph("secure_fl", include_external_packages=True, cache_dir=None)
    found, waiting = set(), {"secure_fl.gate", *graph.find_descendants("secure_fl.gate")}
    while waiting:
        found.add(module := waiting.pop())
        if module.startswith("secure_fl"):
            package = module.rpartition(".")[0] or module
            waiting |= {package, *graph.find_modules_directly_imported_by(module)} - found
    own = {module for module in found if module.startswith("secure_fl")}
    paths = (PACKAGE.joinpath(*module.split(".")[1:]) for module in own)
    files = [path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in paths]
    assert found - own - sys.stdlib_module_names <= LIBRARIES
    assert sum(len(path.read_text().splitlines()) for path in files) <= 9000


def test_neither_the_gate_nor_its_job_may_dump_core():
    before = set(psutil.Process().children())
    with child():
        (job,) = set(psutil.Process().children()) - before
        limits = {each.rlimit(psutil.RLIMIT_CORE) for each in (job, psutil.Process())}
    assert limits == {(0, 0)}


def in_thread(function, *arguments, **options):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


@contextlib.contextmanager
def python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def held_by(process, values):
    """The names of the values in a child's arguments, environment or writable memory."""
    folder, found = Path(f"/proc/{process.pid}"), set()

    def search(data):
        found.update(name for name, value in values.items() if value in data)

    search((folder / "cmdline").read_bytes() + (folder / "environ").read_bytes())
    with (folder / "mem").open("rb", buffering=0) as memory:
        for span, rights, *_ in map(str.split, (folder / "maps").read_text().splitlines()):
            start, end = (int(each, 16) for each in span.split("-"))
            for place in range(start, end, 2**24) if "w" in rights else ():
                search(os.pread(memory.fileno(), min(2**24 + 256, end - place), place))
    return found


def secrets_of(gate):
    keys, identity = gate._session._keys, gate._identity
    (bfv_key, *_) = (key.to_bytes() for key in keys.secret_keys.values())
    return {
        "identity": identity._key.private_bytes_raw(),
        "identity's file": identity.to_pem().splitlines()[1],
        "tag key": keys.tag_secret,
        "receipt key": keys.receipt_secret,
        "BFV key": bfv_key[len(bfv_key) // 2 :][:32],
        "pads": keys.pads._shared_secrets["site-b"],
    }


JOIN = """
import json, sys
from secure_fl.cli.main import main
code = main(["join", sys.argv[1], "--site", "site-b", "--coordinator", sys.argv[2]])
print(json.dumps([code, sorted(sys.modules)]))
"""


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """A whole run over HTTP. Site a joins from this process, and site b from one of its own."""
    folder, seen, handle = tmp_path_factory.mktemp("joined"), SimpleNamespace(), Gate.handle
    study = tiny_study(2, rounds=1, allow_peer_visibility=True, dp={"epsilon": 8, "steps": 1})
    study, out = local.set_up(study, folder, "127.0.0.1"), folder / local.COORDINATOR

    def watched(gate, step, parcels):
        answer = handle(gate, step, parcels)
        if isinstance(step, steps.Finish) and answer[0].ending and not vars(seen):
            (job,) = (p for p in psutil.Process().children() if "secure_fl.jobs" in p.cmdline())
            weights = read_update(gate._place.folder)[0].trained.update.weights
            values = secrets_of(gate) | {"address": url.removeprefix("http://").encode()}
            values |= {"update": weights[:16].tobytes(), "run": gate._place.run.encode()}
            job.suspend()
            try:
                seen.held = held_by(job, values)
            finally:
                job.resume()
        return answer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECURE_FL_HOME", str(folder / local.HOMES))
        patch.setattr(Gate, "handle", watched)
        hub = in_thread(secure_fl.coordinate, study, out=out, listen="127.0.0.1:0", progress=False)
        until(lambda: (out / STATUS).exists() or (hub.done() and hub.result()))
        url = read_record(out / STATUS, CoordinatorLive).url
        with python(JOIN, folder / local.STUDY, url) as other:
            secure_fl.join(study, site="site-a", coordinator=url, progress=False)
            seen.code, seen.modules = json.loads(other.communicate()[0].splitlines()[-1])
        assert hub.result().rounds_completed == 1
    return seen


@needs_proc
def test_a_jobs_process_holds_no_key_and_no_address(joined):
    assert joined.held == {"update", "run"}


@needs_proc
def test_a_gates_process_never_loads_torch_or_an_image_reader(joined):
    assert (joined.code, "secure_fl.gate.site" in joined.modules) == (0, True)
    assert HEAVY.isdisjoint(joined.modules)


def test_a_job_that_dies_hangs_or_lacks_memory_is_replaced(tmp_path, monkeypatch):
    study = tiny_study(rounds=3, training={"steps": 1, "loss": LOSS})
    harness.make_homes(study, model_code=(LOSS,))
    flag, faults, jobs = tmp_path / "fault", {1: "dies", 2: "hangs", 3: "lacks memory"}, []
    monkeypatch.setenv(FLAG, str(flag))

    class Job(JobProcess):
        def call(self, request, answer):
            if isinstance(request, work.Make) and request.round in faults:
                flag.write_text(fault := faults.pop(request.round))
                self._link.settimeout(3 if fault == "hangs" else 600)
            return super().call(request, answer)

    def job(config):
        if rig.exchanges[-1].party != "site-a":
            return harness.LocalJob(harness.QuickLearner)
        before = set(psutil.Process().children())
        started = Job(partial(child, 1), 600)
        jobs.extend(set(psutil.Process().children()) - before)
        return started

    rig = harness.Rig(tmp_path / "out")
    monkeypatch.setattr(harness, "host", lambda out, *_: Host(Sites(job), aggregator_in(out)))
    summary = rig.coordinate(study)
    folder = harness.run_folder("site-a")
    codes = [each["code"] for each in harness.entries(folder, "failed")]
    assert codes == ["died", "late", "memory"]
    assert [each["round"] for each in harness.entries(folder, "merged")] == [1, 2, 3]
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("finished", 3)}
    assert any((folder / "model").iterdir())
    assert [each.is_running() for each in jobs] == [False] * 4


GATE = """
import sys
from secure_fl.federation import work
from secure_fl.federation.amendment import without_paths
from secure_fl.gate.job import JobProcess, child
from tests.studies import tiny_study
study = without_paths(tiny_study(training={"steps": 1, "loss": sys.argv[1]}))
job, home = JobProcess(child, 600), sys.argv[2]
for request in (
    work.Describe(config=study, site="site-a", home=home),
    work.Load(data="phantom:1:8", folder=home, salt=0, spent=False),
    work.Make(kind="update", round=1, names=(), outcome=""),
):
    job.call(request, lambda ask: work.Work())
"""


def test_a_job_ends_in_mid_work_when_its_gate_is_killed(tmp_path, monkeypatch):
    (flag := tmp_path / "fault").write_text("hangs")
    monkeypatch.setenv(FLAG, str(flag))

    def has_ended():
        try:
            return not job.is_running() or job.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with python(GATE, LOSS, tmp_path) as gate:
        until(lambda: not flag.exists() or gate.poll() is not None)
        (job,) = psutil.Process(gate.pid).children()
        assert not has_ended()
    try:
        until(has_ended)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            job.kill()
