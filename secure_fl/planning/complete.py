"""From a study without `image_size` and its plan to the complete study, and back."""

import contextlib
from collections.abc import Collection
from typing import Any

from secure_fl.config.base import Section
from secure_fl.config.plan import Plan
from secure_fl.config.planning import PLANNED
from secure_fl.config.study import StudyConfig

SECTIONS = {
    **dict.fromkeys(("fit", "spacing", "intensity", "window", "neighbours"), "preprocessing"),
    **dict.fromkeys(("backbone", "width"), "model"),
    **dict.fromkeys(("batch_size", "steps"), "training"),
}
"""Where each of a plan's values belongs, if not at the top of a study."""


def stated_in(section: Section, keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Return the settings that are listed in `keys`, nested as in a study."""
    found: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        if isinstance(field.default, Section):
            found[name] = stated_in(getattr(section, name), keys, f"{prefix}{name}.")
        elif prefix + name in keys:
            found[name] = getattr(section, name)
    return found


def _as_approved(config: StudyConfig) -> dict[str, Any]:
    """The result depends on the settings alone, and not on how they were written or stored."""
    planning = config.planning.noting(config) if config.needs_survey else config.planning
    stated = stated_in(config, planning.stated)
    settings = config.model_dump(exclude={*PLANNED, "image_size"})
    settings["planning"] = planning.model_dump() | {"plan": None}
    return settings | {key: stated[key] for key in PLANNED if key in stated}


def as_written(config: StudyConfig) -> StudyConfig:
    """Return a study that has yet to be planned, so that it states nothing that a plan may fill."""
    settings = _as_approved(config)
    del settings["planning"]["plan"]
    return StudyConfig.model_validate(settings)


def completed(config: StudyConfig, plan: Plan) -> StudyConfig:
    """Fill in what the study leaves out. Raises `ValueError` if the plan does not suit it."""
    if not config.surveys:
        raise ValueError("a study that states `image_size` takes no plan")
    settings = _as_approved(config)
    settings["planning"]["plan"] = plan
    for name, value in plan.model_dump(exclude_none=True).items():
        (settings[SECTIONS[name]] if name in SECTIONS else settings).setdefault(name, value)
    return StudyConfig.model_validate(settings)


def unplanned(config: StudyConfig) -> StudyConfig:
    """Return the study that its plan completes to `config`, whose approval therefore covers it.

    If a setting is neither stated nor what the plan gives, there is none, and `config` is returned.
    """
    if plan := config.planning.plan:
        with contextlib.suppress(ValueError):
            if completed(config, plan).digest() == config.digest():
                return StudyConfig.model_validate(_as_approved(config))
    return config
