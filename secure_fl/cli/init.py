"""Look at each site's data and write a commented configuration, with a .rayignore beside it that
keeps scans and keys out of a Ray job's upload. Without data, write a study that configures itself,
from --classes and --sites.
"""

import argparse
import shlex
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import secure_fl
from secure_fl.config.text import visible

_FLIPS = {"": "none", "n": "none", "l": "left-right", "a": "all"}
_PASSED_ON = ("task", "dims", "image", "label", "patient", "classes", "sites", "device", "epsilon")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="*", type=Path, metavar="DATA", help="a folder or manifest for each site"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("study.yaml"),
        metavar="FILE",
        help="where to write (default: study.yaml)",
    )
    parser.add_argument(
        "--task",
        choices=("segmentation", "classification", "multilabel"),
        help="what the model predicts (default: from the labels)",
    )
    parser.add_argument(
        "--dims", type=int, choices=(2, 3), help="a 2D or a 3D model (default: from the images)"
    )
    repeatable = partial(parser.add_argument, action="append", default=[])
    repeatable(
        "--image",
        metavar="WHERE",
        help="a pattern such as '{patient}/ct.nii.gz', or a column; repeat for each channel",
    )
    repeatable(
        "--label",
        metavar="WHERE",
        help="the same for masks or classes; repeat for each structure or finding",
    )
    repeatable(
        "--patient",
        metavar="COLUMN",
        help="a table's column of patient ids, or `none`; repeat if sites differ",
    )
    parser.add_argument(
        "--flips",
        choices=("none", "left-right", "all"),
        help="which mirror images are still valid for training (default: ask, or none)",
    )
    names = partial(parser.add_argument, nargs="+", default=[], metavar="NAME")
    names("--classes", help="in place of DATA: the classes; `background` is added if need be")
    names("--sites", help="in place of DATA: the hospitals")
    parser.add_argument(
        "--device",
        choices=("cpu", "gpu"),
        default="cpu",
        help="what every site can train on, to plan for (default: cpu)",
    )
    parser.add_argument(
        "--epsilon",
        type=float,
        help="use differential privacy, with this budget (default: 3 with several --sites)",
    )
    parser.add_argument(
        "--no-dp", action="store_true", help="with --sites: leave differential privacy out"
    )


def _ask(prompt: str, answers: Mapping[str, str]) -> str | None:
    """Return the chosen value. None without a terminal, or for any other answer."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return None
    try:
        return answers.get(input(visible(f"{prompt}: ")).strip().strip("'").casefold())
    except EOFError:
        return None


def _tell(text: str) -> None:
    print(visible(text))


def _write(args: argparse.Namespace) -> Path:
    from secure_fl.data.layouts.evidence import Question

    options = {name: getattr(args, name) for name in (*_PASSED_ON, "no_dp")}
    while True:
        try:
            return secure_fl.init(
                *args.data, out=args.out, flips=args.flips, progress=_tell, **options
            )
        except Question as question:
            if (answer := _ask(question.prompt, question.answers)) is None:
                raise
            given = options[question.option]
            options[question.option] = [*given, answer] if isinstance(given, list) else answer


def run(args: argparse.Namespace) -> int:
    from secure_fl.data.starter_text import FLIPS_QUESTION

    choices = "[n]o / [l]eft-right / [a]ny axis, as in microscopy"
    knows_axes = args.data or args.dims
    if knows_axes and not args.flips:
        args.flips = _ask(f"{FLIPS_QUESTION} {choices}", _FLIPS)
    target = _write(args)
    guessed = ": the classes and sizes in it are guesses" * bool(args.data)
    print(f"Wrote {target}. Read it over{guessed}.")
    if knows_axes and args.flips is None:
        print(f"{FLIPS_QUESTION} If so, turn on its flips, as --flips does.")
    if len(args.data or args.sites) == 2:
        print("Two sites see each other's updates: decide on `allow_peer_visibility` in it.")
    quoted = shlex.quote(str(target))
    print("Next: secure-fl", f"check {quoted}" if args.data else f"plan {quoted} --out plan")
    return 0
