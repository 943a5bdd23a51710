"""Train every backbone, try DP and a resume, and time training, all on generated images. The
report names no path, host or patient, so you can send it to us; this command sends nothing. It
first fetches the pinned weights that this machine lacks, up to 510 MB.
"""

import argparse
from functools import partial

from secure_fl.errors import InputError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda", "mps"), default="auto", help="default: auto"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="CHECK", help="run only these checks, as the report names them"
    )


def run(args: argparse.Namespace) -> int:
    from secure_fl.lab.self_test.checks import CHECKS
    from secure_fl.lab.self_test.report import self_test

    if unknown := [name for name in args.only or () if name not in CHECKS]:
        raise InputError(f"--only: there is no check `{unknown[0]}`. Choose {', '.join(CHECKS)}.")
    return 0 if self_test(args.device, args.only or list(CHECKS), partial(print, flush=True)) else 1
