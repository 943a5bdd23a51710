"""Write the study's sites and keys, cohorts and hash into this site's policy.yaml. It first shows
each key's fingerprint: confirm it with that site, by telephone or another channel than the one that
brought the file.
"""

import argparse
import json
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study
from secure_fl.errors import InputError

if TYPE_CHECKING:
    from secure_fl.operations.approval import PolicyUpdate


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--site", required=True, metavar="NAME", help="this site's name")
    parser.add_argument(
        "--data", metavar="PATH", help="its manifest or folder (default: as in policy or study)"
    )
    parser.add_argument(
        "--loosen",
        action="store_true",
        help="also relax the terms of the policy that would refuse the study",
    )
    parser.add_argument(
        "--yes", action="store_true", help="do not ask: the fingerprints are confirmed"
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    config, confirm = read_study(args), partial(_confirm, args)
    path = secure_fl.approve(
        config, site=args.site, data=args.data, loosen=args.loosen, confirm=confirm
    )
    print(f"Wrote {path}. Next: secure-fl join --check")
    return 0


def _confirm(args: argparse.Namespace, update: "PolicyUpdate") -> None:
    from secure_fl.network.keys import fingerprint

    print(f"Study hash  {update.study}\nData        {update.data}\nFingerprints")
    width = max(map(len, update.roster))
    for site, key in update.roster.items():
        note = "  CHANGED" if site in update.replaced_keys else "  this site" * (site == args.site)
        print(f"  {site:<{width}}  {fingerprint(key)}{note}")
    for key, (present, needed) in update.loosened.items():
        print(f"Looser term {key}: {json.dumps(present)} -> {json.dumps(needed)}")
    for warning in update.warnings:
        print(f"Warning: {warning}")
    if args.yes or (update.loosened and not args.loosen):
        return
    question = "Has each site confirmed its fingerprint, and do you approve? [y/N] "
    with suppress(EOFError):
        if sys.stdin and sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes"):
            return
    raise InputError("nothing was changed. Confirm the fingerprints; answer y or add --yes.")
