"""From the `model` section to a network."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from secure_fl.config.exported import read_exported
from secure_fl.config.history import history_by_name
from secure_fl.config.model import BACKBONES
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError, InputError
from secure_fl.models.blend import BLENDED, Blend, second_of
from secure_fl.models.devices import copied_to
from secure_fl.models.network import Network
from secure_fl.models.partition import partition
from secure_fl.models.portable import PortableDraws
from secure_fl.models.size import within_memory
from secure_fl.models.warm_start import as_exported, load_exported

# Layers draw their initial weights from torch's one global generator.
_generator = threading.RLock()


def build_network(
    config: StudyConfig, seed: int | None = None, device: torch.device | str = "cpu"
) -> Network:
    """The study's initial model, or with `seed` another draw of its trainable weights.

    Frozen weights are loaded once a process and shared between networks: never write to them,
    and never move the network with `to`.
    """
    drawn = config.seed if seed is None else seed
    if start := read_exported(config.model.weights):
        config = as_exported(config, start)
        network = _seeded(config, drawn, start.network)
        load_exported(network, config, start, all_=drawn == config.seed)
        network.built_as, network.history = config.model, start.history
    else:
        network = _seeded(config, drawn, None)
        network.history = history_by_name(config.model)
    _require_no_local_statistics(network, config)
    shares = config.model.backbone in BACKBONES
    return copied_to(network, torch.device(device)) if shares else network.to(device)


def _require_no_local_statistics(network: Network, config: StudyConfig) -> None:
    """Refuse a BatchNorm that learns, if some model is made from the sums alone."""
    if not (config.rounds and (config.testers or config.global_model)):
        return
    user = "a `test_only` site" if config.testers else "the global model"
    for name, layer in network.named_modules():
        own = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
        if getattr(layer, "track_running_stats", False) and (any(own) or not own):
            raise ConfigError(
                f"model: {name.removeprefix('module.')} learns statistics that stay at each site, "
                f"so {user} would have none. Freeze it with `model.frozen`, or use group or "
                "instance norm"
            )


def describe_network(network: Network) -> dict[str, Any]:
    """What `restore_network` needs besides the configuration and the weights. Fit for JSON."""
    return dict(getattr(network, "architecture", {}))


def restore_network(
    config: StudyConfig, description: Mapping[str, Any], state: Mapping[str, Tensor] | None
) -> Network:
    """Build a saved network, with `state` if given. Downloads nothing, and shares no weights."""
    network = _seeded(config, config.seed, description)
    try:
        if state is not None:
            network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The saved weights do not fit {config.model.backbone}: {str(error)[:300]}. Use the "
            "model's code and library versions as they were when it was exported"
        ) from None
    return network.eval()


def _seeded(config: StudyConfig, seed: int, description: Mapping[str, Any] | None) -> Network:
    with _generator, torch.random.fork_rng(devices=[]), within_memory(), PortableDraws():
        torch.default_generator.manual_seed(seed)
        if description and BLENDED in description:
            network = _blend(config, description)
        elif config.model.backbone not in BACKBONES:
            from secure_fl.models.own import build_own

            network = build_own(config, description)
        else:
            network = _built_in(config, description)
            network.kept_local = partition(network, config)
    network.input_shape = (config.input_channels, *config.image_size)
    return network


def _blend(config: StudyConfig, description: Mapping[str, Any]) -> Network:
    model, second = second_of(description)
    first = {key: value for key, value in description.items() if key != BLENDED}
    # Patterns for parameters name those of the whole blend.
    whole = config.model.model_copy(update={"frozen": (), "local": (), "shared": None})
    own, private = (
        _seeded(config.model_copy(update={"model": section}), config.seed, described)
        for section, described in ((whole, first), (model, second))
    )
    network = Blend(own, private, model, share=0.5)
    network.kept_local = partition(network, config)
    return network


def _probe(config: StudyConfig, description: Mapping[str, Any] | None) -> Network:
    from secure_fl.models.probe import build_probe
    from secure_fl.models.probe_decoder import WITH_DECODER, DecodedProbe

    probe = build_probe(config, description)
    probe.input_shape = (config.input_channels, *config.image_size)
    decoded = WITH_DECODER in (description or {})
    return DecodedProbe(probe, config.outputs) if decoded else probe


def _built_in(config: StudyConfig, description: Mapping[str, Any] | None) -> Network:
    # Imported here because each backbone's library takes seconds to load.
    if config.model.backbone == "resnet18":
        from secure_fl.models.resnet import build_resnet18

        return build_resnet18(config, pretrained=description is None)
    if config.model.backbone in ("dinov2", "sam"):
        from secure_fl.models.transformer import build_transformer

        return build_transformer(config, description)
    if config.model.backbone == "probe":
        return _probe(config, description)
    if config.model.backbone == "dynunet":
        from secure_fl.models.dynunet import build_dynunet

        return build_dynunet(config, description)
    if config.model.weights is not None:
        from secure_fl.models.pretrained import build_pretrained

        return build_pretrained(config, pretrained=description is None)
    from secure_fl.models.from_scratch import build_from_scratch

    return build_from_scratch(config)
