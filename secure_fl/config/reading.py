"""How a site's files and labels are read. That is the site's own business, and is in no hash."""

from typing import Annotated, Any, Self

from secure_fl.config.base import ONE_OR_MORE, Section
from secure_fl.config.layout import LayoutConfig
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold_id


class Reading(Section):
    """The settings of these names in a study's `sites`."""

    layout: LayoutConfig | None = None
    label_map: dict[int | str, str] | None = None
    ignore_values: Annotated[tuple[int | str, ...], ONE_OR_MORE] = ()

    @classmethod
    def of(cls, site: SiteConfig) -> Self:
        return cls(**{key: getattr(site, key) for key in cls.model_fields})

    @property
    def stated(self) -> dict[str, Any]:
        """The settings that are set, as JSON values. Compare these, since JSON's keys are text."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def applied(self, config: StudyConfig, site: str, **others: object) -> StudyConfig:
        """Return the study with this reading, and any `others` of its settings, at one site."""
        own = config.site(site).model_copy(update={**dict(self), **others})
        sites = tuple(own if each.name == site else each for each in config.sites)
        return config.model_copy(update={"sites": sites})

    def misfit(self, config: StudyConfig) -> str | None:
        """Say why data that is read in this way cannot serve the study, if it cannot."""
        known = {fold_id(name) for name in config.classes}
        if unknown := [n for n in (self.label_map or {}).values() if fold_id(n) not in known]:
            classes = ", ".join(config.classes)
            return f"its `label_map` names {unknown[0]!r}, but the study's classes are {classes}"
        if self.ignore_values and config.outputs.exclusive and not config.outputs.per_pixel:
            return "it has `ignore_values`, which would leave nothing of an image to classify"
        return None
