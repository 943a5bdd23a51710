"""Writing a commented starting configuration for given folders."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from pydantic import ValidationError

from secure_fl.config.layout import LayoutConfig
from secure_fl.config.outputs import TaskName
from secure_fl.config.text import visible
from secure_fl.data.cases import some
from secure_fl.data.formats.channel_names import are_names
from secure_fl.data.guess import Guess, as_multilabel, guess, lists_findings
from secure_fl.data.labels.mask_values import show
from secure_fl.data.layouts.evidence import require_classes, require_patient_column, require_sites
from secure_fl.data.layouts.manifest import manifest_text
from secure_fl.data.layouts.words import are_class_names
from secure_fl.data.prepare.views import usual_view
from secure_fl.data.starter_classes import Classes, SiteSettings, label_classes, mask_classes
from secure_fl.errors import DataError, InputError
from secure_fl.files.folders import output_folder

Flips = Literal["none", "left-right", "all"]
FLIPS_QUESTION = "Would a mirrored image still be valid, with the same labels?"
_SIDE = 128
_PATCH = 96
_CT_WINDOW = "[-1000, 1000]"

_SETTINGS = """\
rounds: 20
seed: 0

# Updates are summed under encryption in cohorts. With 3 or more sites in one, no site sees
# another's update. A faulty or absent site costs the others its whole cohort.
{cohorts}

# Patient-level differential privacy. It needs patient ids.
# dp: {{epsilon: 8, delta: 1.0e-5}}
"""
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
class Answers:
    """What the user has told `init`. Whatever is left empty is taken from the data."""

    task: TaskName | None = None
    dims: int | None = None
    image: Sequence[str] = ()
    label: Sequence[str] = ()
    patient: Sequence[str] = ()
    flips: Flips | None = None


def _text(value: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", value) and value.lower() != "null"
    return value if plain else json.dumps(value, ensure_ascii=visible(value) != value)


def _list(values: Iterable[object]) -> str:
    return "[" + ", ".join(map(str, values)) + "]"


def _site_names(paths: Sequence[Path]) -> list[str]:
    names: list[str] = []
    for path in paths:
        generic = path.stem.casefold() in ("manifest", "dataset", "data", "classes", "labels")
        written = path.parent.name if generic else path.stem if path.is_file() else path.name
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", written))
        base = re.sub(r"[^a-z0-9_]+", "-", unaccented.casefold()).strip("-_")[:56] or "site"
        options = (base, *(f"{base}-{number}" for number in range(2, len(paths) + 2)))
        names.append(next(name for name in options if name not in names))
    return names


def _channel_names(guesses: Sequence[Guess]) -> tuple[str, ...]:
    return next((found.channels for found in guesses if found.channels), ())


def _window_line(ct: Sequence[bool]) -> str:
    """`ct` says of each channel whether it is CT."""
    if not any(ct):
        return "  # window: [-160, 240]   # for CT, in Hounsfield units"
    window = _CT_WINDOW if all(ct) else _list(_CT_WINDOW if is_ct else "null" for is_ct in ct)
    return f"  window: {window}   # CT: narrow it to the tissue, as [-160, 240] for abdomen"


def _input_lines(guesses: Sequence[Guess]) -> Iterator[str]:
    first, images = guesses[0], [image for g in guesses for image in g.images]
    usual = np.median([image.shape for image in images], axis=0)
    patches = first.task == "segmentation" and first.dims == 3 and math.prod(usual) > 2 * _PATCH**3
    largest = _SIDE if first.dims == 2 else _PATCH
    scaled = np.minimum(usual, _PATCH) if patches else usual * min(1, largest / usual.max())
    yield "# What the network sees. Larger is more exact, and slower."
    yield f"image_size: {_list(max(16, 16 * round(size / 16)) for size in scaled)}"
    channels = max(len(image.ct) for image in images)
    usual_channels = channels in ((1, 3) if first.dims == 2 else (1,))
    if not usual_channels:
        yield f"channels: {channels}"
    names = _channel_names(guesses)
    names = names if len(names) == channels else ()
    # Sites may hold their channels in different orders.
    alike = [image.ct for g in guesses if g.channels == names or not names for image in g.images]
    ct = [all(own[c : c + 1] == (True,) for own in alike) for c in range(channels)]
    if are_names(names):
        listed = json.dumps(list(names), ensure_ascii=False)
        yield f"channel_names: {listed}   # every site's channels are checked against these"
    elif channels not in (1, 3):
        yield "# channel_names: [...]   # name the channels, so that every site's are checked"
    yield "preprocessing:"
    if patches:
        yield "  fit: patches         # train on crops, predict with a sliding window"
        if spacings := [image.spacing for image in images if image.spacing]:
            mark = "" if len(spacings) == len(images) else "# "
            yield f"  {mark}spacing: {_list(np.median(spacings, axis=0).round(4))}   # millimetres"
    else:
        yield "  fit: resize          # patches (segmentation) keeps each image's own size"
    yield _window_line(ct)
    yield ""
    yield "# resnet18 is pretrained (2D; downloads 45 MB once); unet is not (2D or 3D)."
    yield f"model: {{backbone: {'resnet18' if first.dims == 2 and usual_channels else 'unet'}}}"


def _flip_lines(flips: Flips | None, guesses: Sequence[Guess]) -> Iterator[str]:
    dims, view = guesses[0].dims, usual_view([image.view for g in guesses for image in g.images])
    across = int(np.abs(view[::3]).argmax()) if view else 0
    sideways, every = [1] if dims == 2 else [across], list(range(dims))
    setting = f"training: {{augmentation: {{flip_axes: {every if flips == 'all' else sideways}}}}}"
    if flips is None:
        yield f"\n# {FLIPS_QUESTION} Not if left and right matter."
        yield f"# If so, flips help: this line mirrors left and right, and {every} every axis."
        yield f"# {setting}"
    elif flips != "none":
        yield f"\n# Training mirrors images at random.\n{setting}"


def _site_lines(name: str, data: str, found: Guess, site: SiteSettings) -> Iterator[str]:
    yield f"  - name: {_text(name)}"
    yield f"    data: {_text(data)}   # {len(found.listing.cases)} images"
    if site.label_map:
        keys = (show(key) if isinstance(key, int) else _text(key) for key in site.label_map)
        pairs = (f"{k}: {_text(v)}" for k, v in zip(keys, site.label_map.values(), strict=True))
        yield f"    label_map: {{{', '.join(pairs)}}}"
    if site.ignore_values:
        yield f"    ignore_values: {_list(map(show, site.ignore_values))}   # not annotated"
    if site.annotates:
        yield f"    annotates: {_list(map(_text, site.annotates))}"


def _compose(
    data: dict[str, str], guesses: Sequence[Guess], classes: Classes, flips: Flips | None
) -> str:
    task = guesses[0].task
    regions = [f"  {_text(n)}: {_list(map(_text, own))}" for n, own in classes.regions.items()]
    sites = zip(data, data.values(), guesses, classes.sites, strict=True)
    lines = [
        "# A secure-fl study, guessed from some of the images. Next: secure-fl check THIS_FILE",
        f"task: {task}",
        f"# {_ABOUT_CLASSES[task]}",
        f"classes: {_list(map(_text, classes.names))}",
        *(
            ["# What the network finds: unions of classes.", "regions:", *regions]
            if regions
            else []
        ),
        "",
        *_input_lines(guesses),
        *_flip_lines(flips, guesses),
        "\n# Paths are relative to this file.\nsites:",
        *(line for site in sites for line in _site_lines(*site)),
        "",
        _SETTINGS.format(cohorts=_TWO_SITES if len(data) == 2 else "cohort_size: 3"),
    ]
    return "\n".join(lines)


def _layout(answers: Answers) -> LayoutConfig:
    allowed = (
        answers.task in (None, *get_args(TaskName))
        and answers.dims in (None, 2, 3)
        and answers.flips in (None, *get_args(Flips))
    )
    if not allowed:
        raise InputError("Give a valid task, dims and flips, or leave them out")
    try:
        LayoutConfig(label=tuple(answers.patient))
        return LayoutConfig(image=tuple(answers.image), label=tuple(answers.label))
    except ValidationError:
        raise InputError(
            "--image, --label and --patient take a column, or a pattern inside the site's folder. "
            "Remove any that is empty, or has a leading `/` or `..`"
        ) from None


def _guesses(paths: Sequence[Path], answers: Answers) -> list[Guess]:
    layout = _layout(answers)
    guesses = [guess(path, answers.task, answers.dims, layout, answers.patient) for path in paths]
    if unused := set(answers.patient) - {found.layout.patient for found in guesses}:
        raise InputError(
            f"--patient {min(unused)}: fits no site. Name a column of a table that has no "
            "`patient` column; for a folder, put `{patient}` in --image"
        )
    if {found.task for found in guesses} == {"classification", "multilabel"}:
        guesses = list(map(as_multilabel, paths, guesses))
    kinds = [f"{found.dims}D {found.task}" for found in guesses]
    if len(set(kinds)) > 1:
        found = some(f"{path.name} is {kind}" for path, kind in zip(paths, kinds, strict=True))
        raise DataError(f"the sites' data differs: {found}. Name sites with one kind of data")
    listings = [found.listing for found in guesses]
    require_sites(paths, listings)
    if guesses[0].task != "segmentation":
        require_classes(paths, listings, stated=bool(answers.task))
    for path, listing in zip(paths, listings, strict=True):
        require_patient_column(path, listing)
        if answers.task == "classification" and lists_findings(listing):
            raise DataError(
                f"{path}: gives some images several labels, as in `a|b`, or none. Give --task "
                "multilabel, or one class to each image"
            )
    return guesses


def _absolute(path: Path) -> Path:
    """Resolve a path, but keep the name of a link at its end: the site is named after it."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _needs_manifest(found: Guess) -> bool:
    return found.listing.inferred or found.layout != LayoutConfig()


def _write_new(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(
        path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)
    ) as file:
        file.write(text)


def _notes(name: str, found: Guess, manifest: Path | None) -> Iterator[str]:
    yield f"{name}: {len(found.listing.cases)} images; {found.listing.layout}"
    left_out = "left out: " if manifest else ""
    yield from (f"{name}: {left_out}{text}" for text in found.concerns.problems[:5])
    yield from (f"{name}: {text}" for text in found.concerns.warnings)
    tops = {case.name.partition("/")[0] for case in found.listing.cases if "/" in case.name}
    if found.listing.inferred and len(tops) > 1 and are_class_names(tops):
        yield f"{name}: to tell {some(sorted(tops), 3)} apart instead, give --task classification"
    if manifest:
        yield (
            f"{name}: look over {manifest}, above all who is one patient. It names patients and "
            "files, so keep it at the site"
        )


def write_starter(
    data: Sequence[Path], target: Path, answers: Answers, tell: Callable[[str], None]
) -> Path:
    """Write `target` for a site in each folder or manifest, and `.rayignore` beside it.

    A site whose layout was worked out or stated also gets a manifest, in a folder beside
    `target`. No file that exists is replaced. `tell` is given what the user should look over.
    """
    if os.path.lexists(target):
        raise InputError(f"{target}: exists. Move it away, or choose another file with --out")
    paths = list(map(_absolute, data))
    guesses = _guesses(paths, answers)
    classes = (mask_classes if guesses[0].task == "segmentation" else label_classes)(guesses)
    folder, sites = target.parent.resolve(), dict(zip(_site_names(paths), guesses, strict=True))
    lists = folder / f"{target.stem}-manifests"
    manifests = {name: lists / f"{name}.csv" for name in sites if _needs_manifest(sites[name])}
    texts = {path: manifest_text(sites[name].listing, lists) for name, path in manifests.items()}
    if taken := [path for path in texts if os.path.lexists(path)]:
        raise InputError(f"{taken[0]}: exists. Move it away, or choose another study with --out")
    sources = {
        name: Path(os.path.relpath(manifests.get(name, path), folder)).as_posix()
        for name, path in zip(sites, paths, strict=True)
    }
    study = _compose(sources, guesses, classes, answers.flips)
    with output_folder(folder):
        for path, text in texts.items():
            _write_new(path, text, 0o600)
        _write_new(target, study, 0o666)
        if not os.path.lexists(rules := target.with_name(".rayignore")):
            rules.write_bytes((resources.files("secure_fl.config") / "rayignore.txt").read_bytes())
    for name, found in sites.items():
        for note in _notes(name, found, manifests.get(name)):
            tell(note)
    for note in classes.notes:
        tell(note)
    return target
