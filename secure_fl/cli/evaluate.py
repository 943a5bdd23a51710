"""Score an exported model on every case in DATA, whatever its split.

Nothing leaves this machine.
"""

import argparse
import sys
from pathlib import Path

import secure_fl
from secure_fl.cli.options import add_model_options
from secure_fl.config.text import visible

_SHOWN = {
    "dice": "Dice",
    "sensitivity": "Sensitivity",
    "precision": "Precision",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="a manifest or a folder")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="KEY=VALUE",
        help="layout, part, label_map, ignore_values or annotates, as for a site (repeatable)",
    )


def run(args: argparse.Namespace) -> int:
    from secure_fl.config.options import read_values
    from secure_fl.config.study import SiteConfig
    from secure_fl.evaluation.scores import FILE_NAME

    texts = {key: value for key, _, value in (text.partition("=") for text in args.settings)}
    scores = secure_fl.evaluate(
        args.model,
        args.data,
        out=args.out,
        settings=read_values(SiteConfig, texts, "--set"),
        device=args.device,
        overwrite=args.overwrite,
        trust_code=args.trust_code,
        progress=lambda warning: print(f"warning: {visible(warning)}", file=sys.stderr),
    )
    for key, title in _SHOWN.items():
        if (value := scores.get(key)) is not None:
            ends = scores.get(f"{key}_interval")
            interval = f" (95% interval {100 * ends[0]:.1f} to {100 * ends[1]:.1f})" if ends else ""
            print(f"{title}: {100 * value:.1f}{interval}")
    print(f"Every case:  {args.out / FILE_NAME}")
    return 0
