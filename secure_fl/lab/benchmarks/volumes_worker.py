"""The measurements of `volumes`. Times are CPU seconds, without imports."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage  # noqa: F401  Imported before the clock starts, as MONAI is.

from secure_fl.data.site import read_site
from secure_fl.lab.benchmarks.ct import SPACING_MM, WINDOW, ct_study
from secure_fl.memory import peak_memory

_CROPS = 8


def start(data: str, classes: int) -> dict[str, float]:
    """Load a site. Its memory is taken after a few crops of every volume."""
    config = ct_study(Path(data), classes, SPACING_MM)
    began = time.process_time()
    samples = read_site(config, config.sites[0]).train.samples
    seconds, rng = time.process_time() - began, np.random.default_rng(0)
    for sample in [*samples] * _CROPS:
        centre = sample.foreground_at(int(rng.integers(sample.foreground)))
        window = tuple(slice(max(0, at - 48), at + 48) for at in centre)
        sample.read(window), sample.label[window].copy()
    return {"seconds": seconds, "peak_bytes": peak_memory()}


def with_monai(data: str) -> dict[str, float]:
    """Read each volume and its mask through nibabel, and resample them."""
    import monai

    keys, transforms = ("images", "labels"), monai.transforms
    load = transforms.LoadImaged(keys, reader="NibabelReader", ensure_channel_first=True)
    resample = transforms.Spacingd(keys, [SPACING_MM] * 3, mode=("bilinear", "nearest"))
    began = time.process_time()
    for image in Path(data, "images").iterdir():
        resample(load({key: Path(data, key, image.name) for key in keys}))
    return {"seconds": time.process_time() - began}


def _export(data: Path, classes: int) -> Path:
    """Export a network of one layer, which reads each voxel's class from its brightness."""
    import torch

    from secure_fl.export.model_files import write_model
    from secure_fl.models.build import build_network

    model = {"backbone": "torch.nn:Conv3d", "arguments": {"kernel_size": 1}}
    config = ct_study(data, classes, None, model=model)
    # Building tries a training step, whose memory is not what is measured here.
    network = build_network(config.model_copy(update={"image_size": (8, 8, 8)}))
    low, high = WINDOW
    weight, bias = network.head.parameters()
    # Apart from a term that all classes share, the logit of class k is -4 (HU - k)^2.
    level = torch.arange(classes, dtype=torch.float32)
    weight.data = (8 * level * (high - low)).view_as(weight)
    bias.data = 8 * level * low - 4 * level**2
    (folder := data.with_name("model")).mkdir()
    write_model(network, config, folder, config.sites[0])
    return folder


def predict(data: str, classes: int) -> dict[str, float]:
    """Predict as `secure-fl predict` does, and score the result as a site's test does."""
    from secure_fl.data.formats.files import read_scan
    from secure_fl.data.samples import Grid, Origin
    from secure_fl.evaluation.masks import MaskPair, score_patient
    from secure_fl.export.predict import load_model
    from secure_fl.tasks.segmentation import Segmentation

    model = load_model(_export(Path(data), classes), "cpu", trust_code=True)
    began = time.process_time()
    (written,) = model.predict_files([Path(data, "images")], Path(data).with_name("out"))
    predicted = time.process_time()
    ours, truth = (read_scan(path, 3) for path in (written, Path(data, "labels", written.name)))
    score = score_patient(
        [Origin("", "", Grid(truth.shape, truth.shape, truth.spacing), None)],
        [MaskPair(ours.array[0], truth.array[0], truth.spacing or ())],
        Segmentation(ct_study(Path(data), classes, None)).structures,
    )
    return {
        "predict_seconds": predicted - began,
        "score_seconds": time.process_time() - predicted,
        "dice": float(np.mean(score.dice)),
        "peak_bytes": peak_memory(),
    }


MEASUREMENTS: dict[str, Callable[..., dict[str, float]]] = {
    "start": start,
    "with_monai": with_monai,
    "predict": predict,
}

if __name__ == "__main__":
    print(json.dumps(MEASUREMENTS[sys.argv[1]](*json.loads(sys.argv[2]))))
