"""A study's settings as an operator reads them: by dotted key, and beside an approved study's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from secure_fl.config.model import BACKBONES
from secure_fl.config.study import StudyConfig
from secure_fl.federation.resumed import from_agreed
from secure_fl.storage.approvals import Approval

_MAIN = ("task", "classes", "rounds", "model.backbone", "merge", "dp", "dp.epsilon", "dp.delta")
_NEEDED = ("task", "classes", "regions", "image_size")


@dataclass(frozen=True)
class Differences:
    """How a study differs from another."""

    other: str
    """That other study or run, in words."""
    changes: dict[str, tuple[Any, Any]]
    """By dotted key, the other's value and this study's."""

    @classmethod
    def between(cls, other: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Self:
        old, new = _dotted(before), _dotted(after)
        keys = (key for key in old | new if old.get(key) != new.get(key))
        return cls(other, {key: (old.get(key), new.get(key)) for key in keys})


def nearest(approvals: Iterable[Approval], settings: Mapping[str, Any]) -> Differences | None:
    """Compare with the approved study that differs least; of several, with the last."""
    found = [Differences.between(_named(each), each.settings, settings) for each in approvals]
    return min(reversed(found), key=lambda each: len(each.changes), default=None)


def stated_settings(config: StudyConfig) -> dict[str, Any]:
    """Return the main settings, and every other that a study of this task would not have anyway."""
    agreed = config.agreed()
    bare = {key: agreed[key] for key in _NEEDED if key in agreed}
    # Many defaults follow from these two, and are no choice of the author's.
    bare["dp"] = {"epsilon": config.dp.epsilon} if config.dp else None
    if config.model.backbone in BACKBONES and not config.needs_survey:
        bare["model"] = {"backbone": config.model.backbone}
    sites = [{"name": site.name, "key": site.key} for site in config.sites]
    try:
        usual = _dotted(from_agreed({**bare, "sites": sites}).agreed())
    except (ValidationError, ValueError):
        # These sites and this task make no study with the defaults, so all is worth showing.
        usual = {}
    main = set(_MAIN)
    if config.needs_survey:
        main |= {"planning.device", "planning.gigabytes"}
        main -= {"model.backbone"} - set(config.planning.stated)
        usual["planning.stated"] = agreed["planning"]["stated"]
    return {
        key: value
        for key, value in _dotted(agreed).items()
        if key in main or value != usual.get(key) or (key in _NEEDED and value)
    }


def _named(approval: Approval) -> str:
    title = (approval.settings.get("about") or {}).get("title")
    name = f'"{title}"' if title else "the study"
    return f"{name} {approval.study[:12]}, approved on {approval.time:%Y-%m-%d}"


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    sites = {site["name"]: {**site, "name": None} for site in settings["sites"]}
    return {"sites": list(sites), **dict(_leaves({**settings, "sites": sites}, ""))}


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
