"""Run a study on an existing Ray cluster. Each site runs on the node that has the resource
`site:NAME`, under that node's own policy. In a job, a relative DIR lies under the home folder of
the node that runs the driver.
"""

import argparse

import secure_fl
from secure_fl.cli.options import add_config, add_study_options, lasting_folder, read_study


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "As a Ray job: "
        "ray job submit --working-dir . -- secure-fl run study.yaml --out /srv/runs/study"
    )
    add_config(parser)
    add_study_options(parser)


def run(args: argparse.Namespace) -> int:
    from secure_fl.cli.progress import print_summary, watching

    out = lasting_folder(args.config, args.out)
    config = read_study(args)
    with watching(out) as listener:
        summary = secure_fl.run(config, out=out, resume=args.resume, progress=listener)
    print_summary(summary)
    print(f"The driver's record is in {out.absolute()}. Each site's model is on its own node.")
    return 0
