"""Run the rounds and add the encrypted updates, behind one port. Sites dial in with `secure-fl
serve` or `join`. They are known by `sites[].key`, or enrol a key if `invite` was given the same
--out. While too few are there, the study pauses.
"""

import argparse
from pathlib import Path

import secure_fl
from secure_fl.cli.options import (
    add_config,
    add_overrides,
    add_rehearsal,
    lasting_folder,
    read_study,
)
from secure_fl.network.limits import QUOTA_MEGABYTES


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="a folder for the run"
    )
    parser.add_argument(
        "--listen",
        required=True,
        metavar="HOST:PORT",
        help="the address to serve; without --tls-cert it must be loopback",
    )
    parser.add_argument(
        "--tls-cert", type=Path, metavar="FILE", help="the TLS certificate chain, in PEM"
    )
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="the certificate's key")
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in DIR, if there is one"
    )
    parser.add_argument(
        "--quota",
        type=int,
        default=QUOTA_MEGABYTES,
        metavar="MB",
        help="the disk space that one site's uploads may take (default: %(default)s)",
    )
    add_overrides(parser)
    add_rehearsal(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.cli.progress import print_summary

    out, config = lasting_folder(args.config, args.out), read_study(args)
    try:
        summary = secure_fl.coordinate(
            config,
            out=out,
            listen=args.listen,
            tls_cert=args.tls_cert,
            tls_key=args.tls_key,
            resume=args.resume,
            quota=args.quota,
        )
    except KeyboardInterrupt as stop:
        stop.add_note("Every stored round is kept, and the sites wait. Go on with --resume.")
        raise
    print_summary(summary)
    print(f"The coordinator's record is in {out.absolute()}. Each site has its own model.")
    return 0
