"""Write a result for each image, under its name: a mask in the image's own format and geometry, or
class probabilities.
"""

import argparse
from pathlib import Path

from secure_fl.cli.options import add_model_options
from secure_fl.config.text import visible


def add_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="a file, a DICOM series or a folder"
    )
    parser.add_argument(
        "--dicom",
        choices=("seg", "capture"),
        help="write a DICOM image's mask as one DICOM SEG, which a PACS can show, or as a "
        "secondary capture for each file (default: as the model says; seg for a new one)",
    )


def run(args: argparse.Namespace) -> int:
    from secure_fl.export.predict import load_model
    from secure_fl.export.results import TABLE

    model = load_model(args.model, args.device, trust_code=args.trust_code)
    written = model.predict_files(args.images, args.out, overwrite=args.overwrite, dicom=args.dicom)
    print(f"Wrote {len(written)} result{'s' * (len(written) != 1)} to {args.out}")
    if model.outputs.per_pixel:
        values = ", ".join(f"{i} {name}" for i, name in enumerate(model.classes))
        print(visible(f"Mask values: {values}"))
        if not model.outputs.exclusive:
            for name, members in zip(model.outputs.names, model.outputs.members, strict=True):
                print(visible(f"Region {name}: {', '.join(members)}"))
    else:
        print(f"All in one table: {args.out / TABLE}")
    return 0
