"""A summary of one site's data, and its contact sheet."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import SIDES, Concerns
from secure_fl.data.formats.scan import by
from secure_fl.data.layouts.split import KeptSplit, read_kept
from secure_fl.data.sheet import save_sheet, tile
from secure_fl.data.survey import Survey, survey_site
from secure_fl.errors import InputError

SHEET = "contact-sheet.png"
_TILES = 24


@dataclass(frozen=True, repr=False)
class SiteCheck:
    """What `check` found at one site. It names files and patients, so it should stay there."""

    name: str
    problems: tuple[str, ...]
    """Each one would stop a study."""
    warnings: tuple[str, ...] = ()
    layout: str = "unknown layout"
    patients: dict[str, int] = field(default_factory=dict)
    """How many patients are in train, val and test."""
    images: dict[str, int] = field(default_factory=dict)
    """How many usable images are in train, val and test."""
    classes: dict[str, int] = field(default_factory=dict)
    """How many images show each class."""
    sizes: str = ""
    contact_sheet: Path | None = None


def _range(shapes: list[tuple[float, ...]]) -> str:
    low, high = by(np.min(shapes, axis=0).round(3)), by(np.max(shapes, axis=0).round(3))
    return low if low == high else f"{low} to {high}"


def _sizes(survey: Survey) -> str:
    grids = [entry.origin.grid for entry in survey.entries]
    if not grids:
        return ""
    spacings = [grid.spacing for grid in grids if grid.spacing]
    spacing = f"spacing {_range(spacings)} mm" if spacings else "no spacing stated"
    return f"{_range([grid.shape for grid in grids])} pixels, {spacing}"


def _draw(config: StudyConfig, survey: Survey, path: Path) -> Path | None:
    masks = config.outputs.per_pixel
    tiles = []
    for number in sorted(np.random.default_rng(0).permutation(len(survey.entries))[:_TILES]):
        entry = survey.entries[number]
        shown = " + ".join(config.classes[index] for index in entry.classes) or "no finding"
        caption = ("" if masks else f"{shown}: ") + Path(entry.origin.name).name
        tiles.append(tile(entry.sample.pixels, entry.sample.label, caption))
    if not tiles:
        return None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_sheet(tiles, config.classes[1:] if masks else (), path)
    except OSError as error:
        survey.concerns.warnings.append(f"{path}: {error.strerror}, so there is no contact sheet")
        return None
    return path


def _kept(home: Path, concerns: Concerns) -> KeptSplit:
    try:
        return read_kept(home)
    except InputError as error:
        concerns.problems.append(str(error))
        return KeptSplit()


def check_site(
    config: StudyConfig, site: SiteConfig, home: Path, sheet: Path
) -> tuple[SiteCheck, Survey]:
    """Read a site's data as a study would. It writes the contact sheet."""
    before = Concerns()
    try:
        survey = survey_site(config, site, _kept(home, before), home)
        for entry in survey.entries:
            # A lasting cache checks each file when it is first used, and mends it.
            _ = entry.sample.counts
    except InputError as error:
        return SiteCheck(site.name, (*before.problems, str(error))), Survey()
    drawn = _draw(config, survey, sheet)
    patients = Counter(survey.sides.values())
    images = Counter(survey.sides[entry.key] for entry in survey.entries)
    classes = Counter(index for entry in survey.entries for index in entry.classes)
    report = SiteCheck(
        site.name,
        (*before.problems, *survey.concerns.problems),
        tuple(survey.concerns.warnings),
        survey.layout,
        {side: patients[side] for side in SIDES},
        {side: images[side] for side in SIDES},
        {name: classes[index] for index, name in enumerate(config.classes)},
        _sizes(survey),
        drawn,
    )
    return report, survey
