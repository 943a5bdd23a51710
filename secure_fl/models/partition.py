"""Which parameters are frozen, which stay at their site, and which are merged."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError


def partition(module: nn.Module, config: StudyConfig) -> frozenset[str]:
    """Freeze what `model.frozen` names, and return the trainable parameters that stay local.

    `frozen` outranks `local`, which outranks `shared`. A tied parameter answers to all its names.
    """
    model = config.model
    named = dict(module.named_parameters(remove_duplicate=False))
    for name in _matching("frozen", model.frozen, named):
        named[name].requires_grad_(False)
    local = {id(named[name]) for name in _matching("local", model.local, named)}
    if model.shared is not None:
        shared = {id(named[name]) for name in _matching("shared", model.shared, named)}
        local |= {id(p) for p in named.values()} - shared
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    kept = frozenset(name for name, p in trainable.items() if id(p) in local)
    if not trainable:
        raise ConfigError("model: every parameter is frozen. Leave some out of `model.frozen`")
    if len(kept) == len(trainable):
        raise ConfigError(
            "model: every trainable parameter is local, so there is nothing to merge. Narrow "
            "`model.local` or widen `model.shared`, or remove both and set `merge: none`"
        )
    return kept


def _matching(key: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """A pattern names parameters, or a module and with it all that it holds."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not found:
            # A misspelt `local` would send what was meant to stay.
            raise ConfigError(
                f"model.{key}: {pattern!r} matches no parameter. Their names begin with "
                f"{_beginnings(names)}"
            )
        matched |= found
    return matched


def _beginnings(names: Collection[str]) -> str:
    first = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
    return ", ".join(first if len(first) <= 12 else [*first[:6], "...", *first[-6:]])
