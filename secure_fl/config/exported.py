"""An exported model as a study's `model.weights`: it brings its own architecture."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fl.config.model import ModelConfig
from secure_fl.errors import ConfigError

DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"

# A new study chooses these for itself. Every other model setting shapes the network.
_FREE = {"weights", "frozen", "local", "shared"}


@dataclass(frozen=True)
class Exported:
    """What a new study needs of an exported model's description."""

    folder: Path
    model: ModelConfig
    recipe: dict[str, Any]
    network: dict[str, Any]
    sha256: str

    @property
    def architecture(self) -> dict[str, Any]:
        """The `model` settings that a study must share with it."""
        settings = self.model.model_dump(mode="json", exclude=_FREE)
        if self.model.has_decoder and self.recipe.get("task") == "segmentation":
            # Left open, a study with DP would choose another.
            settings["decoder"] = self.model.decoder or "pyramid"
        return settings


def read_exported(weights: object) -> Exported | None:
    """Return the description in the folder that `weights` names; None if it is no such folder."""
    if not isinstance(weights, str) or not (path := Path(weights, DESCRIPTION)).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if "weights_sha256" not in fields:
            return None
        model = ModelConfig.model_validate(fields["model"])
        recipe, network = dict(fields["recipe"]), dict(fields["network"])
        return Exported(path.parent, model, recipe, network, fields["weights_sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"model.weights: {path} is damaged, or from a newer release. Copy the model again, "
            "or upgrade secure-fl"
        ) from None
