"""One measurement, in a process of its own, so that its peak memory is its own."""

import json
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import RunError
from secure_fl.lab.benchmarks.ckks import CkksSum
from secure_fl.lab.benchmarks.crypto_cost import Cost, Vector
from secure_fl.lab.benchmarks.crypto_study import BareStudy, random_weights, sum_of_weights
from secure_fl.memory import peak_memory
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.roster import Roster
from secure_fl.protocol.sums import Turn

# Small sums are repeated, and the fastest counts: other work on the machine only ever adds time.
_REPEATS, _LARGEST_REPEATED = 3, 1_000_000


class OurSum:
    """Measure one sum by our protocol. One member's encryption is timed, as in the baselines."""

    def __init__(self, members: int) -> None:
        self._aggregator, (*self._sessions, self._outsider) = BareStudy(members, 1).open_epoch()
        self._round = 0

    def __call__(self, values: Vector) -> Cost:
        self._round += 1
        cost, own = Cost(), {"weights": values}
        sum_ = sum_of_weights(Turn(self._round, 0), 0, len(values))
        self._aggregator.begin(sum_.turn)
        for session in self._sessions:
            with cost.timing("encrypt" if session is self._sessions[-1] else "other members"):
                upload = list(session.contribute(sum_, own))
            with cost.timing("add"):
                for part in upload:
                    self._aggregator.add(part)
        with cost.timing("add"):
            download = self._aggregator.sums()[0]
        with cost.timing("decrypt"):
            others = session.open(sum_, download, own, whole=False).others
        with cost.timing("outside"):
            self._outsider.open(sum_, download, None, whole=True)
        if others is None:
            raise RunError("a cohort of one has no sum to decrypt")
        cost.bytes_up, cost.bytes_down = sum(map(len, upload)), sum(map(len, download))
        cost.compare(others["weights"], values)
        return cost


class PlainSum:
    """Measure one sum of float32 in the clear, the least that a sum can cost."""

    def __init__(self, members: int) -> None:
        self._members = members

    def __call__(self, values: Vector) -> Cost:
        cost = Cost()
        with cost.timing("encrypt"):
            upload = values.tobytes()
        with cost.timing("add"):
            total = np.zeros_like(values)
            for _ in range(self._members):
                total += np.frombuffer(upload, np.float32)
            download = total.tobytes()
        with cost.timing("decrypt"):
            mean = np.frombuffer(download, np.float32) / np.float32(self._members)
        cost.bytes_up, cost.bytes_down = len(upload), len(download)
        cost.compare(mean, values)
        return cost


METHODS: dict[str, Callable[[int], Callable[[Vector], Cost]]] = {
    "secure-fl": OurSum,
    "ckks": CkksSum,
    "float32": PlainSum,
}


def measure_sum(method: str, parameters: int, members: int) -> dict[str, float]:
    values = random_weights(parameters, seed=0)
    idle = peak_memory()
    run = METHODS[method](members)
    costs = [run(values) for _ in range(_REPEATS if parameters <= _LARGEST_REPEATED else 1)]

    def seconds(step: str) -> float:
        return min(cost.nanoseconds[step] for cost in costs) / 1e9

    return {
        "upload_bytes": costs[0].bytes_up,
        "download_bytes": costs[0].bytes_down,
        "encrypt_seconds": seconds("encrypt"),
        "add_seconds": seconds("add") / members,
        "decrypt_seconds": seconds("decrypt"),
        "decrypt_outside_seconds": seconds("outside") or seconds("decrypt"),
        "peak_memory_bytes": peak_memory() - idle,
        "max_error": max(cost.error for cost in costs),
    }


def measure_aggregator(stream: BinaryIO) -> dict[str, float]:
    """Be the aggregator of one round: the study, the hellos, then every part of every upload."""
    frames = _frames(stream)
    study = json.loads(next(frames))
    keys = {site: PublicKey.parse(key) for site, key in study["keys"].items()}
    hellos = [next(frames) for _ in keys]
    aggregator = Aggregator(Roster(keys, study["cohorts"]), bytes.fromhex(study["config"]), hellos)
    aggregator.begin(Turn(1, 0))
    for part in frames:
        aggregator.add(part)
    held = sum(len(part) for parts in aggregator.sums().values() for part in parts)
    return {"sum_bytes": held, "peak_memory_bytes": peak_memory()}


def _frames(stream: BinaryIO) -> Iterator[bytes]:
    while length := stream.read(4):
        yield stream.read(int.from_bytes(length, "big"))


def _main(method: str, *sizes: str) -> dict[str, float]:
    if method == "aggregator":
        return measure_aggregator(sys.stdin.buffer)
    return measure_sum(method, *map(int, sizes))


if __name__ == "__main__":
    print(json.dumps(_main(*sys.argv[1:])))
