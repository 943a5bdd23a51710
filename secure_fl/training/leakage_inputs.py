"""What a run keeps at a site so that leakage can be measured afterwards."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.errors import InputError
from secure_fl.files.arrays import read_arrays, write_arrays
from secure_fl.files.versions import Format
from secure_fl.update import Source, Vector

INPUTS_FILE = "leakage-inputs.safetensors"

_OWN, _SEEN = "own/", "seen"


class NotMeasurable(InputError):
    """Leakage cannot be measured from what is here. The message names no patient or image."""


_FORMAT = Format(error=NotMeasurable)


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    own: dict[str, torch.Tensor]
    """The trainable parameters and changing buffers of the site's final model."""
    seen: Vector | None
    split: str


def peers_saw(
    config: StudyConfig,
    site: SiteConfig,
    earlier: Vector | None,
    upload: Vector,
    sent: NDArray[np.bool_] | slice,
    sources: Sequence[Source],
) -> Vector | None:
    """Return the mean of the site's cohort, itself included, as peers last saw each weight.

    `upload` and `sources` are this round's, and cover the weights marked in `sent`.
    """
    index, members = next((i, m) for i, m in enumerate(config.cohort_members) if site.name in m)
    mates = next((source for source in sources if source.cohort == index), None)
    if (
        not config.merge_rule.uploads
        or len(config.sites) == 1
        or (mates is None and len(members) > 1)
    ):
        return earlier
    mean = upload.copy()
    if mates:
        np.multiply(mates.mean.weights, mates.sites, out=mean)
        mean += upload
        mean /= mates.sites + 1
    if isinstance(sent, slice):
        return mean
    seen = np.zeros(len(sent), np.float32) if earlier is None else earlier.copy()
    seen[sent] = mean
    return seen


def keep_for_leakage(
    folder: Path, own: Mapping[str, torch.Tensor], seen: Vector | None, data: SiteData
) -> None:
    arrays = {_OWN + name: tensor.detach().cpu().numpy() for name, tensor in own.items()}
    if seen is not None:
        arrays[_SEEN] = seen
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
    seen = arrays.pop(_SEEN, None)
    own = {name.removeprefix(_OWN): torch.as_tensor(array) for name, array in arrays.items()}
    return Inputs(own, seen, split)


def split_digest(data: SiteData) -> str:
    """Changes if a patient joins, leaves or changes sides, which would falsify the attack."""
    splits = [
        [split.patients, [origin.patient for origin in split.origins] if data.identified else []]
        for split in (data.train, data.val, data.test)
    ]
    return hashlib.sha256(json.dumps(splits, default=int).encode()).hexdigest()
