"""`secure-fl bench scale`."""

import argparse
import json

CASES = ("6-sites", "60-sites", "large-update", "100-rounds")


def register(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subjects.add_parser(
        "scale",
        help="time, traffic and memory of whole simulations on Ray",
        description="Run an encrypted simulation on Ray, on synthetic images, and measure it. "
        "Each takes a few minutes on two cores.",
    )
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from secure_fl.actors.engines import simulate_study
    from secure_fl.benchmarks.scale import CASES

    figures = CASES[args.case](simulate_study)
    if args.json:
        print(json.dumps(figures))
    else:
        for name, value in figures.items():
            print(f"{name:<28}{round(value, 2):>14,}")
    return 0
