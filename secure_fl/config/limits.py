"""The limits on a new study's numbers, which keep it from voiding DP or exhausting a site.

They are not part of the schema, so that a stored run that is beyond them still opens for its audit.
A study's file is held to them when it is read, and each site checks again for itself.
"""

import math
from collections.abc import Iterator

from pydantic import BaseModel

from secure_fl.config.agreed import Study
from secure_fl.config.base import Key, spell
from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.dp import DpConfig
from secure_fl.errors import ConfigError

RANGES: dict[str, tuple[float, float]] = {
    "rounds": (1, 1e5),
    "model.width": (1, 4096),
    "model.adapter_width": (1, 8192),
    "training.steps": (1, 1e6),
    "training.fewest_steps": (1, 1e3),
    "training.epochs": (0, 1e4),
    "training.batch_size": (1, 65536),
    "training.learning_rate": (0, 1e12),
    "training.weight_decay": (0, 1e6),
    "training.proximal": (0, 1e6),
    "training.cache_megabytes": (0, 1e6),
    "training.augmentation.views": (1, 1e6),
    "resources.cpus": (1, 4096),
    # Within these, noise and optimiser state stay far from the ends of single precision.
    "dp.clip_norm": (1e-6, 1e6),
    "dp.learning_rate": (1e-9, 1e6),
    "dp.steps": (1, 1e5),
    "dp.moments_share": (1e-3, 0.5),
}
"""Least and most, by key. A site's own `dp` and `resources` have the same. 0 and null are free."""

MOST_DP_STEPS = 10**7
MOST_SUMMED_STEPS = 10**5
MOST_IMAGES_A_ROUND = 10**7
MOST_UNEVEN = 100
_TYPICAL_IMAGES = 64

Mistakes = Iterator[tuple[Key, str]]


def beyond_limits(config: Study) -> dict[Key, str]:
    """Return the cause and the remedy for each setting that a new study may not have."""
    mistakes = dict(_out_of_range(config, ()))
    return mistakes or dict((*_too_long(config), *_uneven(config)))


def require_limits(config: Study) -> None:
    """Raise `ConfigError` if `beyond_limits` finds anything."""
    refuse(beyond_limits(config))


def refuse(mistakes: dict[Key, str]) -> None:
    if mistakes:
        raise ConfigError("\n".join(f"{spell(key)}: {text}." for key, text in mistakes.items()))


def _out_of_range(value: object, key: Key) -> Mistakes:
    if isinstance(value, BaseModel):
        for name, inner in value:
            yield from _out_of_range(inner, (*key, name))
    elif key == ("sites",) and isinstance(value, tuple):
        for index, site in enumerate(value):
            yield from _out_of_range(site, (*key, index))
    elif isinstance(value, int | float) and value:
        bounds = RANGES.get(spell(key[2:] if key[0] == "sites" else key))
        if bounds and not bounds[0] <= value <= bounds[1]:
            yield key, f"cannot be {value}. Write a value from {bounds[0]:g} to {bounds[1]:g}"


def _dp_key(config: Study, name: str) -> Key:
    return ("sites", config.site_names.index(name), "dp") if config.site(name).dp else ("dp",)


def _too_long(config: Study) -> Mistakes:
    training = config.training
    for key, steps in ("steps", training.steps), ("fewest_steps", training.fewest_steps):
        if (steps or 0) * training.batch_size > MOST_IMAGES_A_ROUND:
            yield (
                ("training", key),
                f"times `batch_size` is over {MOST_IMAGES_A_ROUND:,} images a round. Lower either",
            )
    most = MOST_SUMMED_STEPS if config.joint_steps else MOST_DP_STEPS
    for site in config.sites:
        if (dp := site.dp or config.dp) and dp.steps * config.rounds > most:
            yield (
                (*_dp_key(config, site.name), "steps"),
                f"times `rounds` is over {most:,} steps. Lower one of them",
            )


def _uneven(config: Study) -> Mistakes:
    """Refuse a cohort in which some hardly move: its sum would show the update of the rest."""
    if not config.merge_rule.uploads:
        return
    settings = {site.name: site.dp or config.dp for site in config.sites}
    for cohort in config.cohort_members:
        paces = {name: _pace(config, settings[name]) for name in cohort}
        slow, fast = min(cohort, key=paces.__getitem__), max(cohort, key=paces.__getitem__)
        if len(cohort) >= SMALLEST_HIDING_COHORT and paces[fast] > MOST_UNEVEN * paces[slow]:
            yield (
                _dp_key(config, slow if config.site(slow).dp else fast),
                f"makes {fast} learn over {MOST_UNEVEN} times as fast as its cohort-mate {slow}, "
                f"so their sum would not hide {fast}'s update. Bring their learning rates, steps "
                "and `clip_norm` closer, or put them in different cohorts",
            )


def _pace(config: Study, dp: DpConfig | None) -> float:
    """Estimate roughly how far a site's weights move in a round. Only ratios mean anything."""
    training = config.training
    if dp is None:
        # Rounded up, as in training: the smallest share of a pass still takes a whole step.
        by_epochs = math.ceil((training.epochs or 0) * _TYPICAL_IMAGES / training.batch_size)
        steps = training.steps or by_epochs or max(16, training.fewest_steps or 0)
        return training.learning_rate * math.sqrt(steps)
    # SGD's step is in proportion to the clipping norm. Adam's is only where that is tiny.
    scale = 10 * dp.clip_norm if training.optimiser == "sgd" else min(1, 1e4 * dp.clip_norm)
    return dp.learning_rate * math.sqrt(dp.steps) * scale
