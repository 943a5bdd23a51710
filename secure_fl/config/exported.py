"""An exported model as a study's `model.weights`: it brings its own architecture."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fl.config.history import History, history_by_name
from secure_fl.config.model import BUNDLE, ModelConfig
from secure_fl.config.study import StudyConfig
from secure_fl.config.trust import needs_trust
from secure_fl.errors import ConfigError, InputError
from secure_fl.files.hashes import file_sha256
from secure_fl.files.versions import Fields, Format

DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


def _in_full(fields: Fields) -> Fields:
    """Write out what formats 1 and 2 left to their release and its defaults. Never change this."""
    first = fields["written_by"] == "0.1.0"
    recipe: Fields = {"regions": None, "channel_names": None, **fields["recipe"]}
    implied = {"slices": "auto", "bits": 32, "dicom_padding": "kept" if first else "ignored"}
    implied |= {"dicom_units": "stored", "volume_axes": "patient", "neighbours": False}
    recipe["preprocessing"] = implied | recipe["preprocessing"]
    model = {"encoder": "frozen", **fields["model"]}
    if model["backbone"] in ("resnet18", "dinov2", "sam") and recipe["task"] == "segmentation":
        model["decoder"] = model["decoder"] or "pyramid"
    return {
        "site_channels": [],
        "units": [],
        "unnamed_channels": "alphabetical" if first else "refused",
        "dicom_output": "capture",
        **fields,
        "recipe": recipe,
        "model": model,
        "history": {"origin": "unknown", "studies": []},
    }


FORMAT = Format(3, {2: _in_full}, error=InputError, remedy="Copy the model again")

# A new study chooses these for itself. Every other model setting shapes the network.
_FREE = {"weights", "frozen", "local", "shared"}


def outside_code(model: ModelConfig, network: Mapping[str, Any]) -> str | None:
    """Return the code that building this model would run, if that needs the user's trust."""
    name = model.backbone
    arguments: object = model.arguments
    if name == BUNDLE:
        name, arguments = f"monai.networks.nets:{network.get('network')}", network.get("arguments")
    return name if needs_trust(name, arguments if isinstance(arguments, dict) else {}) else None


@dataclass(frozen=True)
class Exported:
    """What a new study needs of an exported model's description."""

    folder: Path
    model: ModelConfig
    recipe: dict[str, Any]
    network: dict[str, Any]
    sha256: str
    history: History

    @property
    def architecture(self) -> dict[str, Any]:
        """The `model` settings that a study must share with it."""
        return self.model.model_dump(mode="json", exclude=_FREE)

    def completing(self, stated: dict[str, Any]) -> dict[str, Any]:
        """Fill in a study's `model` section. Code comes only from the study, never from a model."""
        unstated = "backbone" not in stated or (self.model.arguments and "arguments" not in stated)
        if unstated and (code := outside_code(self.model, self.network)):
            named = self.model.model_dump_json(include={"backbone", "arguments"})
            raise ConfigError(
                f"model.weights: {self.folder} would run the code {code!r}, which the study does "
                f"not name. If you trust whoever made this folder, add {named} to `model`"
            )
        return self.architecture | stated

    def weights(self) -> Path:
        with _as_setting():
            return weights_file(self.folder, self.sha256)


def read_exported(weights: object) -> Exported | None:
    """Return the description in the folder that `weights` names; None if it is no such folder."""
    if not isinstance(weights, str) or not (path := Path(weights, DESCRIPTION)).is_file():
        return None
    with _as_setting():
        content = FORMAT.read_bytes(path)
        if _is_another_programs(content):
            return None
        fields = FORMAT.upgrade(FORMAT.parse(content, path), path)
        try:
            model = ModelConfig.model_validate(fields["model"])
            recipe, network = dict(fields["recipe"]), dict(fields["network"])
            history = History.model_validate(fields["history"])
            return Exported(path.parent, model, recipe, network, fields["weights_sha256"], history)
        except (ValueError, KeyError, TypeError):
            raise FORMAT.damaged(path, "it does not describe a model") from None


def start_warnings(config: StudyConfig) -> list[str]:
    """Say what a study's epsilon, if it has one, leaves out because of the model it starts from."""
    if not any(map(config.dp_at, config.site_names)):
        return []
    start = read_exported(config.model.weights)
    text = (start.history if start else history_by_name(config.model)).not_covered
    return [text] if text else []


def rounds_warnings(folder: Path) -> list[str]:
    """Say if the model in `folder` rests on wrong labels, ended early or is untrained."""
    model = read_exported(str(folder))
    studies = model.history.studies[-1:] if model else ()
    return [text for study in studies for text in study.warnings]


def _is_another_programs(content: bytes) -> bool:
    """Other tools write a `model.json` too."""
    with suppress(ValueError, TypeError):
        return not {"weights_sha256", "written_by"} & set(json.loads(content))
    return False


def weights_file(folder: Path, sha256: str) -> Path:
    """Return an exported model's weights, once they are seen to be those that it describes."""
    path = folder / WEIGHTS
    if path.is_file() and file_sha256(path) == sha256:
        return path
    raise InputError(f"{path}: is missing, damaged or from another model. Copy the model again")


@contextmanager
def _as_setting() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ConfigError(f"model.weights: {error}") from None
