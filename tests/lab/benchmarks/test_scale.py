"""The benchmark's own arithmetic, without Ray. Its targets are not tests."""

import subprocess
import sys

import pytest
import torch

from secure_fl.cli.bench import SCALE_CASES as CASES
from secure_fl.lab.benchmarks import scale
from secure_fl.models.build import build_network
from secure_fl.simulation.simulate import simulate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def test_command_offers_every_case():
    assert set(CASES) == set(scale.CASES)


def test_large_model_has_25_million_parameters():
    with torch.device("meta"):
        network = build_network(scale.synthetic_study(6, 1, model=scale.LARGE))
    assert 25e6 <= sum(parameter.numel() for parameter in network.parameters()) < 26e6


def test_observer_counts_a_childs_memory_and_remembers_the_aggregators_peak():
    code = "x = b'x' * 10**8; print(flush=True); input(); del x; print(flush=True); input()"
    observer = scale.Observer()
    before = observer.sample()
    command = [sys.executable, "-c", code, "ray::AggregatorWorker"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        child.stdout.readline()
        assert observer.sample() - before > 0.5e8
        child.stdin.write(b"\n")
        child.stdout.readline()
        afterwards = scale.Observer()
        afterwards.sample()
        child.stdin.write(b"\n")
    assert 1e8 < afterwards.aggregator_peak < 1.5e8
    assert afterwards.aggregator_own_peak < 1e8 < observer.aggregator_own_peak


def test_traffic_is_reported_for_one_site_and_one_round():
    figures = scale.many_sites(simulate, 3)
    sent = figures["mb_sent_a_site_a_round"] * 1e6 / figures["shared_parameters"]
    assert 2 < sent < 6
    assert figures["cpu_seconds_a_round"] > 0
