import pytest
from pydantic import ValidationError

from secure_fl.actors.placement import place_on_cluster, place_on_one_machine
from secure_fl.config.cluster import ResourcesConfig
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation.transport import AGGREGATOR

GIB = 2**30


def study(names="abc", at=None, **settings):
    sites = [
        {"name": name, "data": "phantom:0", "resources": (at or {}).get(name)} for name in names
    ]
    return StudyConfig(classes=("background", "organ"), image_size=(8, 8), sites=sites, **settings)


def node(names, **resources):
    return {"CPU": 4.0, **{f"site:{name}": 1.0 for name in names}, **resources}


def gpus_of(placements):
    return {party: each.gpus for each in placements for party in each.parties}


def test_every_missing_site_resource_is_named_at_once():
    with pytest.raises(ConfigError, match=r"(?s)'site:b'.*--resources.*'site:c'"):
        place_on_cluster(study(), [node("a")])


def test_site_declared_by_two_nodes_is_refused():
    with pytest.raises(ConfigError, match="2 nodes have the resource 'site:a'"):
        place_on_cluster(study(), [node("abc"), node("a")])


@pytest.mark.parametrize("wish", [{"gpus": 0.5}, {"device": "cuda"}])
def test_gpu_on_another_node_does_not_count(wish):
    with pytest.raises(ConfigError, match=r"site b: a GPU was asked for.*'GPU'"):
        place_on_cluster(study(at={"b": wish}), [node("ac", GPU=8), node("b")])


def test_share_cannot_span_two_gpus():
    with pytest.raises(ConfigError, match=r"1\.8 GPU asked for, but the node has 2"):
        place_on_cluster(study(resources={"gpus": 0.6}), [node("abc", GPU=2)])


def test_cuda_site_is_refused_when_stated_shares_leave_it_nothing():
    config = study(at={"a": {"gpus": 1}, "b": {"device": "cuda"}})
    with pytest.raises(ConfigError, match="GPU asked for"):
        place_on_cluster(config, [node("abc", GPU=1)])


def test_more_cores_than_the_node_has_are_refused():
    with pytest.raises(ConfigError, match="6 CPU asked for, but the node has 4"):
        place_on_cluster(study(resources={"cpus": 2}), [node("abc")])


def test_sites_without_a_stated_share_divide_what_is_left():
    config = study("abcde", at={"a": {"gpus": 0.5}, "d": {"device": "cpu"}})
    placements = place_on_cluster(config, [node("abcd", GPU=1), node("e")])
    assert gpus_of(placements) == {"a": 0.5, "b": 0.25, "c": 0.25, "d": 0, "e": 0, AGGREGATOR: 0}


def test_sixty_simulated_sites_share_a_worker_a_core_with_cohorts_kept_together():
    config = study([f"s{i}" for i in range(60)])
    *workers, aggregator = place_on_one_machine(config, {"CPU": 2, "memory": 64 * GIB})
    assert [worker.parties for worker in workers] == [
        config.site_names[:30],
        config.site_names[30:],
    ]
    assert aggregator.parties == (AGGREGATOR,)


@pytest.mark.parametrize(
    ("machine", "settings", "threads", "gpus"),
    [
        ({"CPU": 32, "memory": 64 * GIB}, {}, [5] * 6, 0),
        ({"CPU": 32, "memory": 4 * GIB}, {}, [16, 16], 0),
        ({"CPU": 1, "memory": GIB // 2}, {}, [1], 0),
        ({"CPU": 8, "memory": 64 * GIB}, {"cpus": 4}, [4, 4], 0),
        ({"CPU": 8, "memory": 64 * GIB, "GPU": 1}, {"gpus": 0.5}, [4, 4], 0.5),
        ({"CPU": 6, "memory": 64 * GIB, "GPU": 4}, {}, [1] * 6, 0.5),
    ],
)
def test_simulation_fits_the_machine(machine, settings, threads, gpus):
    *workers, _ = place_on_one_machine(study("abcdef", resources=settings), machine)
    assert [worker.threads for worker in workers] == threads
    assert {worker.gpus for worker in workers} == {gpus}


def test_simulation_that_asks_for_a_missing_gpu_is_refused():
    with pytest.raises(ConfigError, match="site a asks for a GPU, but this machine has none"):
        place_on_one_machine(study(resources={"device": "cuda"}), {"CPU": 2, "memory": 8 * GIB})


@pytest.mark.parametrize("wish", [{"device": "cpu", "gpus": 1}, {"device": "cuda", "gpus": 0}])
def test_device_and_share_may_not_contradict(wish):
    with pytest.raises(ValidationError, match="contradicts"):
        ResourcesConfig(**wish)
