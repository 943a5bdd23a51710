"""`secure-fl bench`."""

import argparse
import json
from typing import TYPE_CHECKING

from secure_fl.cli import bench_scale, bench_training, bench_volumes

if TYPE_CHECKING:
    from secure_fl.lab.benchmarks.crypto import CostRow

_LINE = "{:>11} {:>6}  {:<9} {:>6} {:>6} {:>8} {:>8} {:>8} {:>8} {:>7} {:>8}"
_HEADINGS = "parameters cohort method up down encrypt add decrypt outside peak_MB error"


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "bench",
        help="measure speed, traffic and memory on this machine",
        description="Measure speed, traffic and memory on this machine, on synthetic data.",
    )
    subjects = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    crypto = subjects.add_parser(
        "crypto",
        help="bytes, CPU time, memory and error, beside CKKS and float32",
        description="One secure sum, beside TenSEAL's CKKS with NVIDIA FLARE's parameters and "
        "plain float32. The defaults take about two minutes and 4 GB, most of it for CKKS.",
    )
    crypto.add_argument(
        "--parameters",
        type=int,
        nargs="+",
        metavar="N",
        help="sizes of the update (default: 100000 1000000 10000000)",
    )
    crypto.add_argument(
        "--cohorts", type=int, nargs="+", metavar="N", help="sizes of the cohort (default: 3 8)"
    )
    crypto.set_defaults(run=_crypto)

    aggregator = subjects.add_parser(
        "aggregator",
        help="the aggregator's peak memory with a large update",
        description="Six sites in two cohorts upload to an aggregator in a process of its own.",
    )
    aggregator.add_argument(
        "--parameters",
        type=int,
        default=25_000_000,
        metavar="N",
        help="size of the update (default: %(default)s)",
    )
    aggregator.set_defaults(run=_aggregator)

    for subject in (crypto, aggregator):
        subject.add_argument("--json", action="store_true", help="print one JSON object")
    bench_scale.register(subjects)
    bench_volumes.register(subjects)
    bench_training.register(subjects)


def _crypto(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.crypto import COHORTS, PARAMETERS, bench_crypto

    sizes = args.parameters or PARAMETERS, args.cohorts or COHORTS
    if args.json:
        print(json.dumps(bench_crypto(*sizes).as_dict()))
        return 0
    print("Up and down: bytes a parameter. Times: CPU seconds for one site's share, one thread.")
    print("Outside: decrypting at a site of another cohort.\n")
    print(_LINE.format(*_HEADINGS.split()).replace("_", " "), flush=True)
    report = bench_crypto(*sizes, on_row=_print_row)
    parameters, cohort = report.headline
    print(
        f"\nWith {parameters:,} parameters and a cohort of {cohort}: "
        f"{report.upload_bytes_per_parameter:.2f} bytes a parameter up, "
        f"and CKKS takes {report.cpu_ratio_vs_ckks:.1f} times the CPU."
    )
    return 0


def _print_row(row: "CostRow") -> None:
    sizes = (f"{size / row.parameters:.2f}" for size in (row.upload_bytes, row.download_bytes))
    seconds = row.encrypt_seconds, row.add_seconds, row.decrypt_seconds, row.decrypt_outside_seconds
    times = (f"{each:.4f}" for each in seconds)
    rest = f"{row.peak_memory_bytes / 1e6:.0f}", f"{row.max_error:.1e}"
    case = f"{row.parameters:,}", row.cohort, row.method
    print(_LINE.format(*case, *sizes, *times, *rest), flush=True)


def _aggregator(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.crypto import bench_aggregator

    result = bench_aggregator(args.parameters)
    print(
        json.dumps(result)
        if args.json
        else f"{result['sites']} sites sent {result['parameters']:,} parameters each. "
        f"The aggregator's process peaked at {result['peak_memory_bytes'] / 1e6:.0f} MB, "
        f"{result['ratio']:.2f} times its {result['sum_bytes'] / 1e6:.0f} MB of sums."
    )
    return 0
