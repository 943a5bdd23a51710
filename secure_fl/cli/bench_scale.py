"""`secure-fl bench scale` and `secure-fl bench network`."""

import argparse
import json

CASES = ("6-sites", "60-sites", "large-update", "paper-model", "100-rounds")


def register(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subjects.add_parser(
        "scale",
        help="time, traffic and memory of whole simulations on Ray",
        description="Run an encrypted simulation on Ray, on synthetic images, and measure it. "
        "Each takes a few minutes on two cores. `paper-model` uses no Ray, and needs SAM, 13 GB of "
        "memory and 35 GB in the temporary folder.",
    )
    parser.add_argument("case", choices=CASES, help="the study to run")
    parser.set_defaults(run=_run)
    network = subjects.add_parser(
        "network",
        help="the CPU time and memory that `coordinate` and `join` add",
        description="Run three sites with 25 million parameters over TLS on loopback, and again "
        "in one process. It takes over five CPU-minutes.",
    )
    network.set_defaults(run=_run_network)
    for each in (parser, network):
        each.add_argument("--json", action="store_true", help="print one JSON object")


def _run(args: argparse.Namespace) -> int:
    from secure_fl.actors.engines import simulate_study
    from secure_fl.lab.benchmarks.scale import CASES

    return _show(CASES[args.case](simulate_study), args.json)


def _run_network(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.network import bench_network
    from secure_fl.operations.local import deploy

    return _show(bench_network(deploy), args.json)


def _show(figures: dict[str, float], as_json: bool) -> int:
    if as_json:
        print(json.dumps(figures))
    else:
        for name, value in figures.items():
            print(f"{name:<28}{round(value, 2):>14,}")
    return 0
