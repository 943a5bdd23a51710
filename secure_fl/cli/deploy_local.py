"""Run `coordinate` and each site's `join` as processes of their own, over TLS on loopback, and
follow them all in the console. Keys, policies, ledgers and logs are made in DIR; no real site's
home is touched. Without CONFIG, run the demo on synthetic images. At a terminal, the console stays
open after the study, until Ctrl-C.
"""

import argparse
import contextlib
from pathlib import Path

from secure_fl.cli.console import add_console_options, announce, at_a_terminal, wait_for_ctrl_c
from secure_fl.cli.options import add_config, add_overrides, study_or_demo


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser, or_demo=True)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    add_overrides(parser)
    add_console_options(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.console.server import listen, serving
    from secure_fl.operations.local import CoordinatorEcho, deploy

    study, out = study_or_demo(args), args.out.expanduser().absolute()
    with listen(args.port) as listener, contextlib.ExitStack() as stack:

        def open_console() -> None:
            announce(stack.enter_context(serving(out, listener)), args)

        deploy(study, out, CoordinatorEcho(), ready=open_console)
        print(f"Each site's home is in {args.out / 'homes'}, and its log in {args.out / 'logs'}.")
        print(f"To see it again later, run: secure-fl console {args.out}")
        if at_a_terminal():
            wait_for_ctrl_c()
    return 0
