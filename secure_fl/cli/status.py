"""At the coordinator: the round, who is connected, and who is awaited for how long. At a site: its
connection, its own curves and its privacy budget. Only reads files.
"""

import argparse
from pathlib import Path

import secure_fl


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the coordinator's --out, or a site's home"
    )


def run(args: argparse.Namespace) -> int:
    print(secure_fl.status(args.folder))
    return 0
