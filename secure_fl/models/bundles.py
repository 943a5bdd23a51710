"""The network of a MONAI bundle. Its configuration is read as data: no expression in it is run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import monai
import yaml
from torch import nn

from secure_fl.config.study import StudyConfig
from secure_fl.config.trust import needs_trust
from secure_fl.errors import ConfigError
from secure_fl.models.factory import taken_by

_CONFIGS = [f"{n}.{kind}" for n in ("inference", "train") for kind in ("json", "yaml", "yml")]
_CLASS_COUNTS = ("out_channels", "num_classes")
_DEEPEST = 20
_OTHERWISE = "Name its network in `model.backbone` and `model.arguments`; keep `model.weights`"


def read_architecture(config: StudyConfig) -> dict[str, Any]:
    """The class and arguments of the bundle's network, with as many outputs as the study has."""
    path, content = _read(Path(config.model.weights or "").expanduser())
    definition = content.get("network_def", content.get("network"))
    if not isinstance(definition, dict) or not isinstance(definition.get("_target_"), str):
        raise ConfigError(f"model.weights: {path} defines no `network_def`. {_OTHERWISE}")
    network = _network_class(definition["_target_"])
    given = taken_by(network, dict.fromkeys(_CLASS_COUNTS, len(config.outputs)))
    # The bundle's weights are loaded anyway, and a site must download nothing unasked.
    given |= config.model.arguments | taken_by(network, {"pretrained": False})
    arguments = {
        key: _resolved(value, content, f"model.weights: {path}: `{key}`", 0)
        for key, value in definition.items()
        if not key.startswith("_") and key not in given
    }
    if needs_trust(name := f"monai.networks.nets:{network.__name__}", arguments | given):
        raise ConfigError(f"model.weights: {name} may run code from outside MONAI. {_OTHERWISE}")
    _check_input(arguments | given, config)
    return {"network": network.__name__, "arguments": arguments | given}


def build_architecture(architecture: Mapping[str, Any]) -> nn.Module:
    network = _network_class(str(architecture.get("network")))
    try:
        return network(**architecture["arguments"])
    except Exception as error:
        raise ConfigError(
            f"model.weights: MONAI cannot build the bundle's {network.__name__} "
            f"({type(error).__name__}: {error}). Correct its arguments in `model.arguments`"
        ) from error


def _read(folder: Path) -> tuple[Path, dict[str, Any]]:
    path = next((p for name in _CONFIGS if (p := folder / "configs" / name).is_file()), None)
    if path is None:
        raise ConfigError(
            f"model.weights: {folder} is not a MONAI bundle. Name the unpacked folder that holds "
            "configs/inference.json and models/model.pt"
        )
    try:
        content = monai.bundle.ConfigParser.load_config_file(path)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(
            f"model.weights: {path} cannot be read ({error}). Copy it again"
        ) from None
    return path, content if isinstance(content, dict) else {}


def _network_class(target: str) -> type[nn.Module]:
    """Only MONAI's own networks, so that a bundle brings no code that a policy has not listed."""
    module, _, name = target.rpartition(".")
    found = getattr(monai.networks.nets, name, None)
    monais = not module or module.startswith("monai.networks.nets")
    if not (monais and isinstance(found, type) and issubclass(found, nn.Module)):
        raise ConfigError(
            f"model.weights: the bundle's network, {target}, is not one of MONAI's. {_OTHERWISE}"
        )
    return found


def _resolved(value: Any, content: Mapping[str, Any], place: str, depth: int) -> Any:
    """`value` with each `@reference` replaced by what it names."""
    if isinstance(value, list) and depth < _DEEPEST:
        return [_resolved(item, content, place, depth + 1) for item in value]
    if isinstance(value, dict) and "_target_" not in value and depth < _DEEPEST:
        return {key: _resolved(item, content, place, depth + 1) for key, item in value.items()}
    if not isinstance(value, list | dict) and not str(value).startswith(("@", "$", "%")):
        return value
    if isinstance(value, str) and value.startswith("@") and depth < _DEEPEST:
        found: Any = content
        try:
            for key in re.split("#|::", value[1:]):
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            pass
        else:
            return _resolved(found, content, place, depth + 1)
    raise ConfigError(
        f"{place} is not a plain value, and a bundle's code is never run. Give the value in "
        "`model.arguments`"
    )


def _check_input(arguments: Mapping[str, Any], config: StudyConfig) -> None:
    needs = (
        ("spatial_dims", len(config.image_size), "Give `image_size` that many axes"),
        ("in_channels", config.input_channels, "Set `channels` to that"),
    )
    for key, ours, remedy in needs:
        if arguments.get(key, ours) != ours:
            raise ConfigError(
                f"model.weights: the bundle's network has `{key}: {arguments[key]}`, but the "
                f"study's images have {ours}. {remedy}"
            )
