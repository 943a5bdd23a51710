"""A site's final weights, kept so that their leakage can be measured afterwards."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError

from secure_fl.data.samples import SiteData
from secure_fl.errors import InputError
from secure_fl.files.arrays import read_arrays, write_arrays
from secure_fl.files.versions import Format

INPUTS_FILE = "leakage-inputs.safetensors"

_OWN = "own/"


class NotMeasurable(InputError):
    """Leakage cannot be measured from what is here. The message names no patient or image."""


_FORMAT = Format(error=NotMeasurable)


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    own: dict[str, torch.Tensor]
    """The trainable parameters and changing buffers of the site's final model."""
    split: str


def keep_for_leakage(folder: Path, own: Mapping[str, torch.Tensor], data: SiteData) -> None:
    arrays = {_OWN + name: tensor.detach().cpu().numpy() for name, tensor in own.items()}
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {"version": str(_FORMAT.version), "split": split_digest(data)}
    write_arrays(folder / INPUTS_FILE, arrays, metadata)


def read_inputs(folder: Path) -> Inputs:
    path = folder / INPUTS_FILE
    if not path.exists():
        raise NotMeasurable(f"{INPUTS_FILE} is missing: the site has not finished. Resume the run")
    try:
        arrays, metadata = read_arrays(path)
        version, split = int(metadata["version"]), metadata["split"]
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        raise _FORMAT.damaged(INPUTS_FILE, "it is not a safetensors file of ours") from None
    _FORMAT.check(version, INPUTS_FILE)
    own = (name for name in arrays if name.startswith(_OWN))
    return Inputs({name.removeprefix(_OWN): torch.as_tensor(arrays[name]) for name in own}, split)


def split_digest(data: SiteData) -> str:
    """Changes if a patient joins, leaves or changes sides, which would falsify the attack."""
    splits = [
        [split.patients, [origin.patient for origin in split.origins] if data.identified else []]
        for split in (data.train, data.val, data.test)
    ]
    return hashlib.sha256(json.dumps(splits, default=int).encode()).hexdigest()
