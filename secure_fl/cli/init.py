"""`secure-fl init`."""

import argparse
import shlex
from pathlib import Path


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "init",
        help="write a starting configuration for your folders",
        description="Look at each site's data and write a commented configuration, with a "
        ".rayignore beside it that keeps scans and keys out of a Ray job's upload.",
    )
    parser.add_argument(
        "data", nargs="+", type=Path, metavar="DATA", help="a folder or manifest for each site"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("study.yaml"), metavar="FILE", help="default: study.yaml"
    )
    parser.add_argument(
        "--task", choices=("segmentation", "classification"), help="default: from the labels"
    )
    parser.add_argument("--dims", type=int, choices=(2, 3), help="default: from the images")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from secure_fl import api

    target = api.init(*args.data, out=args.out, task=args.task, dims=args.dims)
    print(f"Wrote {target}. Read it over: the classes and sizes in it are guesses.")
    if len(args.data) == 2:
        print("Two sites see each other's updates: decide on `allow_peer_visibility` in it.")
    print(f"Next: secure-fl check {shlex.quote(str(target))}")
    return 0
