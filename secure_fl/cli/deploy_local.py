"""`secure-fl deploy-local`."""

import argparse
from pathlib import Path

from secure_fl.cli.options import add_overrides


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "deploy-local",
        help="try the whole deployment on this machine",
        description="Run `coordinate` and each site's `join` as processes of their own, over TLS "
        "on loopback. Keys, policies, ledgers and logs are made in DIR; no real site's home is "
        "touched. Without CONFIG, run the demo on synthetic images.",
    )
    parser.add_argument(
        "config", nargs="?", type=Path, metavar="CONFIG", help="the study (default: the demo)"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    add_overrides(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from secure_fl import api
    from secure_fl.config.load import load_config

    if args.config is None:
        print("All images are synthetic phantoms: scores say nothing about real patients.")
    api.deploy_local(load_config(args.config or api.DEMO, args.overrides), out=args.out)
    print(f"Each site's home is in {args.out / 'homes'}, and its log in {args.out / 'logs'}.")
    return 0
