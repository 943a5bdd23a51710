"""Turns what a caller may pass into what the rest of the package takes."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from secure_fl.config.load import load_config
from secure_fl.config.rehearsal import rehearsed
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.lines import Lines
from secure_fl.federation.progress import Listener, ignore

StrPath = str | os.PathLike[str]
Config = StrPath | StudyConfig
Overrides = Mapping[str, object]
_Name = TypeVar("_Name", bound=str)

DEMO = Path(__file__).parents[1] / "config" / "demo.yaml"


def as_study(
    config: Config, overrides: Overrides | Sequence[str] | None, rehearse: bool = False
) -> StudyConfig:
    """Read a study's file. The commands pass a study that they have read already."""
    if not isinstance(config, StudyConfig):
        config = load_config(as_path(config), as_settings(overrides))
    elif overrides:
        raise InputError("overrides: apply to a file. Give the path of the configuration.")
    return rehearsed(config) if rehearse else config


def as_path(path: StrPath) -> Path:
    return Path(path).expanduser()


def as_names(names: Sequence[_Name]) -> Sequence[_Name]:
    """Treat a single string as one name, not as a sequence of letters."""
    return (cast(_Name, names),) if isinstance(names, str) else names


def as_listener(progress: bool | Listener) -> Listener:
    if callable(progress):
        return progress
    return Lines() if progress else ignore


def silent(_: object) -> None:
    pass


def as_settings(overrides: Overrides | Sequence[str] | None) -> list[str]:
    """Return each as `KEY=VALUE`, which is how the commands pass them."""
    if isinstance(overrides, Sequence):
        return list(as_names(overrides))
    # Not escaped: YAML cannot read the pair of escapes that JSON writes for a rare character.
    encode = json.JSONEncoder(ensure_ascii=False, default=_plain).encode
    return [f"{key}={encode(value)}" for key, value in (overrides or {}).items()]


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise InputError(f"overrides: a setting cannot be a {type(value).__name__}. Use plain values.")
