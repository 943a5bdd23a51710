"""End a run at its last stored round, and test and export the model. It needs no coordinator, and
sends nothing. The site then trains no further in this run.
"""

import argparse
from pathlib import Path

import secure_fl


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        metavar="RUN_DIR",
        help="a run's folder in a site's home, or the --out folder of a simulation",
    )


def run(args: argparse.Namespace) -> int:
    from secure_fl.config.exported import rounds_warnings
    from secure_fl.storage.home import RUNS

    for model, round_ in secure_fl.finish(args.folder).items():
        print(f"Model after round {round_}:  {model}")
        for text in rounds_warnings(model):
            print(f"Warning: {text}")
        if model.parents[1].name == RUNS:
            print("If other sites go on with this run, start `join` again: it tells them of this.")
    return 0
