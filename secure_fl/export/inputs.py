"""Which of the files given to `predict` make one image, and what its result is called."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from secure_fl.config.data import channel_key
from secure_fl.config.text import visible
from secure_fl.data.cases import Concerns, some
from secure_fl.data.formats.channel_names import is_numbered, named_channel, order_by_paths
from secure_fl.data.formats.channels import UNCONFIRMED
from secure_fl.data.formats.files import (
    channel_of,
    is_dicom,
    is_read_as_dicom,
    result_name,
    stem_of,
    suffix_of,
)
from secure_fl.data.formats.scan import Scan, Unusable
from secure_fl.data.layouts.descriptions import channels_of, read_dataset_json
from secure_fl.data.layouts.walk import find_images, is_series
from secure_fl.data.prepare.slices import read_image
from secure_fl.data.prepare.units import Units, compare_units
from secure_fl.errors import DataError, InputError
from secure_fl.export.description import Description

_LOG = logging.getLogger("secure_fl")
_SEG = ".seg.dcm"


@dataclass(frozen=True)
class Job:
    """One image, and where its result goes within the folder of results."""

    files: tuple[Path, ...]
    target: Path = Path()
    from_folder: bool = False
    """The files were found in a folder, so nobody has put them in order."""
    as_seg: bool = False


def warn(text: str) -> None:
    _LOG.warning("%s", visible(text))


def check_units(description: Description, owners: Mapping[Units, str]) -> list[str]:
    """Refuse images in other units than a model's window is set for. Returns any warnings."""
    concerns = Concerns()
    for units, owner in owners.items():
        both = {description.units: "the model's images were", units: owner}
        compare_units(both, description.recipe.preprocessing, concerns)
    if concerns.problems:
        raise DataError("\n  ".join(concerns.problems))
    return concerns.warnings


def _in_folder(folder: Path, dims: int, whole_series: bool) -> list[Job]:
    items = find_images(folder, dims, concerns := Concerns())
    for warning in concerns.warnings:
        warn(warning)
    jobs = [Job((item.path,), Path(*item.folders), True) for item in items]
    if any(is_read_as_dicom(item.path) for item in items):
        from secure_fl.data.formats import dicom

        jobs = [job for job in jobs if not dicom.is_outline(job.files[0])]
        holders = {job.files[0].parent for job in jobs if whole_series and is_dicom(job.files[0])}
        volumes = set(filter(dicom.is_volume, holders))
        jobs = [
            Job((job.files[0].parent,), job.target.parent, job.files[0].parent != folder)
            if job.files[0].parent in volumes and is_dicom(job.files[0])
            else job
            for job in jobs
        ]
    if not jobs:
        raise Unusable("holds no images. Name a folder that does")
    return jobs


def _joined(files: Sequence[Job]) -> Job:
    paths = tuple(job.files[0] for job in files)
    return Job(paths, files[0].target, any(job.from_folder for job in files))


def _by_name(files: Sequence[Job], names: Sequence[str]) -> list[Job] | None:
    """Gather each image's files by the channels that their names show, if they show them."""
    images: dict[object, list[tuple[int, Job]]] = defaultdict(list)
    others = []
    for job in files:
        if named := named_channel(job.files[0], names):
            images[named[1]].append((named[0], job))
        else:
            others.append(job)
    ordered = [sorted(own, key=lambda pair: pair[0]) for own in images.values()]
    partial = [own for own in ordered if [pair[0] for pair in own] != list(range(len(names)))]
    listed = any(not job.from_folder for job in [*others, *(own[0][1] for own in partial)])
    if len(partial) == len(ordered) or listed:
        return None
    if partial:
        raise DataError(
            f"{some(job.files[0] for _, job in partial[0])}: the model takes one file for each of "
            f"{', '.join(names)}. Give each image exactly those"
        )
    if others:
        left = some(job.files[0].name for job in others)
        warn(f"Left out, as they are named like none of the model's channels: {left}")
    return [_joined([job for _, job in own]) for own in ordered]


def _in_turn(files: Sequence[Job], count: int) -> Iterator[Job]:
    for start in range(0, len(files), count):
        job = _joined(files[start : start + count])
        numbered = count > 1 and any(channel_of(stem_of(f))[1] is not None for f in job.files)
        if len(job.files) != count or (numbered and not is_numbered(job.files)):
            raise DataError(
                f"{some(job.files)}: the model takes {count} files an image, one for each channel. "
                "Name each image's files in the order of its channels"
            )
        yield job


def _told_apart(jobs: list[Job]) -> list[Job]:
    """Put results into subfolders where inputs from several folders have the same name."""

    def distinct(jobs: list[Job]) -> bool:
        return len({str(job.target).casefold() for job in jobs}) == len(jobs)

    if distinct(jobs):
        return jobs
    top = os.path.commonpath([job.files[0].parent for job in jobs])
    jobs = [replace(j, target=j.files[0].parent.relative_to(top) / j.target.name) for j in jobs]
    if distinct(jobs):
        return jobs
    raise DataError("two inputs differ only in extension or letter case. Predict them separately")


def _described_channels(file: Path) -> tuple[str, ...]:
    """Return the channels that a data set's `dataset.json` gives the files in its `imagesTs`."""
    folder = file.absolute().parent
    path = folder.parent / "dataset.json"
    described = folder.name.casefold().startswith("images") and path.is_file()
    return channels_of(read_dataset_json(path)) if described else ()


class Inputs:
    """Finds and reads images as one model takes them."""

    def __init__(self, description: Description) -> None:
        self._recipe = description.recipe
        self._files_an_image = description.files_an_image
        self._site_channels = description.site_channels
        self._unnamed_channels = description.unnamed_channels

    def jobs(self, inputs: Iterable[Path], seg: bool) -> list[Job]:
        """List the images in files and folders. With `seg`, a DICOM image's result is a SEG."""
        found = (job for path in inputs for job in self._expand(path, seg))
        files = list({job.files: job for job in found}.values())
        if not files:
            raise InputError("no image was named. Give files or folders")
        return _told_apart([self._with_target(job, seg) for job in self._images(files)])

    def read(self, job: Job) -> Scan:
        """Read an image with its channels in the model's order. Raises `Unusable`."""
        files, settled = job.files, len(job.files) == 1 or is_numbered(job.files)
        if self._recipe.channel_names:
            stated = _described_channels(files[0]) if settled else ()
            scan = read_image(files, self._recipe, stated)
            if UNCONFIRMED in scan.notes:
                self._check_unnamed(job, settled)
            return scan
        order = order_by_paths(files, self._site_channels) if self._site_channels else None
        if job.from_folder and not (settled or order):
            self._check_unordered(job)
        return read_image([files[index] for index in order] if order else files, self._recipe)

    def _check_unnamed(self, job: Job, numbered: bool) -> None:
        """Refuse to take unnamed channels in the study's order, where that may be wrong."""
        names = self._recipe.channel_names or ()
        own = [channel_key(name) for name in self._site_channels or names]
        if numbered and own != [channel_key(name) for name in names]:
            cause = f"the model's site numbers them {', '.join(self._site_channels)}"
        elif job.from_folder and not numbered:
            cause = "a folder gives them no order"
        else:
            return
        raise Unusable(
            f"does not say which channel is which. The model takes {', '.join(names)}, but "
            f"{cause}. Put each channel in a file with that name in its own"
        )

    def _check_unordered(self, job: Job) -> None:
        names = some(path.name for path in job.files)
        if self._unnamed_channels == "alphabetical":
            warn(f"The model names no channels, so they are taken in this order: {names}")
            return
        own = f" ({', '.join(self._site_channels)})" if self._site_channels else ""
        raise Unusable(
            f"nothing says which channel is which of {names}. Name the files themselves, in the "
            f"order of training{own}, or number them from _0000"
        )

    def _expand(self, path: Path, seg: bool) -> list[Job]:
        path, dims = Path(os.path.normpath(path.absolute())), self._recipe.dims
        # A 2D model takes a series file by file, unless the result or the cut needs the volume.
        whole_series = dims == 2 and (seg or self._recipe.preprocessing.slices != "auto")
        try:
            if not path.is_dir() or is_series(path, dims):
                return [Job((path,))]
            return _in_folder(path, dims, whole_series)
        except Unusable as error:
            raise DataError(f"{path}: {error}") from None

    def _images(self, files: list[Job]) -> list[Job]:
        count, names = self._files_an_image, self._recipe.channel_names or self._site_channels
        numbers = [channel_of(stem_of(job.files[0]))[1] for job in files]
        if len(names) > 1 and numbers[: len(names)] == list(range(len(names))):
            count = max(count, len(names))
        elif len(names) > 1 and (named := _by_name(files, names)):
            return named
        return list(_in_turn(files, count))

    def _with_target(self, job: Job, seg: bool) -> Job:
        first, as_seg = job.files[0], seg and is_read_as_dicom(job.files[0])
        if len(job.files) > 1:
            first = first.with_name(channel_of(stem_of(first))[0] + suffix_of(first))
        if not self._recipe.outputs.per_pixel:
            name = f"{stem_of(first)}.json"
        else:
            name = stem_of(first) + _SEG if as_seg else result_name(first)
        return replace(job, target=job.target / name, as_seg=as_seg)
