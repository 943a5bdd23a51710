"""Starting a study from a model that an earlier one exported."""

import json

from safetensors.torch import load_file

from secure_fl.config.exported import Exported, outside_code
from secure_fl.config.model import BUNDLE
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.encoders import with_our_names
from secure_fl.models.network import Network
from secure_fl.models.weights import fill


def as_exported(config: StudyConfig, start: Exported) -> StudyConfig:
    """Return the study with the `model` section that builds the exported architecture."""
    if start.model.backbone == BUNDLE and (code := outside_code(start.model, start.network)):
        raise ConfigError(
            f"model.weights: {start.folder} would run the code {code!r}, which the study does not "
            "name. Start from the original bundle, with that name in `model.backbone`"
        )
    own = config.model.model_dump(mode="json")
    for key, value in start.architecture.items():
        if own[key] != value:
            raise ConfigError(
                f"model.{key}: is {json.dumps(own[key])}, but the model in `weights` was built "
                f"with {json.dumps(value)}. Write that"
            )
    before, now = start.recipe.get("channel_names"), config.channel_names
    if before and now and tuple(before) != now:
        raise ConfigError(
            f"channel_names: the model in `weights` takes {', '.join(before)}. List them so"
        )
    model = config.model.model_copy(update={"weights": start.model.weights})
    return config.model_copy(update={"model": model})


def load_exported(network: Network, config: StudyConfig, start: Exported, *, all_: bool) -> None:
    """Load its weights, or without `all_` only the frozen ones. Other classes get a new head."""
    tensors, trainable = load_file(start.weights()), network.trainable()
    if config.model.backbone == "dinov2":
        tensors = with_our_names(tensors)
    fresh = set() if all_ else set(trainable)
    if not _same_outputs(config, start):
        head = {id(parameter) for layer in network.by_class() for parameter in layer.parameters()}
        fresh |= {name for name, parameter in trainable.items() if id(parameter) in head}
    kept = {name: tensor for name, tensor in tensors.items() if name not in fresh}
    remedy = "Use the `task`, `channels` and number of axes that it was trained with"
    fill(network, kept, str(start.folder), remedy, optional=fresh)


def _same_outputs(config: StudyConfig, start: Exported) -> bool:
    now = config.model_dump(mode="json", include={"task", "classes", "regions"})
    # As text, since the order of the regions is that of the outputs.
    return all(json.dumps(start.recipe.get(key)) == json.dumps(now[key]) for key in now)
