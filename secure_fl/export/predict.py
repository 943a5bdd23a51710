"""Using an exported model. Needs neither Ray nor TenSEAL."""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.errors import InputError
from secure_fl.export.description import Description
from secure_fl.export.model_files import (
    bare_network,
    parse_description,
    read_description,
    read_network,
)
from secure_fl.export.predictor import Predictor, Prepared, StrPath
from secure_fl.models.devices import gpu_fault
from secure_fl.models.inference import Inferer
from secure_fl.tasks.base import Floats
from secure_fl.tasks.segmentation import MaskTask
from secure_fl.tasks.table import task_of
from secure_fl.tasks.whole_masks import predict_masks


class Model(Predictor):
    """A site's exported model, with its preprocessing. `load_model` makes one."""

    def __init__(self, network: torch.nn.Module, description: Description) -> None:
        super().__init__(description)
        self.network = network
        """Takes a batch of `preprocess`'s images of `image_size`, and gives logits."""
        self._inferer: Inferer | None = None
        self._task = task_of(description.as_study())

    @classmethod
    def for_bundle(cls, description: str, trust_code: bool = False) -> Self:
        """Called by a MONAI bundle's configuration, which goes on to load the weights."""
        parsed = parse_description(description, "configs/inference.json", trust_code)
        return cls(bare_network(parsed), parsed)

    def run_by(self, inferer: Inferer) -> Self:
        """The same model, run through one of MONAI's inferers. A bundle calls this too."""
        other = copy.copy(self)
        other._inferer = inferer
        return other

    def _masks(self, prepared: Prepared) -> Iterator[NDArray[np.uint8]]:
        return predict_masks(cast(MaskTask, self._task), self.network, prepared, self._inferer)

    def _probabilities(self, image: Floats) -> Floats:
        return next(self._task.probabilities(self.network, [image], self._inferer))

    def _decide(self, probabilities: Floats) -> NDArray[np.uint8]:
        return self._task.decide(probabilities)


def _device(name: str) -> torch.device:
    if name == "auto":
        if fault := gpu_fault():
            warnings.warn(f"device: predicting on the CPU, since {fault}", stacklevel=3)
        return torch.device("cuda" if torch.cuda.is_available() and not fault else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"device: {name!r} is not available here. Use `cpu` or `auto`") from None


def load_model(folder: StrPath, device: str = "auto", *, trust_code: bool = False) -> Model:
    """Load an exported model. If it names code outside secure-fl and MONAI, pass `trust_code`."""
    description, chosen = read_description(Path(folder), trust_code), _device(device)
    return Model(read_network(Path(folder), description).to(chosen), description)
