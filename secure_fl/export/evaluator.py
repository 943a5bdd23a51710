"""What an exported MONAI bundle runs. Bundles name this module, so it must not move."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secure_fl.export.predict import Model
from secure_fl.models.inference import Inferer


@dataclass(frozen=True, eq=False, repr=False)
class Evaluator:
    """Writes what `secure-fl predict` would."""

    model: Model
    network: nn.Module
    """The model's own, on the bundle's device."""
    checkpoint: str
    dataset: Any
    """Its `data` lists files or folders, as paths or as `{"image": path}`."""
    inferer: Inferer
    output_dir: str

    def run(self) -> list[Path]:
        self.network.load_state_dict(torch.load(self.checkpoint, "cpu", weights_only=True))
        images = [
            item["image"] if isinstance(item, Mapping) else item for item in self.dataset.data
        ]
        return self.model.run_by(self.inferer).predict_files(images, self.output_dir)
