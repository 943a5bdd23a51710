"""Reading one case from its files into the form in which it is stored."""

import hashlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from secure_fl.data.cases import Case
from secure_fl.data.formats.masks import read_mask
from secure_fl.data.formats.scan import Geometry, Scan, Unusable, in_memory
from secure_fl.data.labels.label_clashes import MaskNotes
from secure_fl.data.labels.mask_labels import Label, ReportedLater
from secure_fl.data.labels.site_labels import SiteLabels, classes_in
from secure_fl.data.prepare.phantom import Phantoms
from secure_fl.data.prepare.pipeline import (
    Recipe,
    examined,
    on_own_grid,
    prepare_mask,
)
from secure_fl.data.prepare.prepared import CaseFacts, SampleFacts, pack
from secure_fl.data.prepare.resample import loses_a_piece
from secure_fl.data.prepare.slices import prepare_parts, read_image
from secure_fl.data.prepare.units import units_of
from secure_fl.data.prepare.views import Turn, view_of
from secure_fl.data.samples import IGNORED, Sample

LOST = "lose a small structure when they are resized; consider patches, or a finer `spacing`"
UNNAMED = "have a file for each channel. Set `channel_names`, so that every site's are checked"


@dataclass(repr=False)
class Remarks:
    """What there is to say of one case. Each text is printed after the case's name."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    masks: MaskNotes = field(default_factory=MaskNotes)


def digest_of(scan: Scan) -> str | None:
    """Hash the pixels. None for a blank image, since those are not duplicates."""
    if scan.array.min() == scan.array.max():
        return None
    is_grey = all(np.array_equal(scan.array[0], other) for other in scan.array[1:])
    array = scan.array[:1] if is_grey else scan.array
    digest = hashlib.sha256(str(array.shape).encode())
    for channel in array:
        for start in range(0, len(channel), 32):
            # Copied as it lies first: turning a small block is several times faster.
            block = channel[start : start + 32].copy(order="K")
            digest.update(np.ascontiguousarray(block, dtype=np.float32).data)
    return digest.hexdigest()[:32]


@dataclass(frozen=True, repr=False)
class CaseReader:
    """Reads and packs cases. Stateless, so results can be cached and threads can share it."""

    recipe: Recipe
    labels: SiteLabels
    phantoms: Phantoms | None

    def read(self, case: Case, label: Label | None, remarks: Remarks) -> bytes | None:
        """Return the packed case, or None if it has a problem. `label` is its class or findings."""
        scan, label = self.open(case, label, remarks)
        try:
            return self._packed(scan, label, remarks) if scan else None
        except Unusable as error:
            remarks.problems.append(str(error))
            return None

    def open(
        self, case: Case, label: Label | None, remarks: Remarks
    ) -> tuple[Scan | None, Label | None]:
        """Return the image and the label as they are stored, or None for one with a problem."""
        if self.phantoms:
            return self.phantoms.draw(int(case.name.rpartition("-")[2]), self.recipe)
        scan = self._image(case, remarks)
        return scan, self._label(case, scan, remarks) if case.masks else label

    @in_memory()
    def _packed(self, stored: Scan, label: Label | None, remarks: Remarks) -> bytes | None:
        scan = stored if self.phantoms else examined(stored, self.recipe)
        remarks.notes[:0] = scan.notes
        turn = Turn() if self.phantoms else Turn.of(scan, self.recipe.preprocessing)
        scan = turn.scan(scan)
        prepared, slicing = prepare_parts(scan, self.recipe)
        if label is None:
            return None
        samples, each, is_mask = [], [], label.ndim > 1
        label = turn.apply(label) if is_mask else label
        for index, (pixels, grid) in enumerate(prepared):
            own = slicing.cut(label, index) if slicing else label
            fitted = prepare_mask(own, grid, self.recipe) if is_mask else own
            samples.append(sample := Sample(pixels, np.asarray(fitted, order="C")))
            digest = hashlib.sha256(sample.label.tobytes()).hexdigest()[:16]
            each.append(SampleFacts(classes_in(own), digest, sample.foreground))
        remarks.notes += [slicing.note(scan)] if slicing else []
        if is_mask and (grid.uneven or any(np.less(grid.scaled, grid.shape))):
            kept = [on_own_grid(sample.label, grid) for sample in samples]
            lost = loses_a_piece(label, slicing.stack(kept) if slicing else kept[0], IGNORED)
            remarks.notes += [LOST] * lost
        facts = CaseFacts(
            tuple(each),
            samples[0].shape,
            grid,
            digest_of(stored),  # A split knows an image by this, whatever a study converts it to.
            slicing.axis if slicing else None,
            scan.spacing,
            tuple(remarks.notes),
            remarks.masks,
            units_of(scan),
            view_of(scan),
        )
        return pack(facts, samples, label if is_mask else None)

    def _image(self, case: Case, remarks: Remarks) -> Scan | None:
        try:
            scan = read_image(case.images, self.recipe, case.channels)
        except Unusable as error:
            remarks.problems.append(str(error))
            return None
        remarks.notes += [UNNAMED] * (len(case.images) > 1 and not self.recipe.channel_names)
        return scan

    def _label(self, case: Case, scan: Scan | None, remarks: Remarks) -> Label | None:
        read = partial(_mask, scan.geometry if scan else None, remarks)
        try:
            return self.labels.decode(case.masks, read, remarks.masks)
        except ReportedLater:
            pass
        except Unusable as error:
            remarks.problems.append(str(error))
        return None


def _mask(image: Geometry | None, remarks: Remarks, path: Path) -> Scan:
    if image is None:
        # Without its image a mask cannot be placed, but one pass should still name it.
        if path.exists():
            raise ReportedLater
        raise Unusable("does not exist. Correct the path")
    mask = read_mask(path, image)
    remarks.notes += mask.notes
    return mask
