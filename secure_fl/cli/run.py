"""`secure-fl run`."""

import argparse
from pathlib import Path

from secure_fl.cli.options import add_study_options, lasting_folder


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="run a study on a Ray cluster, each site on its own node",
        description="Run a study on an existing Ray cluster. Each site runs on the node that has "
        "the resource `site:NAME`, under that node's own policy. In a job, a relative DIR lies "
        "under the home folder of the node that runs the driver.",
        epilog="ray job submit --working-dir . -- secure-fl run study.yaml --out /srv/runs/study",
    )
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the study")
    add_study_options(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from secure_fl import api
    from secure_fl.cli.progress import print_summary, watching
    from secure_fl.config.load import load_config

    out = lasting_folder(args.config, args.out)
    config = load_config(args.config, args.overrides)
    with watching(out) as listener:
        summary = api.run(config, out=out, resume=args.resume, progress=listener)
    print_summary(summary)
    print(f"The driver's record is in {out.absolute()}. Each site's model is on its own node.")
    return 0
