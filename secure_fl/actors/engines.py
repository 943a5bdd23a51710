"""Running a study on Ray: a private one for a simulation, or an existing cluster."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from secure_fl.actors.connect import connect_privately, connect_to_cluster, is_connected
from secure_fl.actors.nodes import await_release, living_nodes
from secure_fl.actors.placement import (
    WorkerSpec,
    place_on_cluster,
    place_on_one_machine,
    site_resource,
)
from secure_fl.actors.private import NodeSpec, object_store_bytes, private_ray
from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.aggregator import aggregator_in
from secure_fl.coordinator.run import refuse_simulation_settings, run
from secure_fl.errors import InputError
from secure_fl.federation.host import Host
from secure_fl.federation.progress import Listener, ignore
from secure_fl.federation.transport import Transport
from secure_fl.files.cache_claims import cache_variables
from secure_fl.simulation.hosts import simulated_host
from secure_fl.simulation.simulate import simulate
from secure_fl.site.opening import Sites
from secure_fl.storage.summary import Summary


def simulate_study(
    config: StudyConfig, out: Path, *, resume: bool = False, listener: Listener = ignore
) -> Summary:
    """Run every site on this machine, on the engine that `config` names."""
    out = out.absolute()
    with contextlib.ExitStack() as stack:
        engine: Callable[[], Transport] | None = None
        if config.engine == "ray":
            if is_connected():
                raise InputError(
                    "this process is connected to Ray, and a simulation starts its own. "
                    "Call `ray.shutdown()` first, or set `engine: in_process`."
                )
            engine = functools.partial(_start_privately, stack, config, out)
        return simulate(config, out, resume=resume, listener=listener, engine=engine)


def run_study(
    config: StudyConfig, out: Path, *, resume: bool = False, listener: Listener = ignore
) -> Summary:
    """Run a study on the cluster that this machine belongs to, each site on its own node."""
    refuse_simulation_settings(config)
    out = out.absolute()
    with connect_to_cluster():
        # Before the output folder is made, so that the same command works once this is fixed.
        placements = place_on_cluster(config, living_nodes())
        await_release(placements, listener)
        engine = functools.partial(_transport, placements, functools.partial(_real_host, out), {})
        return run(config, out, resume=resume, listener=listener, engine=engine)


def _start_privately(stack: contextlib.ExitStack, config: StudyConfig, out: Path) -> Transport:
    node = NodeSpec(
        resources={site_resource(name): 1 for name in config.site_names},
        object_store_bytes=object_store_bytes(),
    )
    stack.enter_context(connect_privately(stack.enter_context(private_ray([node]))))
    placements = place_on_one_machine(config, living_nodes()[0])
    # The daemons have a private home; the workers need the real one, for cached weights.
    host = functools.partial(simulated_host, out, own_process=True)
    return _transport(placements, host, {"HOME": os.fspath(Path.home()), **cache_variables()})


def _real_host(out: Path) -> Host:
    return Host(Sites(), aggregator_in(out))


def _transport(
    placements: Sequence[WorkerSpec], host: Callable[[], Host], variables: Mapping[str, str]
) -> Transport:
    from secure_fl.actors.transport import RayTransport

    return RayTransport(placements, host, variables)
