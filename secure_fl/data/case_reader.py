"""Reading one case after another into samples."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from secure_fl.data.cases import Case, Findings, some
from secure_fl.data.caveats import Caveat
from secure_fl.data.channel_names import order_clashes, own_order
from secure_fl.data.intensity import notes_on
from secure_fl.data.mask_labels import Label, ReportedLater
from secure_fl.data.masks import read_mask
from secure_fl.data.patients import key_of
from secure_fl.data.phantom import Phantoms
from secure_fl.data.prepare import Recipe, prepare_image, prepare_mask
from secure_fl.data.samples import Grid, Origin, Sample
from secure_fl.data.scan import Geometry, Scan, Unusable
from secure_fl.data.site_labels import SiteLabels, classes_in
from secure_fl.data.slices import Slicing, read_image
from secure_fl.errors import DataError

_LOST = "lose a small structure at `image_size`; consider patches"
_UNNAMED = "have a file for each channel. Set `channel_names`, so that every site's are checked"
_CAVEATS: dict[str, Caveat | None] = {
    _LOST: "lost_structure",
    **dict.fromkeys((_UNNAMED, *(Slicing(axis).note for axis in range(3)))),
}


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
        self._orders: dict[tuple[str, ...], str] = {}
        self._last_mask: tuple[Case, Label] | None = None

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
            return self._usable(case, scan, label, keep)
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
            return []

    def _usable(
        self, case: Case, scan: Scan, label: Label | None, keep: Callable[[Sample], int]
    ) -> list[UsableCase]:
        slicing = Slicing.of(scan, self._recipe)
        parts = slicing.scans(scan) if slicing else [scan]
        prepared = [prepare_image(part, self._recipe) for part in parts]
        if label is None:
            return []
        usable, digest, is_mask = [], _digest(scan), label.ndim > 1
        kept: set[int] = set()
        for index, (image, grid) in enumerate(prepared):
            own = slicing.cut(label, index) if slicing else label
            sample = Sample(image, prepare_mask(own, grid, self._recipe) if is_mask else own)
            kept.update(classes_in(sample.label))
            origin = self._origin(case, scan, grid, is_mask)
            if slicing:
                origin = slicing.origin(origin, index, scan.spacing)
            label_digest = hashlib.sha256(sample.label.tobytes()).hexdigest()[:16]
            # Two slices may be alike without being copies, so one stands for the whole volume.
            digests = (None if index else digest), label_digest
            usable.append(UsableCase(origin, key_of(case), keep(sample), classes_in(own), *digests))
        if slicing:
            self._notes[slicing.note].append(case.name)
        if len(kept) < len(classes_in(label)):
            self._notes[_LOST].append(case.name)
        return usable

    def _origin(self, case: Case, scan: Scan, grid: Grid, is_mask: bool) -> Origin:
        return Origin(
            case.name,
            case.patient or case.name,
            grid,
            partial(self._mask_again, case, scan.geometry) if is_mask else None,
            len(case.images) or 1,
            own_order(case.images, case.channels, self._recipe.channel_names or ()),
        )

    def _image(self, case: Case) -> Scan | None:
        try:
            scan = read_image(case.images, self._recipe, case.channels)
            notes = notes_on(scan, self._recipe.preprocessing)
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
            return None
        if len(case.images) > 1 and not self._recipe.channel_names:
            notes.append(_UNNAMED)
            self._orders.setdefault(own_order(case.images, case.channels, ()), case.name)
        for note in notes:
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
        # The slices of a volume ask for one mask, one after another.
        if (last := self._last_mask) and last[0] is case:
            return last[1]
        try:
            label = self._labels.read(case, partial(read_mask, image=image))
        except Unusable as error:
            raise DataError(f"{case.name}: changed during the study: {error}") from None
        self._last_mask = (case, label) if label.ndim > self._recipe.dims else None
        return label

    def conclude(self) -> None:
        self._labels.conclude(self._findings)
        self._findings.problems += order_clashes(self._orders)
        for note, names in self._notes.items():
            text = f"{len(names)} of the images ({some(names, 2)}) {note}"
            self._findings.warn(text, _CAVEATS.get(note, "other"))
