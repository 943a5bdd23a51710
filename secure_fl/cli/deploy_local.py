"""Run `coordinate` and each site's `join` as processes of their own, over TLS on loopback. Keys,
policies, ledgers and logs are made in DIR; no real site's home is touched. Without CONFIG, run the
demo on synthetic images.
"""

import argparse
from pathlib import Path

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, study_or_demo


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser, or_demo=True)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    secure_fl.deploy_local(study_or_demo(args), out=args.out)
    print(f"Each site's home is in {args.out / 'homes'}, and its log in {args.out / 'logs'}.")
    return 0
