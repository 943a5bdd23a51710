"""Reading a configuration file. Every mistake is a `ConfigError` that says what to do."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secure_fl.config.agreed import PHANTOM, WITHHELD
from secure_fl.config.base import Key, Section
from secure_fl.config.conform import Converter
from secure_fl.config.exported import read_exported
from secure_fl.config.job_limits import beyond_any_limit
from secure_fl.config.reader import list_mistakes, read_tree
from secure_fl.config.rehearsal import rehearsed
from secure_fl.config.results import RUN_ID
from secure_fl.config.study import StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.config.yaml import MAX_DEPTH, Malformed, Node, parse
from secure_fl.errors import ConfigError


def _slot(items: list[Node], part: str) -> int:
    """Find a list's item by its position or, for a site, by its name."""
    if re.fullmatch("[0-9]{1,9}", part) and int(part) < len(items):
        return int(part)
    for index, item in enumerate(items):
        fields = item.value.items() if isinstance(item.value, dict) else ()
        if any(key.casefold() == "name" and node.value == part for key, node in fields):
            return index
    raise Malformed(
        "--set", f"the list has no item {part!r}. Give a site's name, or 0 to {len(items) - 1}"
    )


def _set(node: Node, parts: Sequence[str], value: Node) -> Node:
    if not parts:
        return value
    if isinstance(node.value, list):
        index = _slot(node.value, parts[0])
        node.value[index] = _set(node.value[index], parts[1:], value)
        return node
    if isinstance(node.value, str):
        if node.value.casefold() not in ("", "null", "~"):
            raise Malformed("--set", f"{node.value!r} has no `{parts[0]}`. Set the whole value")
        node = Node({}, "--set")
    fields = node.value if isinstance(node.value, dict) else {}
    name = next((key for key in fields if key.casefold() == parts[0].casefold()), parts[0])
    fields[name] = _set(fields.get(name, Node("", "--set")), parts[1:], value)
    return node


def override(root: Node, setting: str, path: Path) -> None:
    """Put one `key=value` into the tree of the file at `path`."""
    key, equals, text = setting.partition("=")
    parts = re.sub(r"\[([^\]]*)\]", r".\1", key.strip()).split(".")
    try:
        if not equals or not all(parts) or len(parts) > MAX_DEPTH:
            raise Malformed("--set", "is not `key=value`. Write `--set dp.epsilon=8`, for example")
        _set(root, parts, parse(text, "--set"))
    except Malformed as error:
        raise ConfigError(f"{path}: --set {key[:100]}: {error}.") from None


def _beside(folder: Path, written: str) -> Path:
    """Make a path absolute, counting from `folder`.

    If the file itself is a link, it is not followed: a manifest's images lie beside the link.
    """
    if not os.path.lexists(folder / written):
        written = written.replace("\\", "/")
    path = Path(os.path.expanduser(written))  # noqa: PTH111  (pathlib's raises on `~nobody`)
    if path.is_absolute():
        return path
    path = folder / path
    with suppress(UnicodeError):  # Under an ASCII locale; the site will say that it is missing.
        path = Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.normpath(path))


def _anchor_paths(raw: dict[str, Any], folder: Path) -> None:
    sites = raw.get("sites")
    for site in sites if isinstance(sites, list) else ():
        if (
            isinstance(site, dict)
            and isinstance(data := site.get("data"), str)
            and data != WITHHELD
        ):
            phantom = data.casefold().startswith(PHANTOM)
            site["data"] = data.casefold() if phantom else str(_beside(folder, data))
    model = raw.get("model")
    if isinstance(model, dict) and isinstance(weights := model.get("weights"), str):
        local = _beside(folder, weights)
        if os.path.lexists(local) or weights.startswith((".", "~")):
            model["weights"] = str(local)
            if start := read_exported(model["weights"]):
                raw["model"] = start.completing(model)
                if raw.get("rounds") == 0:  # It is only evaluated, so it must get its usual input.
                    raw |= {k: v for k, v in start.recipe.items() if k not in (*raw, "shift")}
    results = raw.get("results")
    run = results.get("of_run") if isinstance(results, dict) else None
    if results and isinstance(run, str) and not re.fullmatch(RUN_ID, run):
        results["of_run"] = str(_beside(folder, run))


def _check_label_maps(config: StudyConfig, mistakes: dict[Key, str]) -> None:
    known = [fold_id(name) for name in config.classes]
    if len(set(known)) < len(known):
        mistakes[("classes",)] = "has two names that read alike. Give each its own"
    for index, site in enumerate(config.sites):
        for value, name in (site.label_map or {}).items():
            if fold_id(name) not in known:
                mistakes[("sites", index, "label_map", str(value))] = (
                    f"{name!r} is not in `classes`. Use one of: {', '.join(config.classes)}"
                )


def load_config(path: Path, overrides: Sequence[str] = ()) -> StudyConfig:
    """Read `path`, apply `key=value` overrides, and make the paths in it absolute.

    The data need not exist here: on a cluster it lies on each site's own node.
    """
    root = read_tree(path, ConfigError, "init")
    for setting in overrides:
        override(root, setting, path)
    converter = Converter(StudyConfig)
    raw = converter.convert(root, StudyConfig)
    _anchor_paths(raw, path.absolute().parent)
    try:
        config = StudyConfig.model_validate(raw)
    except ValidationError as error:
        converter.add(error)
        raise ConfigError(list_mistakes(path, converter)) from None
    _check_label_maps(config, converter.mistakes)
    converter.mistakes |= beyond_any_limit(config)
    if converter.mistakes:
        raise ConfigError(list_mistakes(path, converter))
    return rehearsed(config) if config.rehearsal else config


def dependent_defaults(section: Section, prefix: str = "") -> Iterator[str]:
    """Yield `key=value` for each default that the study's other settings chose."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from dependent_defaults(value, f"{prefix}{name}.")
        elif name not in section.model_fields_set and value != field.default:
            yield f"{prefix}{name}={'null' if value is None else value}"
