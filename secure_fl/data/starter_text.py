"""The text of a starting configuration, with its comments."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from secure_fl.config.outputs import TaskName
from secure_fl.config.text import visible
from secure_fl.data.labels.mask_values import show
from secure_fl.data.starter_classes import Classes, SiteSettings

Flips = Literal["none", "left-right", "all"]
FLIPS_QUESTION = "Would a mirrored image still be valid, with the same labels?"

_COHORTS = """\
# Updates are summed under encryption in cohorts. With 3 or more sites in one, no site sees
# another's update. A faulty or absent site costs the others its whole cohort."""
_TWO_SITES = """\
cohort_size: all
# With two sites, each can work out the other's update from the sum. The study is refused until
# you add a third site, or both accept that and you change this to true.
allow_peer_visibility: false"""
_ABOUT_CLASSES: dict[TaskName, str] = {
    "segmentation": "The first is the background. To rename one that the masks name, give the\n"
    "# sites a `label_map` from the old name to the new.",
    "classification": "As the labels spell them. To rename one, give the sites a `label_map`.",
    "multilabel": "An image may show several. To rename one, give the sites a `label_map`.",
}


@dataclass(frozen=True)
class Setting:
    key: str
    """Dotted, with at most one dot."""
    value: str
    comment: str
    active: bool = True
    """Otherwise it is only suggested, in a comment."""


@dataclass(frozen=True)
class Outline:
    """All that a starting configuration says."""

    heading: str
    task: TaskName
    classes: Classes
    data: Mapping[str, str]
    """For each site's name, its path."""
    settings: Sequence[Setting]
    remarks: Mapping[str, str] = field(default_factory=dict)
    """A comment on a site's data."""


def _text(value: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", value) and value.lower() != "null"
    return value if plain else json.dumps(value, ensure_ascii=visible(value) != value)


def _list(values: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, values)) + "]"


def flip_setting(flips: Flips | None, dims: int, across: int | None) -> Iterator[Setting]:
    """`across` is the axis of a volume that runs from left to right, or None for a flat image."""
    # A slice's rows are a volume's second axis, and its columns the first.
    in_slice = [1] if across is None else [1 - across] * (across < 2)
    sideways, every = in_slice if dims == 2 else [across or 0], list(range(dims))
    key, value = "training.augmentation", f"{{flip_axes: {every if flips == 'all' else sideways}}}"
    if flips is None:
        advice = f"If so, flips help: this line mirrors left and right, and {every} every axis."
        yield Setting(key, value, f"{FLIPS_QUESTION} Not if left and right matter. {advice}", False)
    elif flips != "none":
        yield Setting(key, value, "Training mirrors images at random.")


def _setting_lines(settings: Iterable[Setting]) -> Iterator[str]:
    sections = defaultdict(list)
    for setting in settings:
        sections[setting.key.partition(".")[0]].append(setting)
    for section, own in sections.items():
        indent = "  " * ("." in own[0].key)
        yield ""
        if indent:
            # An empty section is an error, so one without an active setting is a comment too.
            yield "# " * (not any(each.active for each in own)) + f"{section}:"
        for each in own:
            yield from (f"{indent}# {line}" for line in textwrap.wrap(each.comment, 94))
            yield "# " * (not each.active) + f"{indent}{each.key.rpartition('.')[2]}: {each.value}"


def _site_lines(name: str, data: str, remark: str, site: SiteSettings) -> Iterator[str]:
    yield f"  - name: {_text(name)}"
    yield f"    data: {_text(data)}" + f"   # {remark}" * bool(remark)
    if site.label_map:
        keys = (show(key) if isinstance(key, int) else _text(key) for key in site.label_map)
        pairs = (f"{k}: {_text(v)}" for k, v in zip(keys, site.label_map.values(), strict=True))
        yield f"    label_map: {{{', '.join(pairs)}}}"
    if site.ignore_values:
        yield f"    ignore_values: {_list(map(show, site.ignore_values))}   # not annotated"
    if site.annotates:
        yield f"    annotates: {_list(map(_text, site.annotates))}"


def compose(outline: Outline) -> str:
    classes = outline.classes
    regions = [f"  {_text(n)}: {_list(map(_text, own))}" for n, own in classes.regions.items()]
    lines = [
        f"# {outline.heading}",
        f"task: {outline.task}",
        f"# {_ABOUT_CLASSES[outline.task]}",
        f"classes: {_list(map(_text, classes.names))}",
        *["# What the network finds: unions of classes.", "regions:", *regions] * bool(regions),
        *_setting_lines(outline.settings),
        "\n# Paths are relative to this file.\nsites:",
    ]
    for (name, data), site in zip(outline.data.items(), classes.sites, strict=True):
        lines += _site_lines(name, data, outline.remarks.get(name, ""), site)
    cohorts = _TWO_SITES if len(outline.data) == 2 else "cohort_size: 3"
    return "\n".join([*lines, "", _COHORTS, cohorts, "", "seed: 0", ""])
