"""Turn down a proposed study, and tell its coordinator so. You can still approve it later."""

import argparse

import secure_fl
from secure_fl.cli.options import add_site


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help="its hash, from `secure-fl studies`")
    add_site(parser)
    parser.add_argument(
        "--forget", action="store_true", help="also stop asking its coordinator for proposals"
    )


def run(args: argparse.Namespace) -> int:
    secure_fl.decline(args.study, site=args.site, forget=args.forget)
    print("This site no longer asks that coordinator." if args.forget else "Declined.")
    return 0
