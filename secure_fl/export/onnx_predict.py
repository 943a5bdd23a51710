"""Predicting with an ONNX model. An exported folder carries this module, which needs no torch."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from scipy import special

from secure_fl.config.text import visible
from secure_fl.data.prepare.pipeline import restore
from secure_fl.errors import InputError
from secure_fl.export.description import Description
from secure_fl.export.predictor import Floats, Predictor, Prepared, StrPath
from secure_fl.files.records import parse_record
from secure_fl.models.window_layout import gaussian, spans

NETWORK = "model.onnx"
PREPARATION = "preparation.json"
INPUT, OUTPUT = "image", "logits"
WEIGHTS_KEY = "weights_sha256"
"""In the network's metadata. It ties the network to its `preparation.json`."""

_VALUES_A_BATCH = 2**18


def open_session(path: Path, providers: Sequence[str] = ()) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Threads that spin between two runs would take the processor from the preparation of images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, list(providers or ["CPUExecutionProvider"]))


class OnnxModel(Predictor):
    """The model in an ONNX folder. `providers` are ONNX Runtime's; the default is the CPU."""

    def __init__(self, folder: StrPath, providers: Sequence[str] = ()) -> None:
        path, network = Path(folder, PREPARATION), Path(folder, NETWORK)
        description = parse_record(Description.FORMAT.read_bytes(path), Description, str(path))
        super().__init__(description)
        try:
            self.session = open_session(network, providers)
        except Exception as error:  # ONNX Runtime's errors have no base of their own.
            raise InputError(f"{network}: cannot be loaded ({error}). Copy it again") from None
        metadata = self.session.get_modelmeta().custom_metadata_map
        if metadata.get(WEIGHTS_KEY) != description.weights_sha256:
            raise InputError(f"{path}: belongs to another {NETWORK}. Copy the whole folder again")

    def _logits(self, images: Sequence[Floats]) -> Floats:
        logits: Floats = self.session.run([OUTPUT], {INPUT: np.stack(images)})[0]
        return logits

    def _blended(self, image: Floats) -> Floats:
        """Return the logits of an image of any size, from overlapping windows."""
        shape, window = image.shape[1:], self.image_size
        boxes = list(product(*map(spans, shape, window, (slice(0, size) for size in shape))))
        weights, totals = gaussian(window), np.zeros(shape, np.float32)
        sums = np.zeros((len(self.outputs), *shape), np.float32)
        at_once = max(1, _VALUES_A_BATCH // (len(image) * math.prod(window)))
        for batch in (boxes[first : first + at_once] for first in range(0, len(boxes), at_once)):
            outputs = self._logits([image[:, *box] for box in batch])
            for box, logits in zip(batch, outputs, strict=True):
                sums[:, *box] += logits * weights
                totals[box] += weights
        sums /= totals
        return sums

    def _activated(self, logits: Floats) -> Floats:
        chances = special.softmax(logits, 0) if self.outputs.exclusive else special.expit(logits)
        return np.asarray(chances, np.float32)

    def _masks(self, prepared: Prepared) -> Iterator[NDArray[np.uint8]]:
        holds = [[name in own for own in self.outputs.members] for name in self.classes]
        for sample, grid in prepared:
            scores = self._activated(self._blended(sample.image))
            if not self.outputs.exclusive:
                scores = np.tensordot(np.array(holds, np.float32), scores - 0.5, axes=1)
            yield restore(scores, grid)

    def _probabilities(self, image: Floats) -> Floats:
        return self._activated(self._logits([image])[0])

    def _decide(self, probabilities: Floats) -> NDArray[np.uint8]:
        exclusive = self.outputs.exclusive
        return np.asarray(probabilities.argmax() if exclusive else probabilities > 0.5, np.uint8)


def main(folder: Path, argv: Sequence[str] | None = None) -> int:
    """The command line of the folder's `predict.py`. Returns 0 when done, and 2 on bad input."""
    parser = argparse.ArgumentParser(description="Write a result for each image, under its name.")
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="a file, a DICOM series or a folder")
    add("--out", required=True, metavar="DIR", help="where results go")
    add("--overwrite", action="store_true", help="replace results that exist")
    add("--dicom", choices=("seg", "capture"), help="what a DICOM image's mask is written as")
    args = parser.parse_args(argv)
    try:
        written = OnnxModel(folder).predict_files(
            args.images, args.out, overwrite=args.overwrite, dicom=args.dicom
        )
    except InputError as error:
        print(visible(str(error)), file=sys.stderr)
        return 2
    print(f"Wrote {len(written)} result{'s' * (len(written) != 1)} to {args.out}")
    return 0
