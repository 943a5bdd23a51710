"""Time, traffic and memory of whole simulations on Ray, as sites, parameters and rounds grow.

Every study is real and encrypted, on phantoms, with as little training as still makes an update.
Memory is read from /proc, so this runs on Linux only.
"""

import contextlib
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Protocol

import psutil

from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.progress import Event, Listener, RoundFinished, RoundStarted
from secure_fl.storage.summary import Summary

Figures = dict[str, float]

MB = 1e6
SAMPLE_SECONDS = 1.0
SMALL = {"backbone": "unet"}
LARGE: dict[str, object] = {
    "backbone": "unet",
    "arguments": {"channels": [64, 1024, 2440], "strides": [2, 2], "num_res_units": 0},
}
PAPER: dict[str, object] = {"backbone": "sam", "adapter": "sam_med2d"}


class Simulate(Protocol):
    """Runs a simulation. The command passes the one that starts Ray."""

    def __call__(self, config: StudyConfig, out: Path, *, listener: Listener) -> Summary: ...


@dataclass
class Observer:
    """Watches this process and all that descend from it."""

    peak: int = 0
    """Proportional set size, which counts a shared page once, over all processes."""
    own_peak: int = 0
    """The same without the pages of mapped files, which the kernel can take back."""
    aggregator_peak: int = 0
    """The kernel's high-water mark of the aggregator's resident set, shared pages included."""
    aggregator_own_peak: int = 0
    """The highest sample of its private memory, which leaves out Ray's shared object store."""
    round_seconds: list[float] = field(default_factory=list)
    round_cpu_seconds: list[float] = field(default_factory=list)
    round_memory: list[int] = field(default_factory=list)
    _cpu: dict[int, float] = field(default_factory=dict)
    _cpu_at_round_start: float = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, RoundStarted):
            self._cpu_at_round_start = self.cpu_seconds()
        elif isinstance(event, RoundFinished):
            self.round_cpu_seconds.append(self.cpu_seconds() - self._cpu_at_round_start)
            self.round_seconds.append(event.seconds)
            self.round_memory.append(self.sample())

    def cpu_seconds(self) -> float:
        for process in _family():
            with contextlib.suppress(psutil.Error):
                self._cpu[process.pid] = sum(process.cpu_times()[:2])
        return sum(self._cpu.values())

    def sample(self) -> int:
        total = of_files = 0
        for process in _family():
            with contextlib.suppress(psutil.Error, OSError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total, of_files = total + _size(rollup, "Pss"), of_files + _size(rollup, "Pss_File")
                if "ray::AggregatorWorker" in "".join(process.cmdline()):
                    highest = read_bytes(process, "status", "VmHWM")
                    self.aggregator_peak = max(self.aggregator_peak, highest)
                    own = read_bytes(process, "status", "RssAnon")
                    self.aggregator_own_peak = max(self.aggregator_own_peak, own)
        self.peak, self.own_peak = max(self.peak, total), max(self.own_peak, total - of_files)
        return total

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(SAMPLE_SECONDS):
                self.sample()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def many_sites(simulate: Simulate, sites: int, rounds: int = 2) -> Figures:
    """Measure a study in cohorts of 3, where each site screens and merges `sites / 3` sums."""
    summary, observer, seconds = _observe(simulate, synthetic_study(sites, rounds, model=SMALL))
    site = next(iter(summary.sites.values()))
    return {
        "sites": sites,
        "rounds": rounds,
        "shared_parameters": site.shared_parameters,
        "seconds": seconds,
        "seconds_a_round": observer.round_seconds[-1],
        "cpu_seconds_a_round": observer.round_cpu_seconds[-1],
        "mb_sent_a_site_a_round": site.bytes_sent / rounds / MB,
        "mb_received_a_site_a_round": site.bytes_received / rounds / MB,
        "peak_mb": observer.peak / MB,
    }


def large_update(simulate: Simulate, model: dict[str, object] = LARGE) -> Figures:
    """Measure one round of six sites. What one site receives is the size of all the sums."""
    config = synthetic_study(
        6, 1, model=model, merge="average", screening="none", image_size=(8, 8)
    )
    figures, observer = _one_round(simulate, config)
    highest, own = observer.aggregator_peak / MB, observer.aggregator_own_peak / MB
    return figures | {
        "aggregator_peak_mb": highest,
        "aggregator_peak_over_sums": highest / figures["sums_mb"],
        "aggregator_own_peak_mb": own,
        "aggregator_own_over_sums": own / figures["sums_mb"],
    }


def paper_model(simulate: Simulate) -> Figures:
    """Measure a study of one round at three sites, screened, merged by FCA and exported.

    The sites take turns in one process, so that the peak does not depend on the number of cores.
    """
    config = synthetic_study(3, 1, model=PAPER, image_size=(128, 128), engine="in_process")
    return _one_round(simulate, config)[0]


def _one_round(simulate: Simulate, config: StudyConfig) -> tuple[Figures, Observer]:
    summary, observer, seconds = _observe(simulate, config)
    site = next(iter(summary.sites.values()))
    figures = {
        "shared_parameters": site.shared_parameters,
        "seconds": seconds,
        "cpu_seconds_a_round": observer.round_cpu_seconds[-1],
        "mb_sent_a_site": site.bytes_sent / MB,
        "sums_mb": site.bytes_received / MB,
        "peak_mb": observer.peak / MB,
        "peak_without_files_mb": observer.own_peak / MB,
    }
    return figures, observer


def many_rounds(simulate: Simulate, rounds: int = 100) -> Figures:
    """Compare memory in the second tenth of a run, once caches are warm, with the last tenth."""
    summary, observer, seconds = _observe(simulate, synthetic_study(3, rounds, model=SMALL))
    tenth = max(1, rounds // 10)
    site = next(iter(summary.sites.values()))
    return {
        "rounds": rounds,
        "seconds": seconds,
        "early_mb": median(observer.round_memory[tenth : 2 * tenth]) / MB,
        "late_mb": median(observer.round_memory[-tenth:]) / MB,
        "ciphertext_mb_moved": 3 * (site.bytes_sent + site.bytes_received) / MB,
    }


CASES: dict[str, Callable[[Simulate], Figures]] = {
    "6-sites": lambda simulate: many_sites(simulate, 6),
    "60-sites": lambda simulate: many_sites(simulate, 60),
    "large-update": large_update,
    "paper-model": paper_model,
    "100-rounds": many_rounds,
}


def synthetic_study(sites: int, rounds: int, **settings: object) -> StudyConfig:
    return StudyConfig.model_validate(
        {
            "classes": ["background", "organ"],
            "image_size": [32, 32],
            "sites": [{"name": f"site-{i}", "data": f"phantom:{i}:8"} for i in range(sites)],
            "training": {"steps": 1},
            "rounds": rounds,
            **settings,
        }
    )


def _observe(simulate: Simulate, config: StudyConfig) -> tuple[Summary, Observer, float]:
    if sys.platform != "linux":
        raise InputError("the scale benchmark reads memory from /proc. Run it on Linux.")
    observer, began = Observer(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, observer.sampling():
        summary = simulate(config, Path(folder, "run"), listener=observer)
    return summary, observer, time.monotonic() - began


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def read_bytes(process: psutil.Process, file: str, key: str) -> int:
    return _size(Path(f"/proc/{process.pid}/{file}").read_text(), key)


def _size(text: str, key: str) -> int:
    found = re.search(rf"^{key}:\s+(\d+) kB", text, re.MULTILINE)
    return 1024 * int(found[1]) if found else 0
