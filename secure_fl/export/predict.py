"""Using an exported model. Needs neither Ray nor TenSEAL."""

import copy
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.data.cases import Findings, some
from secure_fl.data.channels import read_channels
from secure_fl.data.formats import (
    channel_of,
    result_name,
    stem_of,
    suffix_of,
    write_labels,
)
from secure_fl.data.prepare import prepare_image
from secure_fl.data.samples import Grid
from secure_fl.data.scan import Unusable
from secure_fl.data.walk import find_images, is_series
from secure_fl.errors import DataError, InputError
from secure_fl.export.model_files import (
    Description,
    bare_network,
    parse_description,
    read_description,
    read_network,
)
from secure_fl.export.results import TABLE, decided, write_table
from secure_fl.models.inference import Inferer
from secure_fl.tasks.table import task_of

StrPath = str | os.PathLike[str]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class _Job:
    files: tuple[Path, ...]
    target: Path


def _expand(inputs: Iterable[Path], dims: int) -> Iterator[tuple[Path, Path]]:
    """Yield each image, and its subfolder within the folder that was named."""
    for path in inputs:
        try:
            if not path.is_dir() or is_series(path, dims):
                yield path, Path()
                continue
            if not (items := find_images(path, dims, Findings())):
                raise Unusable("holds no images. Name a folder that does")
        except Unusable as error:
            raise DataError(f"{path}: {error}") from None
        yield from ((item.path, Path(*item.folders)) for item in items)


def _check_channels(files: Sequence[Path], count: int) -> None:
    named = [channel_of(stem_of(file)) for file in files]
    numbered = any(channel is not None for _, channel in named)
    if len(files) != count or (numbered and named != [(named[0][0], c) for c in range(count)]):
        raise DataError(
            f"{some(files)}: the model takes {count} files an image, one for each channel. "
            "Name each image's files in the order of its channels"
        )


def _told_apart(jobs: list[_Job]) -> list[_Job]:
    """Put results into subfolders where inputs from several folders have the same name."""

    def distinct(jobs: list[_Job]) -> bool:
        return len({str(job.target).casefold() for job in jobs}) == len(jobs)

    if distinct(jobs):
        return jobs
    top = os.path.commonpath([job.files[0].parent for job in jobs])
    jobs = [_Job(j.files, j.files[0].parent.relative_to(top) / j.target.name) for j in jobs]
    if distinct(jobs):
        return jobs
    raise DataError("two inputs differ only in extension or letter case. Predict them separately")


def _check_targets(targets: Sequence[Path], jobs: Sequence[_Job], overwrite: bool) -> None:
    inputs = {file.resolve() for job in jobs for file in job.files}
    holders = {folder for file in inputs for folder in (file, *file.parents)}
    for target in targets:
        if target.resolve() in holders:
            raise InputError(f"{target}: a result would replace its input. Choose another folder")
        if os.path.lexists(target) and not overwrite:
            raise InputError(f"{target}: exists. Choose another folder, or pass --overwrite")


def _move_into_place(draft: Path, target: Path) -> None:
    if not (draft.is_dir() and target.is_dir()):
        draft.replace(target)
        return
    for file in draft.iterdir():
        file.replace(target / file.name)


class Model:
    """A site's exported model, with its preprocessing. `load_model` makes one."""

    def __init__(self, network: torch.nn.Module, description: Description) -> None:
        self.network = network
        """Takes a batch of `preprocess`'s images of `image_size`, and gives logits."""
        self.task = description.recipe.task
        self.classes = description.recipe.classes
        self.image_size = description.recipe.image_size
        self.outputs = description.recipe.outputs
        """`names` says what each of the network's outputs stands for: a class, or a region."""
        self._recipe = description.recipe
        self._inferer: Inferer | None = None
        self._task = task_of(description.as_study())
        self._files_an_image = description.files_an_image

    @classmethod
    def for_bundle(cls, description: str) -> Self:
        """Called by a MONAI bundle's configuration, which goes on to load the weights."""
        parsed = parse_description(description, "configs/inference.json")
        return cls(bare_network(parsed), parsed)

    def run_by(self, inferer: Inferer) -> Self:
        """The same model, run through one of MONAI's inferers. A bundle calls this too."""
        other = copy.copy(self)
        other._inferer = inferer
        return other

    def preprocess(self, *files: StrPath) -> Floats:
        """One image as the network takes it: (channels, *axes), from 0 to 1."""
        return self._prepare([Path(file) for file in files])[0]

    def predict(self, *files: StrPath) -> NDArray[np.uint8] | Floats:
        """One image's class probabilities or, for segmentation, the class of each pixel.

        Pixels are as a viewer shows them: rows and columns, or RAS axes.
        """
        output, grid = self._run([Path(file) for file in files])
        return self._task.decide(output, grid) if self.outputs.per_pixel else output

    def predict_files(
        self, images: Iterable[StrPath], out: StrPath, *, overwrite: bool = False
    ) -> list[Path]:
        """Write a result for each file, DICOM folder or image in a folder; return their paths.

        An unusable image does not stop the others: a `DataError` at the end names them all.
        """
        named = [images] if isinstance(images, str | os.PathLike) else images
        jobs, folder = self._jobs(Path(image) for image in named), Path(out)
        tables = [] if self.outputs.per_pixel else [folder / TABLE]
        _check_targets([folder / job.target for job in jobs] + tables, jobs, overwrite)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: is a file. Name a folder for the results")
        rows, failures = [], []
        for job in jobs:
            try:
                rows.append(self._write(job, folder / job.target))
            except DataError as error:
                failures.append(str(error))
        if tables and rows:
            write_table(tables[0], self.outputs, rows)
        if failures:
            done = f"{len(failures)} of {len(jobs)} images could not be used"
            raise DataError("\n  ".join([done + "; the rest are done:" * bool(rows), *failures]))
        return [folder / job.target for job in jobs]

    def _prepare(self, files: Sequence[Path]) -> tuple[Floats, Grid]:
        if not files:
            raise InputError("no image was named. Give a file, or one for each channel")
        try:
            return prepare_image(read_channels(files, self._recipe.dims), self._recipe)
        except Unusable as error:
            raise DataError(f"{files[0]}: {error}") from None

    def _run(self, files: Sequence[Path]) -> tuple[Floats, Grid]:
        image, grid = self._prepare(files)
        (output,) = self._task.probabilities(self.network, [image], self._inferer)
        return output, grid

    def _jobs(self, inputs: Iterable[Path]) -> list[_Job]:
        absolute = (Path(os.path.normpath(path.absolute())) for path in inputs)
        found, count = (
            list(dict(_expand(absolute, self._recipe.dims)).items()),
            self._files_an_image,
        )
        if not found:
            raise InputError("no image was named. Give files or folders")
        jobs = []
        for start in range(0, len(found), count):
            files = tuple(path for path, _ in found[start : start + count])
            first = files[0]
            if count > 1:
                _check_channels(files, count)
                first = first.with_name(channel_of(stem_of(first))[0] + suffix_of(first))
            name = result_name(first) if self.outputs.per_pixel else f"{stem_of(first)}.json"
            jobs.append(_Job(files, found[start][1] / name))
        return _told_apart(jobs)

    def _write(self, job: _Job, target: Path) -> dict[str, Any]:
        """Write one result atomically, and return its row of the table."""
        output, grid = self._run(job.files)
        drafts = target.parent / f".draft-{os.getpid()}"
        drafts.mkdir(parents=True, exist_ok=True)
        draft, row = drafts / target.name, {}
        try:
            if self.outputs.per_pixel:
                write_labels(job.files[0], self._task.decide(output, grid), draft)
            else:
                result = decided(self.outputs, self._task.decide(output), output)
                draft.write_text(json.dumps(result, indent=1) + "\n")
                row = {"image": str(job.files[0]), **result}
            _move_into_place(draft, target)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
        return row


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"device: {name!r} is not available here. Use `cpu` or `auto`") from None


def load_model(folder: StrPath, device: str = "auto") -> Model:
    """Load an exported model. One built on your own factory imports that factory's module."""
    description, chosen = read_description(Path(folder)), _device(device)
    return Model(read_network(Path(folder), description).to(chosen), description)
