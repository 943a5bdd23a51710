"""Run a study with every site on this machine, encrypted as it would be on a cluster. Without
CONFIG, run an offline demo on synthetic images.
"""

import argparse
import shlex

import secure_fl
from secure_fl.cli.options import add_config, add_study_options, study_or_demo


def add_options(parser: argparse.ArgumentParser) -> None:
    add_config(parser, or_demo=True)
    add_study_options(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.cli.progress import print_summary, watching
    from secure_fl.storage.summary import SUMMARY

    config = study_or_demo(args)
    with watching(args.out) as listener:
        summary = secure_fl.simulate(config, out=args.out, resume=args.resume, progress=listener)
    print_summary(summary)
    print(f"Summary:  {args.out / SUMMARY}")
    print(f"Models:   {args.out / 'sites' / '<site>' / 'model'}")
    print(f"Next:     secure-fl audit {shlex.quote(str(args.out))}")
    return 0
