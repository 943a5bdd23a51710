"""Write docs/configuration.md from the schema: `python scripts/configuration_reference.py`."""

from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from secure_fl.config.conform import is_section
from secure_fl.config.limits import RANGES
from secure_fl.config.load import dependent_defaults
from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.config.yaml import MAX_BYTES, MAX_DEPTH, MAX_VALUES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"

INTRODUCTION = f"""\
# Configuration

<!-- Written by scripts/configuration_reference.py, from the docstrings in secure_fl/config. -->

A study is one YAML file. `secure-fl init` writes one for your data, and `secure-fl check` tests it.

```yaml
classes: [background, lung]
image_size: [96, 96]
sites:
  - {{name: north, data: data/north}}
  - {{name: south, data: data/south.csv}}
  - {{name: west, data: data/west, label_map: {{0: background, 128: lung}}}}
dp: {{epsilon: 8}}
```

## Changing settings for one run

`--set` takes a dotted key and a YAML value. A site is reached by its name or its position, and
`null` removes an optional setting.

    --set rounds=5 dp=null sites.north.fault=sign_flip 'image_size=[128, 128]'

## How the file is read

- Paths are relative to the file, also with `--set`. `model.weights` is a path if it exists or
  starts with `.` or `~`, and otherwise a hub name.
- Each value takes the type of its key: `no` and `010` stay text in a name, and `1e-5` is a number.
  Letter case does not matter in keys and fixed choices.
- Unknown, repeated and empty keys are errors.
- A switch is `true`, `yes` or `on`, or `false`, `no` or `off`. Numbers are decimal.
- UTF-8, UTF-16 and UTF-32 are read. Any other file is taken to be Windows-1252.
- JSON, anchors and `<<` are read.
- The limits are {MAX_BYTES >> 20} MiB, {MAX_DEPTH} levels and {MAX_VALUES:,} values, counting \
what aliases repeat.
"""

LIMITS = """
## Limits

The ranges above keep a study from voiding DP or exhausting a site, and each site checks them for
itself. [More](dp.md#settings-that-could-do-harm) apply to `model.arguments`, and to settings in
combination. A stored run beyond the limits can be audited, but not resumed.
"""

# The page that explains each section.
_GUIDES = {
    "dp": "dp.md",
    "fca": "fca.md",
    "guard": "screening.md",
    "model": "backbones.md",
    "preprocessing": "scans.md",
    "sites": "data.md",
    "sites.fault": "screening.md",
    "sites.layout": "data.md",
    "training.loss": "own-training.md",
}
# A study for each case that has defaults of its own, from the widest case to the narrowest.
_EXAMPLES: dict[str, dict[str, Any]] = {
    "a study in 3D or of patches": {
        "image_size": [8, 8, 8],
        "dp": {"epsilon": 1},
        "model": {"backbone": "unet"},
    },
    "[joint DP steps](dp.md#joint-steps) with no `model`, or with `probe`. `dp.steps` is 40 / "
    "`rounds`, and at most 8": {"image_size": [64, 64], "dp": {"epsilon": 1}},
    "the same in classification. With findings, it is divided by their number": {
        "task": "classification",
        "image_size": [64, 64],
        "dp": {"epsilon": 1},
    },
    "any study without DP": {"task": "classification"},
    "segmentation without DP": {"model": {"backbone": "unet"}},
    "segmentation on `resnet18` without DP": {},
    "`dynunet` without DP. It has the augmentation above in 2D or from 100 `steps` on, "
    "and beyond a `width` of 8 its rate is 0.08 / `width`": {"model": {"backbone": "dynunet"}},
}
_NAMES = {int: "integer", float: "number", bool: "boolean", str: "text"}
_SIGNS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def _sections_in(kind: Any) -> Iterator[type[BaseModel]]:
    if is_section(kind):
        yield kind
    for argument in get_args(kind):
        yield from _sections_in(argument)


def _find(model: type[BaseModel], prefix: str, found: dict[type[BaseModel], str]) -> None:
    """Each section under the shortest key that leads to it."""
    fresh = []
    for name, field in model.model_fields.items():
        for section in _sections_in(field.annotation):
            if section not in found and section is not Plan:
                found[section] = prefix + name
                fresh.append(section)
    for section in fresh:
        _find(section, found[section] + ".", found)


def _bounds(metadata: Any) -> Iterator[tuple[str, float]]:
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from _bounds(item.metadata)
        for name in _SIGNS:
            if (limit := getattr(item, name, None)) is not None:
                yield name, limit


def _range(key: str, metadata: Any) -> str:
    """The schema's bounds, narrowed by the limits on a new study."""
    bounds = dict(_bounds(metadata))
    if key in RANGES:
        low, bounds["le"] = RANGES[key]
        bounds = {"ge": low, "le": bounds["le"]} if low else bounds
    if bounds.keys() == {"ge", "le"}:
        return "{ge:,.10g} to {le:,.10g}".format(**bounds)
    return ", ".join(f"{_SIGNS[name]}{limit:,.10g}" for name, limit in bounds.items())


def _values(kind: Any, key: str, keys: dict[type[BaseModel], str], metadata: Any = ()) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _values(arguments[0], key, keys, arguments[1:])
    if origin in (Union, UnionType):
        return " or ".join(_values(a, key, keys, metadata) for a in arguments if a is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return "list"
    if kind is Plan:
        return "mapping"
    if is_section(kind):
        return f"[section](#{keys[kind].replace('.', '')})"
    return f"{_NAMES.get(kind, 'mapping')} {_range(key, metadata)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, BaseModel):
        return ""
    return _written(value)


def _written(value: object) -> str:
    return "`" + yaml.safe_dump([value], default_flow_style=True, width=999).strip()[1:-1] + "`"


def _summary(model: type[BaseModel]) -> str:
    return (model.__doc__ or "").strip().split("\n")[0]


def _table(model: type[BaseModel], keys: dict[type[BaseModel], str]) -> Iterator[str]:
    yield f"\n## {keys[model]}\n"
    guide = _GUIDES.get(keys[model])
    yield _summary(model) + (f" See [{guide}]({guide})." if guide else "") + "\n"
    yield "| Key | Values | Default | Meaning |\n|---|---|---|---|"
    for name, field in model.model_fields.items():
        if is_section(field.annotation) and not field.description:
            continue  # It has a heading of its own.
        key = name if model is StudyConfig else f"{keys[model]}.{name}"
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        values = _values(field.annotation, key, keys, field.metadata)
        yield f"| `{name}` | {values} | {_default(field)} | {meaning} |"


def _dependent_defaults() -> Iterator[str]:
    yield "\n## Defaults that depend on the study\n"
    yield (
        "Every row that fits a study replaces the defaults in the tables below. `secure-fl check` "
        "lists those that apply.\n"
    )
    yield "| For | Defaults |\n|---|---|"
    sites = [{"name": name, "data": "."} for name in "abc"]
    least = {"classes": ["a", "b"], "image_size": [8, 8], "sites": sites}
    listed: list[str] = []
    for where, settings in _EXAMPLES.items():
        study = StudyConfig.model_validate(least | settings)
        found = [each for each in dependent_defaults(study) if each not in listed]
        listed += found
        yield f"| {where} | `{'`, `'.join(found)}` |"


def render() -> str:
    keys: dict[type[BaseModel], str] = {StudyConfig: "Top level"}
    _find(StudyConfig, "", keys)
    top, *rest = keys
    ordered = [top, *sorted(rest, key=keys.__getitem__)]
    lines = [*_dependent_defaults(), *(line for model in ordered for line in _table(model, keys))]
    return INTRODUCTION + "\n".join([*lines, LIMITS])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
