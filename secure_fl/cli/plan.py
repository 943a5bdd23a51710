"""Write plan.html and plan.json: what will leave each site, who could learn what, the planned
epsilon and traffic, and the hash that sites pin. Reads no data.
"""

import argparse
from pathlib import Path

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write")
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.audit.words import visible
    from secure_fl.reports.plan import PLAN_PAGE

    result = secure_fl.plan(read_study(args), out=args.out)
    for warning in result.warnings:
        print(f"Warning: {visible(warning.text)}")
    print(f"Cohorts:  {'; '.join(', '.join(cohort) for cohort in result.cohorts)}")
    print(f"Hash:     {result.configuration}")
    print(f"Plan:     {args.out / PLAN_PAGE}")
    return 0
