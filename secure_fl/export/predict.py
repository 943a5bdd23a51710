"""Using an exported model. Needs neither Ray nor TenSEAL."""

import copy
import json
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.text import visible
from secure_fl.data.cases import shared_note
from secure_fl.data.formats.files import write_labels
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.prepare.pipeline import examined
from secure_fl.data.prepare.slices import Slicing, prepare_parts
from secure_fl.data.prepare.units import units_of
from secure_fl.data.prepare.views import Turn
from secure_fl.data.samples import Grid, Sample
from secure_fl.errors import DataError, InputError
from secure_fl.export.inputs import Inputs, Job, check_units, warn
from secure_fl.export.model_files import (
    Description,
    DicomOutput,
    bare_network,
    parse_description,
    read_description,
    read_network,
)
from secure_fl.export.results import TABLE, decided, write_table
from secure_fl.files.folders import output_folder
from secure_fl.models.devices import gpu_fault
from secure_fl.models.inference import Inferer
from secure_fl.tasks.base import Floats
from secure_fl.tasks.segmentation import MaskTask
from secure_fl.tasks.table import task_of
from secure_fl.tasks.whole_masks import predict_masks

StrPath = str | os.PathLike[str]
Notes = dict[str, list[str]]
"""Each note, with the images of which it is true."""


def _check_targets(targets: Sequence[Path], jobs: Sequence[Job], overwrite: bool) -> None:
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


@contextmanager
def _named(job: Job) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise DataError(f"{job.files[0]}: {error}") from None


@contextmanager
def _noting() -> Iterator[Notes]:
    """Collect notes, and then log each once, in the words of `check`."""
    notes: Notes = defaultdict(list)
    try:
        yield notes
    finally:
        for note, names in notes.items():
            warn(shared_note(names, note))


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
        self.channel_names = description.recipe.channel_names
        self._recipe = description.recipe
        self._inferer: Inferer | None = None
        self._task = task_of(description.as_study())
        self._inputs = Inputs(description)
        self._dicom = description.dicom_output
        self._description = description

    @classmethod
    def for_bundle(cls, description: str, trust_code: bool = False) -> Self:
        """Called by a MONAI bundle's configuration, which goes on to load the weights."""
        parsed = parse_description(description, "configs/inference.json", trust_code)
        return cls(bare_network(parsed), parsed)

    def run_by(self, inferer: Inferer) -> Self:
        """The same model, run through one of MONAI's inferers. A bundle calls this too."""
        other = copy.copy(self)
        other._inferer = inferer
        return other

    def preprocess(self, *files: StrPath) -> Floats:
        """One image as the network takes it: (channels, *axes), from 0 to 1.

        A volume's axes follow `preprocessing.volume_axes`. For a 2D model, a first axis runs over
        its slices.
        """
        with _noting() as notes:
            prepared, slicing, _ = self._prepare(Job(tuple(map(Path, files))), notes)
        images = [sample.image for sample, _ in prepared]
        return np.stack(images) if slicing else images[0]

    def predict(self, *files: StrPath) -> NDArray[np.uint8] | Floats:
        """One image's class probabilities or, for segmentation, the class of each pixel.

        Pixels are as a viewer shows them: rows and columns, or RAS axes.
        """
        with _noting() as notes:
            return self._run(Job(tuple(map(Path, files))), notes)

    def predict_files(
        self,
        images: Iterable[StrPath],
        out: StrPath,
        *,
        overwrite: bool = False,
        dicom: DicomOutput | None = None,
    ) -> list[Path]:
        """Write a result for each file, DICOM folder or image in a folder; return their paths.

        An unusable image does not stop the others: a `DataError` at the end names them all. `dicom`
        says whether a DICOM image's mask is a SEG or a secondary capture for each of its files.
        """
        if dicom and (dicom not in get_args(DicomOutput) or not self.outputs.per_pixel):
            raise InputError(
                "dicom: is `seg` or `capture`, and only for masks. Correct or remove it"
            )
        named = [images] if isinstance(images, str | os.PathLike) else images
        jobs = self._inputs.jobs(map(Path, named), seg=(dicom or self._dicom) == "seg")
        folder = Path(out)
        tables = [] if self.outputs.per_pixel else [folder / TABLE]
        _check_targets([folder / job.target for job in jobs] + tables, jobs, overwrite)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: is a file. Name a folder for the results")
        rows, failures = [], []
        with output_folder(folder), _noting() as notes:
            for job in jobs:
                try:
                    rows.append(self._write(job, folder / job.target, notes))
                except DataError as error:
                    failures.append(visible(str(error)))
            if tables and rows:
                write_table(tables[0], self.outputs, rows)
        if failures:
            done = f"{len(failures)} of {len(jobs)} images could not be used"
            raise DataError("\n  ".join([done + "; the rest are done:" * bool(rows), *failures]))
        return [folder / job.target for job in jobs]

    def _prepare(
        self, job: Job, notes: Notes
    ) -> tuple[list[tuple[Sample, Grid]], Slicing | None, Turn]:
        """Return the network's input: one image, or each slice of a volume for a 2D model."""
        if not job.files:
            raise InputError("no image was named. Give a file, or one for each channel")
        with _named(job):
            scan, name = examined(self._inputs.read(job), self._recipe), str(job.files[0])
            doubts = check_units(self._description, {units_of(scan): name})
            for note in (*scan.notes, *(text.removeprefix(f"{name}: ") for text in doubts)):
                notes[note].append(name)
            turn = Turn.of(scan, self._recipe.preprocessing)
            scan = turn.scan(scan)
            parts, slicing = prepare_parts(scan, self._recipe)
        unlabelled, channels = np.zeros((), np.uint8), self._recipe.channels
        return [(Sample(each, unlabelled, channels), grid) for each, grid in parts], slicing, turn

    def _run(self, job: Job, notes: Notes) -> NDArray[Any]:
        """Return an image's mask, or else its probabilities."""
        prepared, slicing, turn = self._prepare(job, notes)
        if isinstance(self._task, MaskTask):
            masks = list(predict_masks(self._task, self.network, prepared, self._inferer))
            return turn.undo(slicing.stack(masks) if slicing else masks[0])
        return next(self._task.probabilities(self.network, [prepared[0][0].image], self._inferer))

    def _write(self, job: Job, target: Path, notes: Notes) -> dict[str, Any]:
        """Write one result atomically, and return its row of the table."""
        output = self._run(job, notes)
        drafts = target.parent / f".draft-{os.getpid()}"
        drafts.mkdir(parents=True, exist_ok=True)
        draft, row = drafts / target.name, {}
        try:
            if job.as_seg:
                from secure_fl.data.formats.dicom_seg_writer import write_seg

                with _named(job):
                    write_seg(job.files[0], output, self.classes[1:], draft)
            elif self.outputs.per_pixel:
                write_labels(job.files[0], output, draft)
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
        if fault := gpu_fault():
            warnings.warn(f"device: predicting on the CPU, since {fault}", stacklevel=3)
        return torch.device("cuda" if torch.cuda.is_available() and not fault else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"device: {name!r} is not available here. Use `cpu` or `auto`") from None


def load_model(folder: StrPath, device: str = "auto", *, trust_code: bool = False) -> Model:
    """Load an exported model. If it names code outside secure-fl and MONAI, pass `trust_code`."""
    description, chosen = read_description(Path(folder), trust_code), _device(device)
    return Model(read_network(Path(folder), description).to(chosen), description)
