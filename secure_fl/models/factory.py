"""Calling the user's `package.module:factory`, which builds a model, loss, transform or metric."""

import importlib
import inspect
import sys
import sysconfig
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from secure_fl.config.code import Factory, search_working_folder
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError


@dataclass(frozen=True)
class FactoryKind:
    """What the factories of one setting build."""

    key: str
    noun: str
    base: type
    """An installed class must derive from this, and an installed function promise to return it."""
    base_name: str

    def refusal(self, name: str, cause: str, remedy: str) -> ConfigError:
        return ConfigError(f"{self.key}: {name} {cause}. {remedy}")


def build(
    kind: FactoryKind,
    setting: Factory,
    config: StudyConfig,
    offered: Mapping[str, object] | None = None,
) -> Any:
    """Call the factory. Of `offered` and the study's sizes it gets those that it has a name for."""
    name = setting.factory
    factory = _import(kind, name)
    if not _may_be_called(factory, kind.base):
        raise ConfigError(
            f"{kind.key}: {name} is not known to build {kind.noun}. Name a subclass of "
            f"{kind.base_name}, code in the working folder, or an installed function annotated "
            f"`-> {kind.base_name}`"
        )
    try:
        built = factory(
            **taken_by(factory, {**sizes(config), **(offered or {})}) | setting.arguments
        )
    except Exception as error:
        raise ConfigError(
            f"{kind.key}: {name} raised {type(error).__name__}: {error}. It must return "
            f"{kind.noun}. Correct it, or the `arguments` that it is given"
        ) from error
    if not callable(built):
        raise ConfigError(
            f"{kind.key}: {name} returned a {type(built).__name__}. Return a {kind.base_name}"
        )
    return built


def sizes(config: StudyConfig) -> dict[str, object]:
    """The study's sizes, under the argument names that MONAI and timm use."""
    return {
        "spatial_dims": len(config.image_size),
        "in_channels": config.input_channels,
        "out_channels": len(config.outputs),
        "num_classes": len(config.outputs),
        "image_size": config.image_size,
        "task": config.task,
    }


def taken_by(factory: Callable[..., object], offered: Mapping[str, Any]) -> dict[str, Any]:
    taken = inspect.signature(factory).parameters
    return {name: value for name, value in offered.items() if name in taken}


def _import(kind: FactoryKind, name: str) -> Any:
    module, _, attribute = name.partition(":")
    search_working_folder(name)
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise ConfigError(
            f"{kind.key}: {name} cannot be imported ({type(error).__name__}: {error}). "
            "Check the name; install its package at every site, or put it in the working folder"
        ) from error


def _may_be_called(factory: object, base: type) -> bool:
    """Whether a configuration may call it: `os:system` must not be a way to run commands."""
    if inspect.isclass(factory):
        return issubclass(factory, base) or _is_the_users(factory)
    if not inspect.isroutine(factory):
        return False
    with suppress(NameError, TypeError):
        returned = typing.get_type_hints(factory).get("return")
        if inspect.isclass(returned) and issubclass(returned, base):
            return True
    return _is_the_users(factory)


def _is_the_users(factory: object) -> bool:
    """Whether it is defined outside Python's own library and the installed packages."""
    home = inspect.getmodule(factory)
    if home is None or home.__name__.partition(".")[0] in sys.stdlib_module_names:
        return False
    if home.__name__ == "__main__":  # A notebook.
        return True
    path = Path(getattr(home, "__file__", None) or sysconfig.get_path("stdlib"))
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    ours = home.__name__.partition(".")[0] == "secure_fl"
    return not (installed or ours or path.is_relative_to(sysconfig.get_path("stdlib")))
