"""`secure-fl finish`."""

import argparse
from pathlib import Path

import secure_fl


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "finish",
        help="at a site: end a run that cannot go on, and export its model",
        description="End a run at its last stored round, and test and export the model. It needs "
        "no coordinator, and sends nothing. The site then trains no further in this run.",
    )
    parser.add_argument(
        "folder",
        type=Path,
        metavar="RUN_DIR",
        help="a run's folder in a site's home, or the --out folder of a simulation",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    for model, round_ in secure_fl.finish(args.folder).items():
        print(f"Model after round {round_}:  {model}")
    return 0
