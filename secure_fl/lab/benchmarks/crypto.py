"""What encryption costs: ours beside CKKS and float32, and the aggregator's memory."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain, product
from pathlib import Path
from typing import IO, Any, cast

from secure_fl.config.cohorts import LARGEST_COHORT
from secure_fl.errors import InputError, RunError
from secure_fl.lab.benchmarks.crypto_study import (
    BareStudy,
    finish_handshakes,
    random_weights,
    sum_of_weights,
)
from secure_fl.protocol.sums import Turn

METHODS = ("secure-fl", "ckks", "float32")
PARAMETERS = (100_000, 1_000_000, 10_000_000)
COHORTS = (3, 8)
HEADLINE = (1_000_000, 3)


@dataclass(frozen=True)
class CostRow:
    """One site's share of one sum. Times are CPU seconds on one thread."""

    method: str
    parameters: int
    cohort: int
    upload_bytes: int
    download_bytes: int
    encrypt_seconds: float
    add_seconds: float
    """The aggregator's time for the whole sum, divided by the cohort's size."""
    decrypt_seconds: float
    decrypt_outside_seconds: float
    """The same at a site of another cohort, which knows none of the sum's terms."""
    peak_memory_bytes: int
    """Peak memory of one process that plays every party, less its imports and the values."""
    max_error: float

    @property
    def seconds(self) -> float:
        return self.encrypt_seconds + self.add_seconds + self.decrypt_seconds


@dataclass(frozen=True)
class CryptoReport:
    rows: tuple[CostRow, ...]
    headline: tuple[int, int]
    """The parameters and cohort size that the two headline figures are for."""

    @property
    def upload_bytes_per_parameter(self) -> float:
        return self._row("secure-fl").upload_bytes / self.headline[0]

    @property
    def cpu_ratio_vs_ckks(self) -> float:
        return self._row("ckks").seconds / self._row("secure-fl").seconds

    def as_dict(self) -> dict[str, object]:
        return {
            "version": 1,
            "machine": f"{platform.system()} {platform.machine()}",
            "parameters": self.headline[0],
            "cohort": self.headline[1],
            "upload_bytes_per_parameter": self.upload_bytes_per_parameter,
            "cpu_ratio_vs_ckks": self.cpu_ratio_vs_ckks,
            "rows": [asdict(row) for row in self.rows],
        }

    def _row(self, method: str) -> CostRow:
        wanted = (method, *self.headline)
        return next(row for row in self.rows if (row.method, row.parameters, row.cohort) == wanted)


def bench_crypto(
    parameters: Sequence[int] = PARAMETERS,
    cohorts: Sequence[int] = COHORTS,
    on_row: Callable[[CostRow], None] = lambda row: None,
) -> CryptoReport:
    """Measure each case. The headline is a million parameters at 3 sites, else the first case."""
    _check_sizes(parameters, cohorts)
    cases, rows = list(product(parameters, cohorts)), []
    for (count, cohort), method in product(cases, METHODS):
        rows.append(CostRow(method, count, cohort, **_in_worker([method, str(count), str(cohort)])))
        on_row(rows[-1])
    return CryptoReport(tuple(rows), HEADLINE if HEADLINE in cases else cases[0])


def bench_aggregator(
    parameters: int = 25_000_000, cohorts: Sequence[int] = (3, 3)
) -> dict[str, float]:
    """Measure the peak memory of an aggregator's process, with uploads in the worst order."""
    _check_sizes([parameters], cohorts)
    result = _in_worker(["aggregator"], _one_round(parameters, cohorts))
    ratio = result["peak_memory_bytes"] / result["sum_bytes"]
    return {"version": 1, "parameters": parameters, "sites": sum(cohorts), **result, "ratio": ratio}


def _one_round(parameters: int, cohorts: Sequence[int]) -> Iterator[bytes]:
    study, values = BareStudy(*cohorts), {"weights": random_weights(parameters, seed=0)}
    keys = {site: str(key) for site, key in study.roster.keys.items()}
    public = {"keys": keys, "cohorts": study.roster.cohorts, "config": study.terms.config.hex()}
    handshakes = [study.handshake(site) for site in study.roster.sites]
    hellos = [handshake.hello for handshake in handshakes]
    yield from chain([json.dumps(public).encode()], hellos)
    sessions = finish_handshakes(handshakes, hellos)
    # Each cohort's last member comes last of all, so that every sum is unfinished at once.
    last = {cohort[-1] for cohort in study.roster.cohorts}
    for session in sorted(sessions, key=lambda session: session.name in last):
        yield from session.contribute(
            sum_of_weights(Turn(1, 0), session.cohort, parameters), values
        )


def _check_sizes(parameters: Sequence[int], cohorts: Sequence[int]) -> None:
    if min(parameters, default=0) < 1:
        raise InputError("--parameters: give counts of 1 or more")
    if min(cohorts, default=0) < 2 or max(cohorts) > LARGEST_COHORT:
        raise InputError(f"--cohorts: give sizes from 2 to {LARGEST_COHORT}")


def _in_worker(arguments: Sequence[str], frames: Iterable[bytes] = ()) -> dict[str, Any]:
    command = [sys.executable, "-m", "secure_fl.lab.benchmarks.crypto_worker", *arguments]
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    root, pipe = Path(__file__).parents[3], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=one_thread, cwd=root) as worker:
        # A worker that has died is reported below.
        with suppress(BrokenPipeError):
            for frame in frames:
                cast(IO[bytes], worker.stdin).write(len(frame).to_bytes(4, "big") + frame)
        output, _ = worker.communicate()
    if worker.returncode:
        raise RunError(
            f"the measurement `{' '.join(arguments)}` ended with code {worker.returncode}. "
            "If memory ran out, give smaller --parameters"
        )
    # TenSEAL prints warnings about long vectors before the result.
    result: dict[str, Any] = json.loads(output.splitlines()[-1])
    return result
