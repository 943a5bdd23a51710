"""The `Transport` for Ray: each worker is an actor, and parcels travel by the object store."""

import contextlib
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from secure_fl.actors.placement import WorkerSpec
from secure_fl.actors.pulse import Pulse
from secure_fl.actors.worker import AggregatorWorker, SiteWorker
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.messages import Reply, encode_reply
from secure_fl.federation.transport import AGGREGATOR, Answer, CallId, Handle

CLOSE_SECONDS = 5.0
_LOOK_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class _ActorCall:
    worker: WorkerSpec
    reply: Any = None
    """None if the call could not be made."""
    parcel: Any = None


class RayTransport:
    """Needs a connection to Ray. `variables` are added to each worker's environment."""

    def __init__(
        self,
        placements: Sequence[WorkerSpec],
        make_host: Callable[[], Hosting],
        variables: Mapping[str, str],
    ) -> None:
        self._make_host, self._variables = make_host, variables
        self._site_class, self._aggregator_class = map(ray.remote, (SiteWorker, AggregatorWorker))
        self._placements = {party: each for each in placements for party in each.parties}
        self._pulses = {placement: Pulse() for placement in placements}
        self._actors = {placement: self._start(placement) for placement in placements}
        self._replaced: set[WorkerSpec] = set()
        self._busy: set[WorkerSpec] = set()

    def worker(self, party: str) -> Hashable:
        return self._placements[party]

    def send(self, party: str, request: bytes, parcels: Sequence[Handle]) -> CallId:
        worker = self._placements[party]
        if worker in self._replaced:
            # While its node is away a worker stays pending, and the call would only time out.
            if not worker.resources.keys() <= ray.cluster_resources().keys():
                return _ActorCall(worker)
            self._replaced.remove(worker)
        self._busy.add(worker)
        method = self._actors[worker].call.options(num_returns=2)
        return _ActorCall(worker, *method.remote(party, request, *parcels))

    def wait(self, calls: Sequence[CallId], seconds: float) -> CallId | None:
        by_reply = {call.reply: call for call in cast(Sequence[_ActorCall], calls)}
        if None in by_reply:
            return by_reply[None]
        if not by_reply:
            time.sleep(max(seconds, 0))
            return None
        end = time.monotonic() + seconds
        while True:
            left = max(end - time.monotonic(), 0)
            if ended := ray.wait(list(by_reply), timeout=min(left, _LOOK_SECONDS))[0]:
                return by_reply[ended[0]]
            if left <= _LOOK_SECONDS:
                return None
            for call in calls:
                self.quiet_for(call)

    def quiet_for(self, call: CallId) -> float:
        """Exact only to a few seconds, since that is how often `wait` reads the pulse."""
        return self._pulses[cast(_ActorCall, call).worker].look()

    def answer(self, call: CallId) -> Answer | None:
        ended = cast(_ActorCall, call)
        self._busy.discard(ended.worker)
        if ended.reply is None:
            return None
        try:
            return Answer(ray.get(ended.reply, timeout=0), ended.parcel)
        except OutOfMemoryError:  # Ray has killed the worker to save its node.
            return Answer(encode_reply(Reply(code="memory")), None)
        except RayError:
            return None

    def restart(self, party: str) -> None:
        worker = self._placements[party]
        ray.kill(self._actors[worker])
        self._actors[worker] = self._start(worker)
        self._replaced.add(worker)
        self._busy.discard(worker)

    def close(self) -> None:
        actors, self._actors = self._actors, {}
        try:
            idle = actors.keys() - self._busy - self._replaced
            if closing := [actors[worker].close.remote() for worker in idle]:
                ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
        finally:
            for worker, actor in actors.items():
                with contextlib.suppress(RayError):
                    ray.kill(actor)
                    self._pulses[worker].forget()

    def _start(self, placement: WorkerSpec) -> Any:
        kind = self._aggregator_class if AGGREGATOR in placement.parties else self._site_class
        return start_actor(
            kind, placement, self._variables, self._make_host, self._pulses[placement]
        )


def start_actor(
    kind: Any, placement: WorkerSpec, variables: Mapping[str, str], *arguments: Any
) -> Any:
    strategy = "DEFAULT"
    if placement.beside_driver:
        here = ray.get_runtime_context().get_node_id()
        strategy = NodeAffinitySchedulingStrategy(here, soft=False)
    variables = {
        **variables,
        "OMP_NUM_THREADS": str(placement.threads),
        # Without this, an actor that is granted no GPU sees them all.
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    }
    return kind.options(
        # Ray's own restart would lose the state unnoticed, and its retry run a call twice.
        max_restarts=0,
        max_task_retries=0,
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        resources=placement.resources,
        scheduling_strategy=strategy,
        runtime_env={"env_vars": variables},
    ).remote(*arguments)
