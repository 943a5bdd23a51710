"""Take back the approval of a study. Under `serve` or `join`, it sends no further answer.
What has left, and the privacy budget that it has spent, cannot be taken back.
"""

import argparse

import secure_fl
from secure_fl.cli.options import add_site


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help="its hash, from `secure-fl studies`")
    add_site(parser)


def run(args: argparse.Namespace) -> int:
    secure_fl.revoke(args.study, site=args.site)
    print("Revoked. Its stored rounds and models are kept.")
    return 0
