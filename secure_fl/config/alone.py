"""A study under DP as one of its sites would train it alone, and without noise."""

from typing import Any

from secure_fl.config.exported import read_exported
from secure_fl.config.probe import FOR_TRAINING, VIEWS
from secure_fl.config.study import SiteConfig, StudyConfig

_KEPT = {"task", "classes", "regions", "image_size", "channels", "channel_names"}
_KEPT |= {"preprocessing", "evaluation", "rounds", "seed", "quantisation", "rehearsal"}


def without_dp(config: StudyConfig, site: SiteConfig) -> StudyConfig:
    """It has the defaults of a study without DP, and takes the images that `config` prepares.

    Stored settings no longer show what was stated, so one at its default under DP counts as not.
    """
    model = config.model.model_dump(exclude_defaults=not read_exported(config.model.weights))
    training = config.training.model_dump(exclude_defaults=True)
    if config.model.backbone == "probe":
        model = {"backbone": _usual_backbone(config)}
        augmentation = _other_than(VIEWS, training.get("augmentation", {}))
        training = _other_than(FOR_TRAINING, training) | {"augmentation": augmentation}
    alone = {
        "model": model,
        "training": training,
        "sites": [site.model_copy(update={"dp": None, "fault": None})],
        "merge": "none",
        "allow_peer_visibility": True,
    }
    return StudyConfig.model_validate(config.model_dump(include=_KEPT) | alone)


def _usual_backbone(config: StudyConfig) -> str:
    if len(config.image_size) == 2 and config.input_channels in (1, 3):
        return "resnet18"
    return "dynunet" if config.outputs.per_pixel else "unet"


def _other_than(defaults: dict[str, int], settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if (key, value) not in defaults.items()}
