"""Writing a commented starting configuration for given folders."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from secure_fl.config.text import fold_id
from secure_fl.data.cases import some
from secure_fl.data.guess import Guess, guess
from secure_fl.data.labels import is_colour, show
from secure_fl.errors import DataError, InputError

_SIDE = 128
_PATCH = 96
_MOST_CLASSES = 255

_SETTINGS = """\
rounds: 20
seed: 0

# Updates are summed under encryption in cohorts. With 3 or more sites in one, no site sees
# another's update. A faulty or absent site costs the others its whole cohort.
{cohorts}

merge: fca_smooth      # fca_binary | average | none (train alone)
screening: guarded     # ntk | none

# Patient-level differential privacy. It needs patient ids.
# dp: {{epsilon: 8, delta: 1.0e-5}}
"""
_TWO_SITES = """\
cohort_size: all
# With two sites, each can work out the other's update from the sum. The study is refused until
# you add a third site, or both accept that and you change this to true.
allow_peer_visibility: false"""


def _text(value: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", value) and value.lower() != "null"
    return value if plain else json.dumps(value, ensure_ascii=False)


def _list(values: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, values)) + "]"


def _site_names(paths: Sequence[Path]) -> list[str]:
    names: list[str] = []
    for path in paths:
        generic = path.stem.casefold() in ("manifest", "dataset", "data", "classes", "labels")
        written = path.parent.name if generic else path.stem if path.is_file() else path.name
        base = re.sub(r"[^a-z0-9_]+", "-", written.lower()).strip("-_")[:56] or "site"
        options = (base, *(f"{base}-{number}" for number in range(2, len(paths) + 2)))
        names.append(next(name for name in options if name not in names))
    return names


def _label_classes(guesses: Sequence[Guess]) -> list[str]:
    labels = {fold_id(str(c.label)): str(c.label) for g in guesses for c in g.listing.cases}
    if not 2 <= len(labels) <= _MOST_CLASSES:
        raise DataError(
            f"the labels name {len(labels)} class(es) ({some(labels.values())}), and a study takes "
            f"2 to {_MOST_CLASSES}. For masks, use the folders images and labels"
        )
    return [labels[key] for key in sorted(labels, key=lambda k: k.zfill(9 * k.isdecimal()))]


def _mask_classes(guesses: Sequence[Guess]) -> tuple[list[str], str]:
    """Class names, and the sites' `label_map` if the values are not plain indices."""
    named = {v: name for g in reversed(guesses) for v, name in g.listing.label_names.items()}
    seen = [{v for image in g.images for v in image.values} - {0} for g in guesses]
    values = sorted(set(named).union(*seen) - {0})
    binary = all(v in (1, 255, 65535) or is_colour(v) for v in values) and all(
        len(set(image.values) - {0}) < 2 for g in guesses for image in g.images
    )
    if binary and all(sum(map(is_colour, own)) < 2 for own in seen) and len(named) < 3:
        return ["background", named.get(1, "foreground")], ""
    if len(values) > (_MOST_CLASSES - 1 if named else 128):
        raise DataError(
            f"the masks hold {len(values)} different values. Save them without JPEG or smoothing"
        )
    classes = ["background", *(named.get(v, f"class-{i}") for i, v in enumerate(values, 1))]
    if values == list(range(1, len(classes))):
        return classes, ""
    pairs = ", ".join(f"{show(v)}: {_text(n)}" for v, n in zip([0, *values], classes, strict=True))
    return classes, f"    label_map: {{{pairs}}}\n"


def _input_lines(guesses: Sequence[Guess]) -> Iterator[str]:
    first, images = guesses[0], [image for g in guesses for image in g.images]
    usual = np.median([image.shape for image in images], axis=0)
    patches = first.masks and first.dims == 3 and math.prod(usual) > 2 * _PATCH**3
    largest = _SIDE if first.dims == 2 else _PATCH
    scaled = np.minimum(usual, _PATCH) if patches else usual * min(1, largest / usual.max())
    yield "# What the network sees. Larger is more exact, and slower."
    yield f"image_size: {_list(max(16, 16 * round(size / 16)) for size in scaled)}"
    channels = max(image.channels for image in images)
    usual_channels = channels in ((1, 3) if first.dims == 2 else (1,))
    if not usual_channels:
        yield f"channels: {channels}"
    yield "preprocessing:"
    if patches:
        yield "  fit: patches         # train on crops, predict with a sliding window"
        if spacings := [image.spacing for image in images if image.spacing]:
            mark = "" if len(spacings) == len(images) else "# "
            yield f"  {mark}spacing: {_list(np.median(spacings, axis=0).round(4))}   # millimetres"
    else:
        yield "  fit: resize          # patches (segmentation) keeps each image's own size"
    if all(image.is_ct for image in images):
        yield "  window: [-1000, 1000]   # CT: narrow it to the tissue, as [-160, 240] for abdomen"
    else:
        yield "  # window: [-160, 240]   # for CT, in Hounsfield units"
    yield ""
    yield "# resnet18 is pretrained (2D; downloads 45 MB once); unet is not (2D or 3D)."
    yield f"model: {{backbone: {'resnet18' if first.dims == 2 and usual_channels else 'unet'}}}"


def _compose(paths: Sequence[Path], guesses: Sequence[Guess], folder: Path) -> str:
    masks = guesses[0].masks
    classes, label_map = _mask_classes(guesses) if masks else (_label_classes(guesses), "")
    sites = "".join(
        f"  - name: {_text(name)}\n"
        f"    data: {_text(Path(os.path.relpath(path, folder)).as_posix())}"
        f"   # {g.listing.layout}, {len(g.listing.cases)} images\n{label_map}"
        for name, path, g in zip(_site_names(paths), paths, guesses, strict=True)
    )
    lines = [
        "# A secure-fl study, guessed from some of the images. Next: secure-fl check THIS_FILE",
        f"task: {'segmentation' if masks else 'classification'}",
        "# Give the classes their names; the first is the background."
        if masks
        else "# As the labels spell them. To rename one, give the sites a `label_map`.",
        f"classes: {_list(map(_text, classes))}\n",
        *_input_lines(guesses),
        "\n# Paths are relative to this file.",
        f"sites:\n{sites}",
        _SETTINGS.format(cohorts=_TWO_SITES if len(paths) == 2 else "cohort_size: 3"),
    ]
    return "\n".join(lines)


def write_starter(
    data: Sequence[Path], target: Path, *, task: str | None = None, dims: int | None = None
) -> Path:
    """Write `target` for a site in each folder or manifest, and `.rayignore` beside it.

    Neither replaces a file that exists.
    """
    if os.path.lexists(target):
        raise InputError(f"{target}: exists. Move it away, or choose another file with --out")
    if not data or task not in (None, "segmentation", "classification") or dims not in (None, 2, 3):
        raise InputError(
            "Name a folder or manifest for each site, and a valid task and dims if any"
        )
    paths = [path.absolute().parent.resolve() / path.name for path in data]
    guesses = [guess(path, task == "segmentation" if task else None, dims) for path in paths]
    kinds = [f"{g.dims}D {'segmentation' if g.masks else 'classification'}" for g in guesses]
    if len(set(kinds)) > 1:
        found = some(f"{path.name} is {kind}" for path, kind in zip(paths, kinds, strict=True))
        raise DataError(f"the sites' data differs: {found}. Name sites with one kind of data")
    text = _compose(paths, guesses, target.absolute().parent.resolve())
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("x", encoding="utf-8") as file:
        file.write(text)
    if not os.path.lexists(rules := target.with_name(".rayignore")):
        rules.write_bytes((resources.files("secure_fl.config") / "rayignore.txt").read_bytes())
    return target
