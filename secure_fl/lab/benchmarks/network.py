"""What HTTPS costs: a study under `coordinate` and `join`, beside the same in one process.

Both train as little as still makes an update, so that transfer has its largest possible share.
Memory is read from /proc, so this runs on Linux only.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.lab.benchmarks.scale import LARGE, MB, Figures, Observer, read_bytes, synthetic_study
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.run_state import RUN, read_run_state
from secure_fl.storage.summary import Summary

Deployer = Callable[[StudyConfig, Path, Callable[[Mapping[str, Any]], None]], Summary]
"""`operations.local.deploy`."""


@dataclass
class _Meter:
    """Notes the CPU time of every party's process and every job as each round is stored."""

    folder: Path
    cpu_seconds: dict[int, float] = field(default_factory=dict)
    coordinator_peak: int = 0
    _observer: Observer = field(default_factory=Observer)

    def __call__(self, parties: Mapping[str, Any]) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            peak = read_bytes(psutil.Process(parties[""].process.pid), "status", "VmHWM")
            self.coordinator_peak = max(self.coordinator_peak, peak)
        if (self.folder / RUN).exists():
            completed = read_run_state(self.folder).completed
            if completed not in self.cpu_seconds:
                self.cpu_seconds[completed] = self._observer.cpu_seconds()


def bench_network(
    deploy: Deployer, sites: int = 3, rounds: int = 4, model: dict[str, object] = LARGE
) -> Figures:
    """The first round, in which libraries warm up, is left out of both means."""
    if sys.platform != "linux":
        raise InputError("the network benchmark reads memory from /proc. Run it on Linux.")
    settings = {"merge": "average", "screening": "none", "image_size": (8, 8), "model": model}
    config = synthetic_study(sites, rounds, engine="in_process", resources={"cpus": 1}, **settings)
    with tempfile.TemporaryDirectory() as folder:
        meter = _Meter(Path(folder, "coordinator"))
        # A site exports as soon as it has merged the last round, so that round is not measured.
        longer = config.model_copy(update={"rounds": rounds + 1})
        site = next(iter(deploy(longer, Path(folder), meter).sites.values()))
    first = min(round_ for round_ in meter.cpu_seconds if round_)
    deployed = (meter.cpu_seconds[rounds] - meter.cpu_seconds[first]) / max(1, rounds - first)
    alone, sums = _in_one_process(config), site.bytes_received / longer.rounds
    return {
        "sites": sites,
        "shared_parameters": site.shared_parameters,
        "cpu_seconds_a_round": deployed,
        "in_one_process": alone,
        "percent_added": 100 * (deployed / alone - 1),
        "sums_mb": sums / MB,
        "coordinator_peak_mb": meter.coordinator_peak / MB,
        "coordinator_peak_over_sums": meter.coordinator_peak / sums,
    }


def _in_one_process(config: StudyConfig) -> float:
    import torch

    observer, threads = Observer(), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)
        simulate(config, Path(folder, "run"), listener=observer)
    return sum(observer.round_cpu_seconds[1:]) / (config.rounds - 1)
