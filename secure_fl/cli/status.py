"""`secure-fl status`."""

import argparse
from pathlib import Path

import secure_fl


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "status",
        help="show where a run stands, at the coordinator or at a site",
        description="At the coordinator: the round, who is connected, and who is awaited for how "
        "long. At a site: its connection, its own curves and its privacy budget. Only reads files.",
    )
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the coordinator's --out, or a site's home"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    print(secure_fl.status(args.folder))
    return 0
