"""Ask the connected cluster which resources it has, and which of them are free."""

import time
from collections.abc import Sequence

from secure_fl.actors.placement import NodeResources, WorkerSpec
from secure_fl.errors import RunError
from secure_fl.federation.progress import Listener, Notice

# How long the workers of a job that has just died may take to give their resources back.
RELEASE_SECONDS = 30.0


def living_nodes() -> list[NodeResources]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def this_node() -> NodeResources:
    import ray

    here = ray.get_runtime_context().get_node_id()
    resources: NodeResources = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == here)
    return resources


def await_release(placements: Sequence[WorkerSpec], listener: Listener) -> None:
    """Wait briefly for the resources that the workers need. Raise if another job keeps them."""
    deadline = time.monotonic() + RELEASE_SECONDS
    if taken := taken_resources(placements):
        listener(Notice(f"Waiting for another job to give back {', '.join(taken)}."))
    while taken and time.monotonic() < deadline:
        time.sleep(0.5)
        taken = taken_resources(placements)
    if taken:
        raise RunError(
            f"another job holds {', '.join(taken)}. Wait for it to end, or stop it "
            "(`ray job list`, `ray job stop`)."
        )


def taken_resources(placements: Sequence[WorkerSpec]) -> list[str]:
    """Name each resource of which less is free right now than the workers need."""
    import ray
    from ray._private.state import available_resources_per_node, total_resources_per_node

    driver = ray.get_runtime_context().get_node_id()
    free, taken = available_resources_per_node(), []
    for node, total in total_resources_per_node().items():
        here = [
            each
            for each in placements
            if (node == driver if each.beside_driver else each.resources.keys() & total.keys())
        ]
        needed = {name: 1.0 for each in here for name in each.resources}
        sites = ", ".join(party for each in here for party in each.parties)
        needed |= {"CPU": sum(each.cpus for each in here), "GPU": sum(each.gpus for each in here)}
        taken += [
            f"{name!r} at {sites}" if name in ("CPU", "GPU") else repr(name)
            for name, amount in needed.items()
            if free.get(node, {}).get(name, 0) < round(amount, 4)
        ]
    return taken
