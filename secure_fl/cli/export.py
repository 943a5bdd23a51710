"""Write a model in a form that runs without secure-fl, with its licences and its card: for ONNX
Runtime, or as a MONAI bundle. A new model's folder is such a bundle already.
"""

import argparse
from pathlib import Path

import secure_fl


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_DIR", help="a model, as runs/a/sites/NAME/model")
    add("--format", choices=("onnx", "bundle"), default="onnx", help="(default: onnx)")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--trust-code", action="store_true", help="run code that the model names")


def run(args: argparse.Namespace) -> int:
    out = secure_fl.export_model(
        args.model, out=args.out, format=args.format, trust_code=args.trust_code
    )
    if args.format == "onnx":
        print(f"Wrote {out / 'model.onnx'}. ONNX Runtime gave torch's logits on trial images.")
        print(f"{out / 'README.md'} states the preparation and the post-processing.")
    else:
        print(f"Wrote a MONAI bundle to {out}")
    return 0
