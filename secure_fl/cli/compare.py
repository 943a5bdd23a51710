"""Run methods on the same splits and seeds, and write tables and plots.
It reads all sites' images in one process, so use only data that you may pool.
Run it again to go on after an interruption, or to add methods, seeds or faults.
"""

import argparse
from functools import partial
from pathlib import Path

import secure_fl
from secure_fl.cli.options import add_config, add_overrides, read_study

_METHODS = """\
methods:
  encrypted     fca_smooth fca_binary average (the merge rule); guarded ntk unscreened
                (the screening); study (as configured)
  in the clear  alone pooled fedavg fedavg_ft fedprox ditto fedbn harmofl fedseg iopfl
                perfedavg fedcross map median krum afa asmr cfl balance scclip oracle
  groups        tailoring (the default), robustness (the default with faults)

A method takes its own options and any setting of the study, after a colon:
  --methods fedprox:mu=0.1 fedavg:training.learning_rate=0.001 study:sums=clear
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _METHODS
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    several = partial(parser.add_argument, action="extend", nargs="+", default=[])
    add_config(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for the results")
    add_overrides(parser)
    several("--methods", metavar="METHOD", help="see below")
    parser.add_argument(
        "--seeds", type=int, default=5, metavar="N", help="runs of each method (default: 5)"
    )
    parser.add_argument(
        "--split",
        choices=("test", "val"),
        default="test",
        help="the patients to score (default: test); tune on val",
    )
    several(
        "--cohort-sizes",
        metavar="SIZE",
        help="run the encrypted methods and the oracle at each size",
    )
    several(
        "--faults", metavar="KIND", help="simulated faults to try, such as sign_flip or dynamic"
    )
    several("--faulty", type=int, metavar="N", help="numbers of faulty sites (default: 1)")
    several(
        "--placement",
        choices=("packed", "spread"),
        help="faulty sites fill few of the study's cohorts (default), or are spread over all",
    )
    several(
        "--against",
        metavar="METHOD",
        help="show differences from these (default: alone, fedavg, oracle)",
    )


def run(args: argparse.Namespace) -> int:
    config = read_study(args)

    from secure_fl.lab.comparison.report import REPORT, markdown

    try:
        comparison = secure_fl.compare(
            config,
            out=args.out,
            methods=args.methods,
            seeds=args.seeds,
            split=args.split,
            cohort_sizes=args.cohort_sizes,
            faults=args.faults,
            faulty=args.faulty,
            placements=args.placement or ("packed",),
            against=args.against,
        )
    except KeyboardInterrupt as interruption:
        interruption.add_note("Finished runs are kept: the same command goes on from there.")
        raise
    print(f"\n{markdown(comparison)}\nWith figures by site, and plots: {args.out / REPORT}")
    return 0
