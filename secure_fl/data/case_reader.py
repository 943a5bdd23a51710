"""Reading one case after another into samples."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from secure_fl.data.cases import Case, Findings, some
from secure_fl.data.channels import read_channels
from secure_fl.data.mask_labels import Label, ReportedLater
from secure_fl.data.masks import read_mask
from secure_fl.data.patients import key_of
from secure_fl.data.phantom import Phantoms
from secure_fl.data.prepare import Recipe, prepare_image, prepare_mask
from secure_fl.data.samples import Origin, Sample
from secure_fl.data.scan import CT_NOTE, Geometry, Scan, Unusable
from secure_fl.data.site_labels import SiteLabels, classes_in
from secure_fl.errors import DataError

_LOST = "lose a small structure at `image_size`; consider patches"


@dataclass(frozen=True, repr=False)
class UsableCase:
    """A case that was read without fault."""

    origin: Origin
    key: str
    """The patient's id in the split."""
    number: int
    """What `keep` returned for its sample."""
    classes: tuple[int, ...]
    digest: str | None
    """A hash of the pixels. None for a blank image, since those are not duplicates."""
    label_digest: str
    """A hash of the label, by which a resumed run notices that it has changed."""


def _digest(scan: Scan) -> str | None:
    if scan.array.min() == scan.array.max():
        return None
    array = scan.array[:1] if (scan.array == scan.array[:1]).all() else scan.array
    digest = hashlib.sha256(str(array.shape).encode())
    for plane in array:
        digest.update(np.ascontiguousarray(plane, dtype=np.float32).data)
    return digest.hexdigest()[:32]


class CaseReader:
    """Reads cases one by one. `conclude` then reports the faults that several of them share."""

    def __init__(
        self, recipe: Recipe, labels: SiteLabels, phantoms: Phantoms | None, findings: Findings
    ) -> None:
        self._recipe = recipe
        self._labels = labels
        self._phantoms = phantoms
        self._findings = findings
        self._notes: dict[str, list[str]] = defaultdict(list)

    def read(self, case: Case, keep: Callable[[Sample], int]) -> list[UsableCase]:
        """Hand a case's samples to `keep`. Returns nothing if it has a problem."""
        scan: Scan | None
        label: Label | None
        if self._phantoms:
            scan, label = self._phantoms.draw(int(case.name.rpartition("-")[2]), self._recipe)
        else:
            scan = self._image(case)
            label = self._label(case, scan)
        if scan is None:
            return []
        try:
            image, grid = prepare_image(scan, self._recipe)
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
            return []
        if label is None:
            return []
        is_mask = label.ndim > 1
        sample = Sample(image, prepare_mask(label, grid, self._recipe) if is_mask else label)
        classes = classes_in(label)
        if len(classes_in(sample.label)) < len(classes):
            self._notes[_LOST].append(case.name)
        mask = partial(self._mask_again, case, scan.geometry) if is_mask else None
        origin = Origin(case.name, case.patient or case.name, grid, mask, len(case.images) or 1)
        label_digest = hashlib.sha256(sample.label.tobytes()).hexdigest()[:16]
        return [
            UsableCase(origin, key_of(case), keep(sample), classes, _digest(scan), label_digest)
        ]

    def _image(self, case: Case) -> Scan | None:
        try:
            scan = read_channels(
                case.images, self._recipe.dims, case.channels, self._recipe.channel_names or ()
            )
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
            return None
        for note in scan.notes:
            if not (note == CT_NOTE and self._recipe.preprocessing.window):
                self._notes[note].append(case.name)
        return scan

    def _label(self, case: Case, scan: Scan | None) -> Label | None:
        try:
            return self._labels.read(
                case, partial(self._mask, case, scan.geometry if scan else None)
            )
        except ReportedLater:
            pass
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
        return None

    def _mask(self, case: Case, image: Geometry | None, path: Path) -> Scan:
        if image is None:
            # Without its image a mask cannot be placed, but one pass should still name it.
            if path.exists():
                raise ReportedLater
            raise Unusable("does not exist. Correct the path")
        mask = read_mask(path, image)
        for note in mask.notes:
            if self._notes[note][-1:] != [case.name]:
                self._notes[note].append(case.name)
        return mask

    def _mask_again(self, case: Case, image: Geometry) -> Label:
        if self._phantoms:
            return self._phantoms.draw(int(case.name.rpartition("-")[2]), self._recipe)[1]
        try:
            return self._labels.read(case, partial(read_mask, image=image))
        except Unusable as error:
            raise DataError(f"{case.name}: changed during the study: {error}") from None

    def conclude(self) -> None:
        self._labels.conclude(self._findings)
        for note, names in self._notes.items():
            text = f"{len(names)} of the images ({some(names, 2)}) {note}"
            self._findings.warn(text, "lost_structure" if note == _LOST else "other")
