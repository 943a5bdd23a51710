"""`secure-fl bench training`."""

import argparse
import json

from secure_fl.errors import InputError

CASES = ("512-unet", "512-resnet18", "ct", "ct-resampled")


def register(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subjects.add_parser(
        "training",
        help="images a second, beside a plain MONAI loop",
        description="Train on made-up images of 512 x 512 pixels, or on 96-cubed patches of CT "
        "volumes. On a CPU the rates are for a CPU second on one thread, and a case takes up to "
        "three minutes. On a GPU they are wall time: give --steps 100 or more.",
    )
    parser.add_argument("case", choices=CASES, help="what to train")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: auto"
    )
    parser.add_argument(
        "--steps", type=int, default=4, metavar="N", help="steps a round (default: 4)"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="rounds to time (default: 3)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if min(args.steps, args.repeats) < 1:
        raise InputError("--steps, --repeats: give 1 or more")
    from secure_fl.jobs.device import choose_device
    from secure_fl.lab.benchmarks.training import bench_training

    device = choose_device(args.device)
    found = bench_training(args.case, device, args.steps, args.repeats)
    line = (
        "{images_a_second:.2f} images a second on `{device}`, {ratio:.2f} times MONAI's "
        "{monai_images_a_second:.2f}."
    )
    print(
        json.dumps(found | {"device": device}) if args.json else line.format(**found, device=device)
    )
    return 0
