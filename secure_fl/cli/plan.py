"""Write plan.html and plan.json: what will leave each site, who could learn what, the planned
epsilon and traffic, and the hash that sites pin. Under differential privacy it forecasts what the
noise costs, and lists the data, if it is all on this machine, only to count the patients.
"""

import argparse
from pathlib import Path

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write")
    parser.add_argument(
        "--patients",
        type=int,
        metavar="N",
        help="the training patients of all sites together, for the forecast under DP",
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.audit.words import visible
    from secure_fl.reports.plan import PLAN_PAGE

    result = secure_fl.plan(read_study(args), out=args.out, patients=args.patients)
    for warning in result.warnings:
        print(f"Warning: {visible(warning.text)}")
    if result.forecast:
        print(f"Forecast: {result.forecast.sentence}")
    print(f"Cohorts:  {'; '.join(', '.join(cohort) for cohort in result.cohorts)}")
    print(f"Hash:     {result.configuration}")
    print(f"Plan:     {args.out / PLAN_PAGE}")
    return 0
