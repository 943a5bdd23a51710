"""Reading one site's labels for the study's task."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.data.cases import Case, Concerns, Listing, MaskFile, some
from secure_fl.data.formats.scan import Scan, Unusable
from secure_fl.data.labels.classes import FindingLabels, Labels, findings_in
from secure_fl.data.labels.label_clashes import MaskNotes, ValueUse, judge_legend
from secure_fl.data.labels.mask_concerns import MaskConcerns
from secure_fl.data.labels.mask_labels import Label, MaskLabels, ReportedLater
from secure_fl.data.labels.mask_values import values_in
from secure_fl.data.samples import IGNORED


def classes_in(label: Label) -> tuple[int, ...]:
    """Return the classes that a class index, a vector of findings or a mask shows."""
    indices = np.flatnonzero(label == 1) if label.ndim == 1 else values_in(label)
    return tuple(int(index) for index in indices if index != IGNORED)


class SiteLabels:
    """Turns each of a site's cases into a class, a vector of findings or a mask."""

    def __init__(self, config: StudyConfig, site: SiteConfig, listing: Listing) -> None:
        self._config, self._site, self._listing = config, site, listing
        self._labels = Labels(config.classes, site.label_map, site.ignore_values)
        self._masks = MaskConcerns(self._labels, listing.legend)
        outputs = config.outputs
        own = {name for i in outputs.annotated(site.annotates) for name in outputs.members[i]}
        self._expected = [i for i, name in enumerate(config.classes) if i and name in own]
        several = config.task == "multilabel"
        self._findings = FindingLabels(self._labels, site.annotates) if several else None

    @property
    def settings(self) -> object:
        """All that `decode` depends on, apart from the classes and the files."""
        legend, mapped = self._listing.legend, list(self._labels.mapped.items())
        ignored = self._site.ignore_values, legend.ignored
        return mapped, ignored, list(legend.names.items()), self._expected

    def of_image(self, case: Case) -> Label:
        """Return a case's class or findings. Raises `Unusable`, as does `decode`."""
        if self._findings:
            return self._findings.read(case.label)
        return np.array(self._labels.class_of(case.label), dtype=np.uint8)

    def decode(
        self, files: Sequence[MaskFile], read_mask: Callable[[Path], Scan], notes: MaskNotes
    ) -> Label:
        """Return a case's mask. Changes nothing but `notes`, which are for `add`."""
        masks = MaskLabels(self._labels, self._listing.legend, self._site.ignore_values, notes)
        opened = [files[0].path]

        def read(path: Path) -> Scan:
            opened.append(path)
            return read_mask(path)

        try:
            return masks.decode(files, read, self._expected)
        except ReportedLater:
            raise
        except Unusable as error:
            raise Unusable(f"its mask {opened[-1]} {error}") from None

    def add(self, notes: MaskNotes, case: Case) -> None:
        self._masks.add(notes, case.name)

    def stratum(self, case: Case) -> int:
        """Return the class by which the split spreads a case evenly, or 0."""
        with suppress(Unusable):
            if self._findings:
                found = FindingLabels(self._labels, self._site.annotates).read(case.label)
                return max(classes_in(found), default=-1) + 1
            if not case.masks:
                return self._labels.class_of(case.label)
        return 0

    def value_use(self) -> ValueUse:
        names = self._masks.names
        return ValueUse(
            names.unconfirmed(), frozenset() if self._site.annotates else names.positional
        )

    def conclude(self, concerns: Concerns) -> None:
        """Report what only shows over all of the site's labels."""
        if self._config.outputs.per_pixel:
            self._masks.conclude(concerns)
            judge_legend(self._listing.legend, self._labels, self._config.regions, concerns)
            return
        if self._findings:
            self._findings.conclude(concerns)
        cells = {case.label for case in self._listing.cases if isinstance(case.label, str)}
        if self._findings:
            cells = {finding for cell in cells for finding in findings_in(cell, "|;, ")}
        written = set(map(fold_id, cells))
        if "0" not in written and any(map(self._labels.is_position, written)):
            concerns.problems.append(
                f"the labels are {some(sorted(written))}, which may count from 0 or from 1. "
                "Give this site a `label_map` that names the class of each"
            )
