"""Calling the user's `package.module:factory`."""

import importlib
import inspect
import sys
import sysconfig
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from torch import nn

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError


def call_factory(config: StudyConfig) -> nn.Module:
    name = config.model.backbone
    factory = _import(name)
    if not _builds_modules(factory):
        raise ConfigError(
            f"model.backbone: {name} is not known to build a model. Name a torch module's class, "
            "a function of your own, or an installed function annotated `-> torch.nn.Module`"
        )
    try:
        module = factory(**_offered(factory, config) | config.model.arguments)
    except Exception as error:
        raise ConfigError(
            f"model.backbone: {name} raised {type(error).__name__}: {error}. Correct it, or what "
            "`model.arguments` passes to it"
        ) from error
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"model.backbone: {name} returned a {type(module).__name__}. Return a torch.nn.Module"
        )
    return module


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    # A console script, unlike `python`, does not look in the working folder. It goes last, so
    # that nothing there can shadow a library.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise ConfigError(
            f"model.backbone: {name} cannot be imported ({type(error).__name__}: {error}). "
            "Check the name; install its package at every site, or put it in the working folder"
        ) from error


def _builds_modules(factory: object) -> bool:
    """Whether a configuration may call it: `os:system` must not be a way to run commands."""
    if inspect.isclass(factory):
        return issubclass(factory, nn.Module)
    if not inspect.isroutine(factory):
        return False
    with suppress(NameError, TypeError):
        returned = typing.get_type_hints(factory).get("return")
        if inspect.isclass(returned) and issubclass(returned, nn.Module):
            return True
    home = inspect.getmodule(factory)
    if home is None or home.__name__.partition(".")[0] in sys.stdlib_module_names:
        return False
    if home.__name__ == "__main__":  # A notebook.
        return True
    path = Path(getattr(home, "__file__", None) or sysconfig.get_path("stdlib"))
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    ours = home.__name__.partition(".")[0] == "secure_fl"
    return not (installed or ours or path.is_relative_to(sysconfig.get_path("stdlib")))


def _offered(factory: Callable[..., object], config: StudyConfig) -> dict[str, Any]:
    """The study's sizes, for those of MONAI's and timm's argument names that the factory has."""
    facts = {
        "spatial_dims": len(config.image_size),
        "in_channels": config.input_channels,
        "out_channels": len(config.outputs),
        "num_classes": len(config.outputs),
        "image_size": config.image_size,
        "task": config.task,
    }
    taken = inspect.signature(factory).parameters
    return {name: value for name, value in facts.items() if name in taken}
