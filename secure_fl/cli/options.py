"""Options that several commands share."""

import argparse
from pathlib import Path


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="change settings, as in `--set rounds=5 dp.epsilon=8`",
    )


def add_study_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the run's folder")
    add_overrides(parser)
    parser.add_argument(
        "--resume", action="store_true", help="go on from the last stored round in DIR"
    )
