"""The files that make an exported model's folder a MONAI bundle."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from secure_fl.data.prepare.pipeline import Recipe
from secure_fl.export.carried import SCRIPTS, WITH_TORCH, carry, libraries
from secure_fl.export.description import Description
from secure_fl.export.model_files import plain_state
from secure_fl.models.network import Network
from secure_fl.models.window_layout import OVERLAP

_SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)

# The bundle carries the code that reads and writes files, since MONAI's own transforms would see
# some files transposed or inverted, and not as the model saw them in training.
_INFERENCE = {
    "imports": [
        "$from importlib.util import find_spec",
        "$import os",
        "$import pkgutil",
        "$import sys",
        "$import torch",
    ],
    "bundle_root": ".",
    "trust_code": False,
    "dataset_dir": "images",
    "output_dir": "predictions",
    "datalist": "$[@dataset_dir]",
    "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
    "archive": f"$os.path.abspath(@bundle_root + '/{SCRIPTS}/' + @package + '.zip')",
    "found": "$(os.path.isfile(@archive) and sys.path.append(@archive)) or find_spec(@package)",
    # `monai.bundle.load` does not say where the bundle lies, so it may need an installed secure-fl.
    "code": "$(@package if @found else 'secure_fl') + '.export'",
    "model_class": "$pkgutil.resolve_name(@code + '.predict:Model')",
    "model": "$@model_class.for_bundle(@description, trust_code=@trust_code)",
    "network_def": "$@model.network",
    "network": "$@network_def.to(@device)",
    "checkpoint": "$@bundle_root + '/models/model.pt'",
    "dataset": {"_target_": "Dataset", "data": "@datalist"},
    "evaluator": {
        "_target_": "$pkgutil.resolve_name(@code + '.evaluator:Evaluator')",
        "model": "@model",
        "network": "@network",
        "checkpoint": "@checkpoint",
        "dataset": "@dataset",
        "inferer": "@inferer",
        "output_dir": "@output_dir",
    },
    "run": ["$@evaluator.run()"],
}

# MONAI runs text that begins with `$`, and looks up what follows `@` or `%`.
_LIVE = re.compile(r"^(?=[$@%])|(?<=[@%])(?=#|::)")
_AS_JSON_ESCAPES = {ord(sign): f"\\u{ord(sign):04x}" for sign in "$@%"}


def _as_text(name: str) -> str:
    return _LIVE.sub(" ", name)


def _inferer(recipe: Recipe) -> dict[str, Any]:
    if not recipe.preprocessing.patches:
        return {"_target_": "SimpleInferer"}
    return {
        "_target_": "SlidingWindowInferer",
        "roi_size": list(recipe.image_size),
        "overlap": OVERLAP,
        "mode": "gaussian",
    }


def _tensor(
    kind: str, form: str, names: list[str], shape: list[int], patch: bool
) -> dict[str, Any]:
    return {
        "type": kind,
        "format": form,
        "modality": "n/a",
        "num_channels": len(names),
        "spatial_shape": shape,
        "dtype": "float32",
        "value_range": [0, 1] if kind == "image" else [],
        "is_patch_data": patch,
        "channel_def": {str(index): _as_text(name) for index, name in enumerate(names)},
    }


def _metadata(description: Description) -> dict[str, Any]:
    recipe = description.recipe
    size, patch = list(recipe.image_size), recipe.preprocessing.patches
    channels = [f"channel {index}" for index in range(recipe.channels)]
    if recipe.channel_names:
        channels = list(recipe.channel_names) * (recipe.channels // len(recipe.channel_names))
    names, output_size = (
        list(recipe.outputs.names),
        list(recipe.outputs.shape(recipe.image_size)[1:]),
    )
    # The bundle specification's words for outputs that exclude each other, and that do not.
    form = "labels" if recipe.outputs.exclusive else "classes"
    return {
        "schema": _SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": "exported by secure-fl"},
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        "required_packages_version": libraries(WITH_TORCH),
        "name": f"secure-fl model of {description.site}",
        "task": f"{recipe.dims}D {recipe.task}",
        "description": _as_text(f"Finds: {', '.join(names)}. README.md is the model card."),
        "authors": description.site,
        "copyright": f"The site {description.site}. LICENSE gives the terms.",
        "intended_use": "Research. Not a medical device.",
        "network_data_format": {
            "inputs": {"image": _tensor("image", "magnitude", channels, size, patch)},
            "outputs": {"pred": _tensor("logits", form, names, output_size, patch)},
        },
    }


def write_bundle(network: Network, description: Description, folder: Path) -> None:
    for name in ("configs", "models"):
        (folder / name).mkdir()
    text = description.model_dump_json().translate(_AS_JSON_ESCAPES)
    inference = {
        **_INFERENCE,
        "package": carry(WITH_TORCH, description, folder),
        "inferer": _inferer(description.recipe),
        "description": text,
    }
    for name, content in (("metadata", _metadata(description)), ("inference", inference)):
        (folder / "configs" / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    # MONAI asks for torch's format. The file holds only tensors.
    with (folder / "models" / "model.pt").open("wb") as file:
        torch.save(plain_state(network), file)
