"""Run once on a site's own machine. Makes its signing key and a starter policy in its home,
$SECURE_FL_HOME/NAME (default ~/.secure-fl/NAME), and prints the public key for the study's
`sites[].key`. An existing key or policy is never replaced.
"""

import argparse
import re
import socket
import sys

import secure_fl


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="the site's name in the study (default: this machine's name)",
    )


def run(args: argparse.Namespace) -> int:
    from secure_fl.network.keys import fingerprint
    from secure_fl.storage.home import IDENTITY, site_home
    from secure_fl.storage.policy import POLICY

    name = _machine_name() if args.name is None else args.name
    folder = site_home(name)
    kept = (folder / IDENTITY).exists()
    print(entry := secure_fl.keygen(name), flush=True)
    print(
        f"{'Kept the existing' if kept else 'Made the'} key {folder / IDENTITY}. Never share it.\n"
        f"Its fingerprint, for your partners to confirm, is {fingerprint(entry.split()[1])}.\n"
        "Send the line above to whoever keeps the study file, for `sites[].key`. Then "
        f"`secure-fl approve` holds a study to the terms in {folder / POLICY}.",
        file=sys.stderr,
    )
    return 0


def _machine_name() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().split(".")[0]).strip("-_") or "site"
