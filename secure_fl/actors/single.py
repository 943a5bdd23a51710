"""Actors on an organisation's own Ray: the aggregator of `coordinate`, and the job of `join`."""

import contextlib
import json
import os
import select
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from secure_fl.actors.connect import connect_privately, connect_to_cluster, is_connected
from secure_fl.actors.nodes import await_release, living_nodes, this_node
from secure_fl.actors.placement import AGGREGATOR_PLACEMENT, WorkerSpec, place_beside_driver
from secure_fl.actors.private import NodeSpec, object_store_bytes, private_ray
from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Code, Refusal
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.messages import Reply, encode_reply
from secure_fl.federation.progress import Listener, Notice
from secure_fl.federation.steps import Parcel
from secure_fl.federation.work import Ask, Job, Work
from secure_fl.files.cache_claims import cache_variables
from secure_fl.gate.job import JobProcess

_SHARED_GPU = 0.01
_KILL_MILLISECONDS = 60_000


@contextlib.contextmanager
def aggregator_actor(
    config: StudyConfig, make_host: Callable[[], Hosting], listener: Listener
) -> Iterator[Hosting]:
    with _own_ray(listener):
        host = ActorHost(AGGREGATOR_PLACEMENT, make_host, {}, config.deadlines.stall)
        with contextlib.closing(host):
            yield host


@contextlib.contextmanager
def job_actors(
    config: StudyConfig, site: str, listener: Listener, shared: bool = False
) -> Iterator[Callable[[], Job]]:
    """Gives a function that starts each of the site's jobs as an actor on this node.

    `shared` says that other studies take turns on the same cores and GPU.
    """
    # Cached weights and images are where this process says, whatever Ray's daemons were told.
    variables = {"HOME": os.fspath(Path.home()), **cache_variables()}
    with _own_ray(listener):
        spec = place_beside_driver(config, site, this_node(), living_nodes())
        if shared:
            # An actor keeps what it reserves while its study waits, which could block the others.
            spec = replace(spec, cpus=0, gpus=min(spec.gpus, _SHARED_GPU))
        await_release([spec], listener)
        yield partial(_ActorJob, spec, variables, config)


@contextlib.contextmanager
def _own_ray(listener: Listener) -> Iterator[None]:
    """Use the Ray that this job runs on, or that RAY_ADDRESS names. Else start a private one."""
    with contextlib.ExitStack() as stack:
        if is_connected() or os.environ.get("RAY_ADDRESS"):
            stack.enter_context(connect_to_cluster())
        else:
            listener(Notice("Starting a private Ray. To use a running one, set RAY_ADDRESS=auto."))
            cluster = private_ray([NodeSpec(object_store_bytes=object_store_bytes())])
            stack.enter_context(connect_privately(stack.enter_context(cluster)))
        yield


class _ActorJob(JobProcess):
    def __init__(self, spec: WorkerSpec, variables: dict[str, str], config: StudyConfig) -> None:
        launch = partial(self._launch, spec, variables, config.deadlines.start)
        super().__init__(launch, config.deadlines.stall)

    def call(self, request: Work, answer: Ask) -> Work:
        try:
            return super().call(request, answer)
        except Refusal as refusal:
            if refusal.code == "died" and self._killed_for_memory():
                raise Refusal("memory", "Ray ended the job, as its node lacked memory.") from None
            raise

    def _killed_for_memory(self) -> bool:
        import ray

        from secure_fl.actors.transport import CLOSE_SECONDS

        try:
            ray.get(self._serving, timeout=CLOSE_SECONDS)
        except ray.exceptions.RayError as error:
            return isinstance(error, ray.exceptions.OutOfMemoryError)
        return False

    @contextlib.contextmanager
    def _launch(
        self, spec: WorkerSpec, variables: dict[str, str], seconds: float
    ) -> Iterator[socket.socket]:
        """The actor connects to a socket, so that no update passes through Ray's object store."""
        import ray

        from secure_fl.actors.transport import CLOSE_SECONDS, start_actor
        from secure_fl.actors.worker import JobWorker

        with contextlib.ExitStack() as stack:
            # Ray's own folder is one that this process and its actors are sure to share.
            folder = tempfile.TemporaryDirectory(dir=ray.get_runtime_context().get_temp_dir())
            address = f"{stack.enter_context(folder)}/job"
            server = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            actor = start_actor(ray.remote(JobWorker), spec, variables)
            stack.callback(ray.kill, actor)
            serving, end = actor.serve.remote(address), time.monotonic() + seconds
            self._serving = serving
            while not select.select([server], [], [], 1.0)[0]:
                if ray.wait([serving], timeout=0)[0] or time.monotonic() > end:
                    raise Refusal("died", "Ray did not start the job's actor.")
            link = stack.enter_context(server.accept()[0])
            # Before the socket closes: an actor that ends by itself makes Ray report a crash.
            stack.callback(_await_hangup, link)
            stack.callback(ray.wait, [serving], timeout=CLOSE_SECONDS)
            stack.callback(ray.kill, actor)
            yield link


def _await_hangup(link: socket.socket) -> None:
    """Ray calls a frozen actor dead some seconds before it kills it. Two jobs must not overlap."""
    hangup = select.poll()
    hangup.register(link, select.POLLHUP)
    hangup.poll(_KILL_MILLISECONDS)


class ActorHost:
    """A `Host` in an actor. One that dies, lacks memory, or stalls for `seconds` is replaced."""

    def __init__(
        self,
        spec: WorkerSpec,
        make_host: Callable[[], Hosting],
        variables: dict[str, str],
        seconds: float,
    ) -> None:
        from secure_fl.actors.transport import RayTransport

        self._transport, self._seconds = RayTransport([spec], make_host, variables), seconds

    def call(self, party: str, request: bytes, parcels: Sequence[Parcel]) -> tuple[bytes, Parcel]:
        import ray

        stored = [ray.put([np.frombuffer(each, np.uint8) for each in parcel]) for parcel in parcels]
        call = self._transport.send(party, request, stored)
        left = self._seconds
        while self._transport.wait([call], left) is None:
            if (left := self._seconds - self._transport.quiet_for(call)) <= 0:
                return self._replace(party, "late")
        if (answer := self._transport.answer(call)) is None:
            return self._replace(party, "died")
        if json.loads(answer.reply)["code"] == "memory":
            return self._replace(party, "memory")
        return answer.reply, tuple(message.tobytes() for message in ray.get(answer.parcel))

    def close(self) -> None:
        self._transport.close()

    def _replace(self, party: str, code: Code) -> tuple[bytes, Parcel]:
        self._transport.restart(party)
        return encode_reply(Reply(code=code)), ()
