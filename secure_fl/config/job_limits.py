"""The limits that keep a study from exhausting a site's job. The rest are in `limits`."""

import math
from typing import Any

from secure_fl.config.base import Key
from secure_fl.config.learning import TrainingConfig
from secure_fl.config.limits import MOST_IMAGES_A_ROUND, Mistakes, beyond_limits
from secure_fl.config.model import BACKBONES
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError

LARGEST_ARGUMENT = 8192
LONGEST_ARGUMENT = 16


def beyond_any_limit(config: StudyConfig) -> dict[Key, str]:
    """Return the cause and the remedy for each setting that a new study may not have."""
    return beyond_limits(config) or dict(_arguments(config))


def require_round_length(training: TrainingConfig, images: int) -> None:
    """Raise `ConfigError` if `epochs` is too many for a site with this many training images."""
    if (training.epochs or 0) * images > MOST_IMAGES_A_ROUND:
        raise ConfigError(
            f"training.epochs: would draw over {MOST_IMAGES_A_ROUND:,} images a round at this "
            "site. Lower it."
        )


def _arguments(config: StudyConfig) -> Mistakes:
    """Check what goes to MONAI. What a user's own factory takes is that factory's to check."""
    if config.model.backbone not in BACKBONES:
        return
    for name, value in config.model.arguments.items():
        key = ("model", "arguments", name)
        if not _modest(value):
            most = f"numbers up to {LARGEST_ARGUMENT} and lists of up to {LONGEST_ARGUMENT} items"
            yield key, f"is too large. Use {most}"
        elif name == "strides" and _reduction(value) > max((256, *config.image_size)):
            yield key, "shrink the image to far less than a pixel. Use fewer or smaller ones"


def _modest(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return len(value) <= LONGEST_ARGUMENT and all(map(_modest, value))
    return not isinstance(value, int | float) or abs(value) <= LARGEST_ARGUMENT


def _reduction(strides: Any) -> float:
    """Return the most that strides shrink an axis by. The image is padded to a multiple of that."""
    levels = strides if isinstance(strides, list) else []
    by_level = [level if isinstance(level, list) else [level] * 3 for level in levels]
    return max(
        math.prod(
            s for level in by_level for s in level[axis : axis + 1] if type(s) in (int, float)
        )
        for axis in range(3)
    )
