"""`secure-fl predict`."""

import argparse
from pathlib import Path


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "predict",
        help="apply an exported model to images",
        description="Write a result for each image, under its name: a mask in the image's own "
        "format and geometry, or class probabilities.",
    )
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL_DIR",
        help="an exported model, as runs/a/sites/NAME/model",
    )
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="a file, a DICOM series or a folder"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where results go")
    parser.add_argument("--overwrite", action="store_true", help="replace results that exist")
    parser.add_argument(
        "--dicom",
        choices=("seg", "capture"),
        help="write a DICOM image's mask as one DICOM SEG, which a PACS can show, or as a "
        "secondary capture for each file (default: as the model says; seg for a new one)",
    )
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or mps")
    parser.add_argument("--trust-code", action="store_true", help="run code that the model names")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from secure_fl.export.predict import load_model
    from secure_fl.export.results import TABLE

    model = load_model(args.model, args.device, trust_code=args.trust_code)
    written = model.predict_files(args.images, args.out, overwrite=args.overwrite, dicom=args.dicom)
    print(f"Wrote {len(written)} result{'s' * (len(written) != 1)} to {args.out}")
    if model.outputs.per_pixel:
        print("Mask values: " + ", ".join(f"{i} {name}" for i, name in enumerate(model.classes)))
        if not model.outputs.exclusive:
            for name, members in zip(model.outputs.names, model.outputs.members, strict=True):
                print(f"Region {name}: {', '.join(members)}")
    else:
        print(f"All in one table: {args.out / TABLE}")
    return 0
