"""From files to results, around a network that torch or ONNX Runtime runs. Free of torch."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import numpy as np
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
from secure_fl.export.description import Description, DicomOutput
from secure_fl.export.inputs import Inputs, Job, check_units, warn
from secure_fl.export.results import TABLE, decided, write_table
from secure_fl.files.folders import output_folder

StrPath = str | os.PathLike[str]
Floats = NDArray[np.float32]
Prepared = list[tuple[Sample, Grid]]
"""One image, or each slice of a volume for a 2D model."""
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


class Predictor(ABC):
    """Reads and prepares images as training did, and writes their results."""

    def __init__(self, description: Description) -> None:
        self.task = description.recipe.task
        self.classes = description.recipe.classes
        self.image_size = description.recipe.image_size
        self.outputs = description.recipe.outputs
        """`names` says what each of the network's outputs stands for: a class, or a region."""
        self.channel_names = description.recipe.channel_names
        self._recipe = description.recipe
        self._inputs = Inputs(description)
        self._dicom = description.dicom_output
        self._description = description

    @abstractmethod
    def _masks(self, prepared: Prepared) -> Iterator[NDArray[np.uint8]]:
        """Yield the classes of each image, on its own grid."""

    @abstractmethod
    def _probabilities(self, image: Floats) -> Floats:
        """Return the probability of each class or finding."""

    @abstractmethod
    def _decide(self, probabilities: Floats) -> NDArray[np.uint8]:
        """Return the class, or 1 or 0 for each finding."""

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

    def _prepare(self, job: Job, notes: Notes) -> tuple[Prepared, Slicing | None, Turn]:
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
        if not self.outputs.per_pixel:
            return self._probabilities(prepared[0][0].image)
        masks = list(self._masks(prepared))
        return turn.undo(slicing.stack(masks) if slicing else masks[0])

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
                result = decided(self.outputs, self._decide(output), output)
                draft.write_text(json.dumps(result, indent=1) + "\n")
                row = {"image": str(job.files[0]), **result}
            _move_into_place(draft, target)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
        return row
