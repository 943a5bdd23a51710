"""A hospital's standing service. It asks the coordinators with which the site has enrolled for
their studies, and runs each that you have approved, and no other. It opens no port. Started again,
it goes on where it was. It uses HTTPS_PROXY and NO_PROXY.
"""

import argparse

import secure_fl
from secure_fl.cli.options import add_overrides, add_site


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "As a Ray job: ray job submit -- secure-fl serve --site north"
    add_site(parser)
    add_overrides(parser, "engine, resources, deadlines or tensorboard, for every study")


def run(args: argparse.Namespace) -> int:
    secure_fl.serve(site=args.site, overrides=args.overrides)
    print("Stopped. Every stored round is kept, and the same command goes on from there.")
    return 0
