"""Write an invitation for each site of a study, which needs no `key` or `data` for that. Then start
`coordinate` with the same --out, and send each site its own line. A line works once, for whoever
uses it first.
"""

import argparse
import sys
from pathlib import Path

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the coordinator's folder")
    add("--coordinator", required=True, metavar="URL", help="the address that the sites will dial")
    add(
        "--ca",
        type=Path,
        metavar="FILE",
        help="put these certificates into each invitation, as the only ones that a site trusts",
    )
    add(
        "--again",
        action="append",
        default=[],
        metavar="NAME",
        help="replace this site's invitation, and forget the key that it enrolled (repeatable)",
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.coordinator.invitations import LINES

    options = {key: getattr(args, key) for key in ("out", "coordinator", "ca", "again")}
    for line in secure_fl.invite(read_study(args), **options).values():
        print(line, flush=True)
    print(
        f"Each line is a secret for the site that it names, and is also in {args.out / LINES}.\n"
        f"Next: start `secure-fl coordinate {args.config} --out {args.out} --resume --listen ...`, "
        "and send each site its line.",
        file=sys.stderr,
    )
    return 0
