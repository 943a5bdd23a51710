"""Writing a commented starting configuration for given folders."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from pydantic import ValidationError

from secure_fl.config.base import spell
from secure_fl.config.dp import STARTER_CAP
from secure_fl.config.layout import LayoutConfig
from secure_fl.config.outputs import TaskName
from secure_fl.config.study import StudyConfig
from secure_fl.data.cases import some
from secure_fl.data.formats.channel_names import are_names
from secure_fl.data.guess import LOOKED_AT, Guess, as_multilabel, guess, lists_findings
from secure_fl.data.layouts.evidence import require_classes, require_patient_column, require_sites
from secure_fl.data.layouts.manifest import manifest_text
from secure_fl.data.layouts.words import are_class_names
from secure_fl.data.measure import preview_of
from secure_fl.data.prepare.views import usual_view
from secure_fl.data.starter_classes import Classes, SiteSettings, label_classes, mask_classes
from secure_fl.data.starter_text import Flips, Outline, Setting, compose, flip_setting
from secure_fl.errors import DataError, InputError
from secure_fl.files.folders import output_folder
from secure_fl.planning.plan import explained, plan_from

_GPU_ROUNDS = 200
BETWEEN_HOSPITALS = 3.0
"""The epsilon of a study that is written from names. The starter cap holds five such studies."""
_BACKGROUND = ("background", "bg")
_FLAGS = {"classes": "--classes", "sites": "--sites", "dp": "--epsilon", "planning": "--device"}


@dataclass(frozen=True)
class Answers:
    """What the user has told `init`. Whatever is left empty is taken from the data."""

    task: TaskName | None = None
    dims: int | None = None
    image: Sequence[str] = ()
    label: Sequence[str] = ()
    patient: Sequence[str] = ()
    flips: Flips | None = None
    device: Literal["cpu", "gpu"] = "cpu"
    epsilon: float | None = None

    @property
    def rounds(self) -> int:
        return _GPU_ROUNDS if self.device == "gpu" and self.epsilon is None else 20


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


def _study(
    task: TaskName, classes: Classes, data: Mapping[str, str], answers: Answers, **settings: Any
) -> StudyConfig:
    """Return what is known so far, as a study without `image_size`."""
    sites = [
        {"name": name, "data": path, **site.as_settings()}
        for (name, path), site in zip(data.items(), classes.sites, strict=True)
    ]
    known = {
        "task": task,
        "classes": classes.names,
        "regions": classes.regions or None,
        "sites": sites,
        "rounds": answers.rounds,
        "allow_peer_visibility": True,
        "planning": {"device": answers.device, "dims": answers.dims},
        "dp": None if answers.epsilon is None else {"epsilon": answers.epsilon},
    }
    try:
        return StudyConfig.model_validate(known | settings)
    except ValidationError as error:
        first = error.errors()[0]
        place = _FLAGS.get(str(first["loc"][0]), spell(first["loc"])) if first["loc"] else ""
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "string_pattern_mismatch":
            cause = f"{first['input']!r} is not a name. Use up to 63 letters, digits, `-` and `_`"
        raise InputError(f"{place}: {cause}".removeprefix(": ")) from None


def _channel_settings(guesses: Sequence[Guess]) -> tuple[dict[str, Any], list[Setting]]:
    count = max(image.channels for found in guesses for image in found.images)
    names = next((found.channels for found in guesses if found.channels), ())
    if len(names) == count and are_names(names):
        listed = json.dumps(list(names), ensure_ascii=False)
        comment = "Every site's channels are checked against these."
        return {"channel_names": names}, [Setting("channel_names", listed, comment)]
    if count in ((1, 3) if guesses[0].dims == 2 else (1,)):
        return {}, []
    comment = "Name the channels in `channel_names` instead, so that every site's are checked."
    return {"channels": count}, [Setting("channels", str(count), comment)]


def _survey_settings(answers: Answers, dims: int | None) -> Iterator[Setting]:
    comment = (
        "This study has no `image_size`, so it begins with an encrypted survey of all sites, and "
        "plans its size, spacing, scaling and network itself. What you state here always wins. "
        "Write `gpu` only if every site has one. `gigabytes` and `hours` limit the training."
    )
    yield Setting("planning.device", answers.device, comment)
    if dims:
        yield Setting("planning.dims", str(dims), "A 2D or a 3D network.")


def _common_settings(answers: Answers) -> Iterator[Setting]:
    private = answers.epsilon is not None
    yield Setting("rounds", str(answers.rounds), "Rounds of training and merging.")
    dp = f"{{epsilon: {answers.epsilon or BETWEEN_HOSPITALS:g}, delta: 1.0e-5}}"
    comment = (
        "Patient-level differential privacy, which a hospital's starter policy requires. It needs "
        f"patient ids. All of a site's studies share its lifetime cap, at first {STARTER_CAP:g}."
    )
    comment += " For settings that suit it, run `init` with --epsilon." * (not private)
    yield Setting("dp", dp, comment, private)


def _settings_for(
    guesses: Sequence[Guess], classes: Classes, data: Mapping[str, str], answers: Answers
) -> Iterator[Setting]:
    """Plan from the data. Under DP only the noised survey may do that."""
    first, (channels, settings) = guesses[0], _channel_settings(guesses)
    planning = {"device": answers.device, "dims": answers.dims or (2 if first.dims == 2 else None)}
    study = _study(first.task, classes, data, answers, planning=planning, **channels)
    yield from settings
    if answers.epsilon is None:
        # A 2D study may cut up volumes, of which as few are read as for a 3D one.
        is_flat = not any(image.view for found in guesses for image in found.images)
        most = dict.fromkeys((2, 3), LOOKED_AT[first.dims if is_flat else 3])
        total = np.sum([preview_of(study, site, most) for site in study.sites], axis=0)
        dims = len(plan_from(total, study).image_size)
        yield from (Setting(*each) for each in explained(total, study))
    else:
        dims = answers.dims or (2 if study.outputs.per_pixel else first.dims)
        yield from _survey_settings(answers, dims)
    view = usual_view([image.view for found in guesses for image in found.images])
    yield from flip_setting(answers.flips, dims, int(np.abs(view[::3]).argmax()) if view else None)
    yield from _common_settings(answers)


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target}: exists. Move it away, or choose another file with --out")


def _write_study(target: Path, outline: Outline) -> None:
    _write_new(target, compose(outline), 0o666)
    if not os.path.lexists(rules := target.with_name(".rayignore")):
        rules.write_bytes((resources.files("secure_fl.config") / "rayignore.txt").read_bytes())


def write_starter(
    data: Sequence[Path], target: Path, answers: Answers, tell: Callable[[str], None]
) -> Path:
    """Write `target` for a site in each folder or manifest, and `.rayignore` beside it.

    A site whose layout was worked out or stated also gets a manifest, in a folder beside
    `target`. No file that exists is replaced. `tell` is given what the user should look over.
    """
    _refuse_existing(target)
    paths = list(map(_absolute, data))
    guesses = _guesses(paths, answers)
    task = guesses[0].task
    classes = (mask_classes if task == "segmentation" else label_classes)(guesses)
    folder, sites = target.parent.resolve(), dict(zip(_site_names(paths), guesses, strict=True))
    lists = folder / f"{target.stem}-manifests"
    manifests = {name: lists / f"{name}.csv" for name in sites if _needs_manifest(sites[name])}
    texts = {path: manifest_text(sites[name].listing, lists) for name, path in manifests.items()}
    if taken := [path for path in texts if os.path.lexists(path)]:
        raise InputError(f"{taken[0]}: exists. Move it away, or choose another study with --out")
    sources = {
        name: str(manifests.get(name, path)) for name, path in zip(sites, paths, strict=True)
    }
    _study(task, classes, sources, answers)  # A bad flag is refused before anything is written.
    with output_folder(folder):
        for path, text in texts.items():
            _write_new(path, text, 0o600)
        outline = Outline(
            "A secure-fl study, guessed from some of the images. Next: secure-fl check THIS_FILE",
            task,
            classes,
            {name: Path(os.path.relpath(own, folder)).as_posix() for name, own in sources.items()},
            list(_settings_for(guesses, classes, sources, answers)),
            {name: f"{len(found.listing.cases)} images" for name, found in sites.items()},
        )
        _write_study(target, outline)
    for name, found in sites.items():
        for note in _notes(name, found, manifests.get(name)):
            tell(note)
    for note in classes.notes:
        tell(note)
    return target


def write_from_names(
    names: Sequence[str], sites: Sequence[str], target: Path, answers: Answers
) -> Path:
    """Write a study that configures itself, from the names of its classes and sites alone."""
    _refuse_existing(target)
    if _layout(answers) != LayoutConfig() or answers.patient:
        raise InputError("--image, --label and --patient describe data. Leave them out")
    if answers.flips not in (None, "none") and not answers.dims:
        raise InputError("--flips: the axes depend on the network. Give --dims as well")
    task = answers.task or "segmentation"
    if task == "segmentation" and names[0].casefold() not in _BACKGROUND:
        names = ["background", *names]
    data = {name: f"data/{name}" for name in sites}
    if len(data) < len(sites):
        raise InputError("--sites: a name is listed twice. Give each site its own")
    classes = Classes(list(names), [SiteSettings() for _ in sites])
    _study(task, classes, data, answers)
    comment = "If a scan has several channels, name them. Under DP they must be named."
    settings = [
        Setting("channel_names", "[T1, T2]", comment, active=False),
        *_survey_settings(answers, answers.dims),
        *(flip_setting(answers.flips, answers.dims, None) if answers.dims else ()),
        *_common_settings(answers),
    ]
    heading = "A secure-fl study that configures itself. Next: secure-fl plan THIS_FILE --out plan"
    remarks = dict.fromkeys(sites, "only for a simulation: a hospital names its own data")
    with output_folder(target.parent.resolve()):
        _write_study(target, Outline(heading, task, classes, data, settings, remarks))
    return target
