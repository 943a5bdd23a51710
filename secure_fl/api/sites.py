"""Finds what the functions for a site are asked about: its home, and a study by its hash."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from secure_fl.api.arguments import Config, Overrides, as_listener, as_settings, as_study
from secure_fl.config.agreed import SiteName
from secure_fl.config.base import Section
from secure_fl.config.cluster import ResourcesConfig
from secure_fl.config.conform import Converter
from secure_fl.config.hashed import PLACEMENT
from secure_fl.config.load import override
from secure_fl.config.reader import list_mistakes
from secure_fl.config.rehearsal import rehearsed
from secure_fl.config.runtime import DeadlinesConfig
from secure_fl.config.study import StudyConfig
from secure_fl.config.yaml import Node
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.progress import Listener


def require_site_name(name: str) -> None:
    try:
        TypeAdapter(SiteName).validate_python(name)
    except ValidationError:
        raise InputError(
            f"{name!r} cannot name a site. Use up to 63 letters, digits, `-` and `_`, beginning "
            "with a letter or a digit."
        ) from None


def home_of_site(site: str) -> Path:
    from secure_fl.storage.home import IDENTITY, site_home

    require_site_name(site)
    if not ((home := site_home(site)) / IDENTITY).exists():
        others = ", ".join(sorted(path.parent.name for path in home.parent.glob(f"*/{IDENTITY}")))
        remedy = f"Use one of: {others}" if others else "Begin with `secure-fl enrol` or `keygen`"
        raise InputError(f"--site: {home} is no site's home. {remedy}, or set SECURE_FL_HOME.")
    return home


def as_hash(config: Config) -> str | None:
    """Return `config` if it is a study's hash, or the start of one, and not a file."""
    text = "" if isinstance(config, StudyConfig) else os.fspath(config)
    return text if re.fullmatch("[0-9a-fA-F]{8,64}", text) and not Path(text).exists() else None


def require_whole_hash(config: Config | None) -> None:
    """For an approval that nobody reads: an author can make two hashes begin alike."""
    if config is None or 0 < len(as_hash(config) or "") < 64:
        raise InputError(
            "to approve a proposal without being asked, give all 64 digits of the study's hash, "
            "since a proposal can change at any time. `secure-fl studies STUDY` shows them, with "
            "the settings."
        )


def study_at(
    site: str, config: Config, overrides: Overrides | Sequence[str] | None, rehearse: bool = False
) -> tuple[StudyConfig, str | None]:
    """Read a study's file, or find an approved one by its hash. Also returns its coordinator."""
    if (name := as_hash(config)) is None:
        return as_study(config, overrides, rehearse), None
    from secure_fl.operations.studies import approved_study

    study, coordinator = approved_study(home_of_site(site), name)
    settings = as_settings(overrides)
    study = study.model_copy(update=placement([s for s in settings if s != "rehearsal=true"]))
    return rehearsed(study) if rehearse or "rehearsal=true" in settings else study, coordinator


class _Placement(Section):
    engine: Literal["ray", "in_process"] = "ray"
    deadlines: DeadlinesConfig = DeadlinesConfig()
    resources: ResourcesConfig = ResourcesConfig()
    tensorboard: bool = False


def placement(settings: Sequence[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` settings, which may say only where and how fast a study runs."""
    root, converter = Node({}, "--set"), Converter(_Placement)
    for each in settings:
        if (key := re.split("[.=]", each.strip())[0]).casefold() not in PLACEMENT:
            raise ConfigError(
                f"--set {key[:100]}: an approved study is fixed. You can set only "
                f"{', '.join(sorted(PLACEMENT))}."
            )
        override(root, each, Path("secure-fl"))
    try:
        read = _Placement.model_validate(converter.convert(root, _Placement))
    except ValidationError as error:
        converter.add(error)
    if converter.mistakes:
        converter.places.clear()
        raise ConfigError(list_mistakes("--set", converter))
    return dict(read)


def as_log(progress: bool | Listener) -> Listener:
    from secure_fl.network.words import plain_log

    return plain_log() if progress is True else as_listener(progress)
