"""The Ray transport, with a host that only reports where it runs, on two nodes."""

import contextlib
import json
import os
import signal
import stat
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from secure_fl.actors.connect import connect_privately
from secure_fl.actors.placement import AGGREGATOR_PLACEMENT, place_on_cluster
from secure_fl.actors.private import NodeSpec, private_ray
from secure_fl.actors.single import ActorHost
from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.dispatch import Dispatcher
from secure_fl.errors import RunError
from secure_fl.federation.messages import Reply
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.liveness import note_progress, progress_count
from tests.private_ray import PATIENCE, alive, loopback_only, until

pytestmark = pytest.mark.ray

PATIENT = "Jane Roe"
LARGE = 2**26
STUDY = StudyConfig(
    classes=("background", "organ"),
    image_size=(8, 8),
    sites=[
        {"name": "a", "data": "phantom:0", "resources": {"gpus": 1}},
        {"name": "b", "data": "phantom:1", "resources": {"gpus": 0.25, "cpus": 2}},
    ],
    allow_peer_visibility=True,
)


class Reporter:
    def call(self, party, request, parcels):
        import ray

        order, _, argument = request.decode().partition(" ")
        if order == "fail":
            with Path(argument).open("a") as calls:
                calls.write("called\n")
            print(PATIENT, flush=True)
            raise SystemExit(f"cannot read {PATIENT}.png")
        if order == "work":  # Makes progress until the file is there, and then hangs.
            while not Path(argument).exists():
                note_progress()
                time.sleep(0.1)
            time.sleep(PATIENCE)
        if order == "memory":
            return b'{"version":1,"code":"memory"}', ()
        if "gpu_fault" in order:
            return b'{"version":1,"code":"gpu_fault"}', ()
        context = ray.get_runtime_context()
        report = {
            "code": "ok",
            "pid": os.getpid(),
            "node": context.get_node_id(),
            "resources": context.get_assigned_resources(),
            "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "threads": os.environ["OMP_NUM_THREADS"],
            "given": [[len(message) for message in parcel] for parcel in parcels],
        }
        return json.dumps(report).encode(), (b"c" * LARGE, b"") if order == "upload" else ()

    def close(self):
        pass


@pytest.fixture(scope="module")
def cluster():
    nodes = [
        NodeSpec(cpus=1, gpus=2, resources={"site:a": 1}),
        NodeSpec(cpus=2, gpus=1, resources={"site:b": 1}),
    ]
    with loopback_only(), private_ray(nodes) as cluster, connect_privately(cluster):
        yield cluster


@pytest.fixture(scope="module")
def transport(cluster):
    from secure_fl.actors.nodes import living_nodes
    from secure_fl.actors.transport import RayTransport

    transport = RayTransport(place_on_cluster(STUDY, living_nodes()), Reporter, {})
    yield transport
    transport.close()
    transport.close()


def ask(transport, party, request="report", parcels=()):
    call = transport.send(party, request.encode(), parcels)
    assert transport.wait([call], PATIENCE) is call
    return transport.answer(call)


def report(transport, party, parcels=()):
    return json.loads(ask(transport, party, parcels=parcels).reply)


def test_each_site_is_given_its_gpu_share_and_the_aggregator_none(transport):
    a, b, aggregator = (report(transport, party) for party in ("a", "b", AGGREGATOR))
    assert a["resources"] == {"GPU": 1, "site:a": 1}
    assert b["resources"] == {"GPU": 0.25, "CPU": 2, "site:b": 1}
    assert (a["visible"], b["visible"], b["threads"]) in {("0", "0", "2"), ("1", "0", "2")}
    assert aggregator["resources"] == {}
    assert aggregator["visible"] == ""


def test_sites_run_on_their_own_nodes_and_the_aggregator_beside_the_driver(transport):
    import ray

    holders = {name: node["NodeID"] for node in ray.nodes() for name in node["Resources"]}
    assert report(transport, "a")["node"] == holders["site:a"]
    assert report(transport, "b")["node"] == holders["site:b"] != holders["site:a"]
    assert report(transport, AGGREGATOR)["node"] == ray.get_runtime_context().get_node_id()


def test_parcel_passes_through_the_object_store_and_not_the_driver(transport):
    import ray

    before = psutil.Process().memory_info().rss
    handle = ask(transport, "b", "upload").parcel
    assert report(transport, AGGREGATOR, [handle])["given"] == [[LARGE, 0]]
    assert ray.experimental.get_object_locations([handle])[handle]["node_ids"]
    assert psutil.Process().memory_info().rss - before < LARGE // 4


def test_second_job_is_told_which_resources_the_first_one_holds(transport, monkeypatch):
    from secure_fl.actors import nodes as nodes_module

    placements = [transport.worker("a"), AGGREGATOR_PLACEMENT]
    report(transport, "a")
    until(lambda: nodes_module.taken_resources(placements))
    monkeypatch.setattr(nodes_module, "RELEASE_SECONDS", 0)
    with pytest.raises(RunError, match="another job holds 'site:a'"):
        nodes_module.await_release(placements, lambda event: None)


def test_failed_call_runs_once_and_its_text_stays_at_the_site(transport, tmp_path, capfd):
    import ray

    call = transport.send("a", f"fail {tmp_path / 'calls'}".encode(), ())
    assert transport.answer(transport.wait([call], PATIENCE)) is None
    with pytest.raises(ray.exceptions.RayActorError) as caught:
        ray.get(call.reply)
    transport.restart("a")
    assert report(transport, "a")["resources"]["site:a"] == 1
    assert (tmp_path / "calls").read_text() == "called\n"
    assert PATIENT not in str(caught.value) + "".join(capfd.readouterr())


def test_frozen_worker_has_ended_before_its_replacement_answers(transport):
    frozen = psutil.Process(report(transport, "b")["pid"])
    frozen.send_signal(signal.SIGSTOP)
    assert transport.wait([transport.send("b", b"report", ())], 0.5) is None
    transport.restart("b")
    assert report(transport, "b")["pid"] != frozen.pid
    assert not alive([frozen])


def test_worker_whose_gpu_had_a_fault_is_replaced_by_one_with_the_same_share(transport):
    before, dispatcher = report(transport, "b"), Dispatcher(transport)
    ticket = dispatcher.submit("b", Reply(code="gpu_fault"), (), PATIENCE, Reply)
    assert next(dispatcher.as_done([ticket])).reply.code == "gpu_fault"
    after = report(transport, "b")
    assert after["pid"] != before["pid"]
    assert (after["visible"], after["resources"]) == (before["visible"], before["resources"])


def test_party_in_an_actor_is_replaced_when_it_hangs_or_lacks_memory_but_not_while_it_works(
    cluster, tmp_path
):
    def ask(request):
        return json.loads(host.call(AGGREGATOR, request.encode(), ())[0])

    with contextlib.closing(ActorHost(AGGREGATOR_PLACEMENT, Reporter, {}, PATIENCE)) as host:
        first = ask("report")["pid"]
        assert ask("memory")["code"] == "memory"
        assert ask("report")["pid"] != first
        host._seconds, before = 2.5, progress_count()
        threading.Timer(3, (tmp_path / "hang").touch).start()
        assert ask(f"work {tmp_path / 'hang'}")["code"] == "late"
        assert (tmp_path / "hang").exists()
        assert progress_count() > before


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's environment")
def test_ray_keeps_its_files_and_token_where_no_other_user_can_read(cluster):
    folder = Path(cluster.environment["RAY_TMPDIR"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert (folder / "ray" / "session_latest" / "logs").is_dir()
    daemon = psutil.Process(cluster.pid).environ()
    assert daemon["RAY_AUTH_MODE"] == "token"
    assert Path(daemon["RAY_AUTH_TOKEN_PATH"]).is_relative_to(folder)
    assert Path(daemon["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}\n"


def test_site_whose_node_is_gone_costs_no_deadline(cluster, transport):
    import ray

    raylet = psutil.Process(report(transport, "b")["pid"]).parent()
    assert raylet in psutil.Process(cluster.pid).children()
    raylet.terminate()
    until(lambda: "site:b" not in ray.cluster_resources())
    assert ask(transport, "b") is None
    transport.restart("b")
    call = transport.send("b", b"report", ())
    assert transport.answer(transport.wait([call], 0)) is None
    assert report(transport, AGGREGATOR)["given"] == []
