"""A look at one site's data, from which `init` writes a configuration."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from secure_fl.config.data import PreprocessingConfig
from secure_fl.config.layout import LayoutConfig
from secure_fl.config.outputs import TaskName
from secure_fl.config.text import fold_id
from secure_fl.data.cases import Case, Concerns, Listing, NoLabels, UnclearMasks
from secure_fl.data.formats.channel_names import channel_tags
from secure_fl.data.formats.files import suffix_of
from secure_fl.data.formats.masks import read_mask
from secure_fl.data.formats.scan import Scan, Unusable
from secure_fl.data.labels.classes import NO, YES, findings_in, mark_in
from secure_fl.data.labels.mask_labels import is_default_name, is_stack
from secure_fl.data.labels.mask_values import is_paint, numbers_of, solid_values, values_in
from secure_fl.data.layouts.patients import key_of
from secure_fl.data.layouts.recognise import Wanted, find_cases
from secure_fl.data.prepare.slices import read_flat_or_volume
from secure_fl.data.prepare.views import Turn, View, view_of
from secure_fl.errors import DataError

LOOKED_AT = {2: 200, 3: 12}


@dataclass(frozen=True, repr=False)
class ImageSummary:
    """What one image and its masks say about the settings."""

    case: Case
    channels: int
    values: frozenset[int]
    """The mask values, other than 0, that the files give no name."""
    names: tuple[str, ...]
    """The names of the segments that its masks mark."""
    view: View = ()

    @property
    def patient(self) -> str:
        return key_of(self.case)


@dataclass(frozen=True, repr=False)
class Guess:
    task: TaskName
    dims: int
    listing: Listing
    images: list[ImageSummary]
    """A summary for each case in an evenly spread sample."""
    concerns: Concerns
    """The problems and warnings that came up while the cases were listed."""
    layout: LayoutConfig

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels' names, if several patients all give the same. Else they may be ids."""
        names = {i.case.channels or channel_tags(i.case.images) for i in self.images}
        several = len({image.patient for image in self.images}) > 1
        return names.pop() if len(names) == 1 and several else ()


def _names_masks(listing: Listing, source: Path) -> bool:
    def is_mask(path: Path) -> bool:
        # A class may happen to have a folder of its name beside the manifest.
        is_series = path.is_dir() and path.parent not in (source, source.parent)
        return bool(suffix_of(path) or path.is_file() or is_series)

    return any(is_mask(file.path) for case in listing.cases[:10] for file in case.masks)


def lists_findings(listing: Listing) -> bool:
    """Whether some image has several labels, or none."""
    labels: dict[object, set[str]] = defaultdict(set)
    cells = set()
    for case in listing.cases:
        if isinstance(case.label, str):
            labels[case.images].update(map(fold_id, findings_in(case.label, "|")))
            cells.add(case.label)
            continue
        marks = list(map(mark_in, case.label.values()))
        if sum(mark in YES for mark in marks) != 1 or not set(marks) <= YES | NO | {""}:
            return True
    # `a, b` is one class, unless both `a` and `b` also occur without the other.
    parts = [frozenset(map(fold_id, findings_in(cell))) for cell in cells]
    shared = any(len(one) > 1 and all({part} in parts for part in one) for one in parts)
    listed = any(cell.startswith("[") for cell in cells)
    return shared or listed or any(len(own) > 1 for own in labels.values())


def _attempt(path: Path, wanted: Wanted) -> tuple[TaskName, Listing, Concerns]:
    concerns = Concerns()
    return wanted.task, find_cases(path, wanted, concerns), concerns


def _list(
    path: Path, task: TaskName | None, dims: int, layout: LayoutConfig
) -> tuple[TaskName, Listing, Concerns]:
    if task:
        return _attempt(path, Wanted(task, dims, layout))
    with suppress(NoLabels):
        if layout.labels or not any("{class}" in text for text in layout.images):
            found = _attempt(path, Wanted("segmentation", dims, layout))
            if _names_masks(found[1], path) or not found[1].listed:
                return found
    found = _attempt(path, Wanted("classification", dims, layout))
    return _attempt(path, Wanted("multilabel", dims, layout)) if lists_findings(found[1]) else found


def _unnamed_values(mask: Scan) -> set[int]:
    if is_stack(mask):
        return {each.number for each in mask.segments if is_default_name(each.name)} - {0}
    numbers = numbers_of(mask)
    values = values_in(numbers)
    if len(values) > 4 and values[-1] >= 250:
        near_white = sum(240 <= value <= 255 for value in values) > 2 and not is_paint(values[1])
        if near_white or 2 * len(solid_values(numbers)) < len(values):
            raise DataError(
                f"a mask holds {len(values)} different values, as JPEG or smoothing leaves them, "
                "and those are no classes. Save the masks without JPEG or smoothing"
            )
    named = {segment.value for segment in mask.segments if not is_default_name(segment.name)}
    return set(values) - named - {0}


def _summary(case: Case, dims: int) -> ImageSummary:
    scan = read_flat_or_volume(case.images, dims, bool(case.masks), case.channels)
    seen = Turn.of(scan, PreprocessingConfig()).scan(scan)
    values: set[int] = set()
    names = []
    for file in case.masks:
        if file.structure and not file.tentative:
            continue
        try:
            mask = read_mask(file.path, scan.geometry)
            values |= _unnamed_values(mask)
        except Unusable as error:
            raise Unusable(f"its mask {file.path.name} {error}") from None
        except DataError as error:
            raise DataError(f"{file.path}: {error}") from None
        for segment in mask.segments:
            if not is_default_name(segment.name) and np.any(
                mask.array[segment.layer] == segment.value
            ):
                names.append(segment.name)
    return ImageSummary(case, len(scan.array), frozenset(values), tuple(names), view_of(seen))


def _look(listing: Listing, dims: int, causes: list[str]) -> Iterator[ImageSummary]:
    for case in listing.cases[:: -(-len(listing.cases) // LOOKED_AT[dims]) or 1]:
        try:
            yield _summary(case, dims)
        except Unusable as error:
            causes.append(f"{case.name}: {error}")


def _guess(path: Path, task: TaskName | None, dims: int | None, layout: LayoutConfig) -> Guess:
    """Try volumes first, since each slice of a DICOM series would pass as a 2D image."""
    causes = []
    for axes in (dims,) if dims else (3, 2):
        try:
            found, listing, concerns = _list(path, task, axes, layout)
        except Unusable as error:
            causes.append(f"{path}: {error}")
            # The slices of a series whose masks cannot be paired are not images of some class.
            task = "segmentation" if isinstance(error, UnclearMasks) else task
            continue
        own = list(concerns.problems)
        if images := list(_look(listing, axes, own)):
            return Guess(found, axes, listing, images, concerns, layout)
        causes += [f"no image in {path} can be used. {own[0]}"]
    raise DataError(([cause for cause in causes if "`image_size`" not in cause] or causes)[-1])


def guess(
    path: Path,
    task: TaskName | None,
    dims: int | None,
    layout: LayoutConfig,
    patients: Sequence[str],
) -> Guess:
    """Work out a site's task and number of axes, and sample its images.

    `patients` are the columns of ids that the user named for all sites. This site takes the first
    that its table has.
    """
    for column in sorted(patients, key=lambda name: name.casefold() == "none"):
        with suppress(DataError):
            return _guess(path, task, dims, layout.model_copy(update={"patient": column}))
    return _guess(path, task, dims, layout)


def as_multilabel(path: Path, found: Guess) -> Guess:
    _, listing, concerns = _attempt(path, Wanted("multilabel", found.dims, found.layout))
    return replace(found, task="multilabel", listing=listing, concerns=concerns)
