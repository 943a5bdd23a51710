"""The settings of a run that is resumed with a study file."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from secure_fl.config.agreed import WITHHELD
from secure_fl.config.base import Section
from secure_fl.config.hashed import PLACEMENT, SITE_PLACEMENT
from secure_fl.config.study import StudyConfig
from secure_fl.federation.amendment import BATCH, roster_change
from secure_fl.planning.complete import as_written


def from_agreed(agreed: Mapping[str, Any]) -> StudyConfig:
    """Return the study that has these hashed settings."""
    sites = [{**site, "data": WITHHELD} for site in agreed["sites"]]
    return StudyConfig.model_validate({**agreed, "sites": sites})


def resumed(stored: StudyConfig, stated: StudyConfig) -> StudyConfig:
    """Return the settings that `stated` states, and those of the stored run for the rest.

    Where and how fast it runs, and whether it is a rehearsal, always come from `stated`. The result
    may differ from `stored` in any way: `check_resumable` and `check_extension` judge that.
    """
    if stored.planning.plan and "image_size" in stated.model_fields_set and stated.needs_survey:
        stated = as_written(stated)
    fields = _overlaid(stored, stated, PLACEMENT | {"rehearsal"})
    if stored.planning.plan:
        listed = {*stored.planning.stated, *({BATCH} & {*stated.planning.stated})}
        fields["planning"]["stated"] = sorted(listed)
    fields["sites"] = [
        _overlaid(stored.site(site.name), site, SITE_PLACEMENT)
        if site.name in stored.site_names
        else site
        for site in stated.sites
    ]
    if roster_change(stored, stated):
        fields["cohorts"] = stated.cohorts
    try:
        return StudyConfig.model_validate(fields)
    except ValidationError:
        # What it states contradicts the run, and the checks will name the difference.
        return stated


def _overlaid(
    stored: Section, stated: Section, always: frozenset[str] = frozenset()
) -> dict[str, Any]:
    fields = stored.model_dump()
    for key in stated.model_fields_set - always:
        old, new = getattr(stored, key), getattr(stated, key)
        both = isinstance(old, Section) and isinstance(new, Section)
        fields[key] = _overlaid(old, new) if both else new
    return fields | {key: getattr(stated, key) for key in always}
