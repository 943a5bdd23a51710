"""One pass over a site's data: read every case, and note everything that is wrong."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.data.cases import Case, Findings, Listing, Side, some
from secure_fl.data.channels import read_channels
from secure_fl.data.formats import grid_difference, read_scan
from secure_fl.data.labels import Labels, UnknownValues, is_colour, show
from secure_fl.data.layouts import list_cases
from secure_fl.data.phantom import PREFIX, Phantoms
from secure_fl.data.prepare import Recipe, prepare_image, prepare_mask
from secure_fl.data.roles import deal_by_role, needed_sides
from secure_fl.data.samples import Origin, Sample
from secure_fl.data.scan import CT_NOTE, Scan, Unusable
from secure_fl.data.split import KeptSplit, Patient, take_part
from secure_fl.errors import ConfigError, DataError

Label = NDArray[np.uint8]
_MOST_VALUES_TO_MAP = 16
_ONE_SIDED = "and their masks do not both state an orientation; see that they line up"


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


@dataclass(repr=False)
class Survey:
    """What one site's data holds."""

    layout: str = ""
    identified: bool = False
    entries: list[UsableCase] = field(default_factory=list)
    patients: list[Patient] = field(default_factory=list)
    sides: dict[str, Side] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)


def _key(case: Case) -> str:
    # A file's name need not be valid text.
    return fold_id(case.patient or case.name).encode(errors="backslashreplace").decode()


def _digest(scan: Scan) -> str | None:
    if scan.array.min() == scan.array.max():
        return None
    array = scan.array[:1] if (scan.array == scan.array[:1]).all() else scan.array
    digest = hashlib.sha256(str(array.shape).encode())
    for plane in array:
        digest.update(np.ascontiguousarray(plane, dtype=np.float32).data)
    return digest.hexdigest()[:32]


class _Reader:
    """Reads cases one by one. `conclude` then reports the faults that several of them share."""

    def __init__(
        self, recipe: Recipe, labels: Labels, phantoms: Phantoms | None, findings: Findings
    ) -> None:
        self._recipe = recipe
        self._labels = labels
        self._phantoms = phantoms
        self._findings = findings
        self._unknown: list[tuple[Path, tuple[int, ...]]] = []
        self._colours: dict[int, Path] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)

    def read(self, case: Case, keep: Callable[[Sample], int]) -> UsableCase | None:
        scan: Scan | None
        label: Label | None
        if self._phantoms:
            scan, label = self._phantoms.draw(int(case.name.rpartition("-")[2]), self._recipe)
        else:
            scan = self._image(case)
            label = self._label(case, scan)
        if scan is None:
            return None
        try:
            image, grid = prepare_image(scan, self._recipe)
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
            return None
        if label is None:
            return None
        sample = Sample(image, prepare_mask(label, grid, self._recipe) if label.ndim else label)
        classes = tuple(int(index) for index in np.unique(label))
        if len(np.unique(sample.label)) < len(classes):
            self._notes["lose a small structure at `image_size`; consider patches"].append(
                case.name
            )
        mask = partial(self._mask_again, case) if label.ndim else None
        origin = Origin(case.name, case.patient or case.name, grid, mask, len(case.images) or 1)
        return UsableCase(origin, _key(case), keep(sample), classes, _digest(scan))

    def _image(self, case: Case) -> Scan | None:
        try:
            scan = read_channels(case.images, self._recipe.dims)
        except Unusable as error:
            self._findings.problems.append(f"{case.name}: {error}")
            return None
        for note in scan.notes:
            if not (note == CT_NOTE and self._recipe.preprocessing.window):
                self._notes[note].append(case.name)
        return scan

    def _label(self, case: Case, scan: Scan | None) -> Label | None:
        try:
            if isinstance(case.label, str):
                return np.array(self._labels.class_of(case.label), dtype=np.uint8)
            return self._mask(case.label, scan)
        except UnknownValues as error:
            self._unknown.append((Path(case.label), error.values))
        except Unusable as error:
            its = f"its mask {case.label} " if isinstance(case.label, Path) else ""
            self._findings.problems.append(f"{case.name}: {its}{error}")
        return None

    def _mask(self, path: Path, scan: Scan | None) -> Label:
        mask = read_scan(path, self._recipe.dims, mask=True)
        if scan is not None and (difference := grid_difference(scan, mask)):
            raise Unusable(f"{difference}. Save the mask on the grid of its image")
        if scan is not None and (scan.affine is None) != (mask.affine is None):
            self._notes[_ONE_SIDED].append(path.name)
        label, values = self._labels.decode(mask)
        if not self._labels.mapped:
            self._colours.update(dict.fromkeys(filter(is_colour, values), path))
        return label

    def _mask_again(self, case: Case) -> Label:
        if self._phantoms:
            return self._phantoms.draw(int(case.name.rpartition("-")[2]), self._recipe)[1]
        try:
            return self._mask(Path(case.label), None)
        except Unusable as error:
            raise DataError(f"{case.label}: changed during the study: it {error}") from None

    def conclude(self) -> None:
        if self._unknown:
            self._findings.problems.append(self._unknown_values())
        if len(self._colours) > 1:
            where = some(f"{show(value)} in {path.name}" for value, path in self._colours.items())
            self._findings.problems.append(
                f"the masks use several colours ({where}), but `classes` lists one structure. "
                "Give this site a `label_map` that names the class of each colour"
            )
        for note, names in self._notes.items():
            self._findings.warnings.append(f"{len(names)} of the images ({some(names, 2)}) {note}")

    def _unknown_values(self) -> str:
        values = sorted({value for _, held in self._unknown for value in held})
        count, classes = len(self._unknown), self._labels.classes
        which = some((path.name for path, _ in self._unknown), 3)
        start = f"{count} mask{' holds' if count == 1 else 's hold'} the values "
        start += f"{{{some(map(show, values), _MOST_VALUES_TO_MAP)}}} ({which}), but "
        if self._labels.mapped:
            return start + "the label map leaves some out. Give this site a `label_map` with all"
        start += f"`classes` lists {len(classes)}. "
        if len(values) > max(_MOST_VALUES_TO_MAP, len(classes)):
            return start + "Save masks without JPEG or smoothing, and do not swap them with images"
        pairs = ", ".join(f"{show(v)}: {'...' if v else classes[0]}" for v in values)
        return start + f"Add `label_map: {{{pairs}}}` to this site"


def _labels_for(config: StudyConfig, site: SiteConfig, listing: Listing) -> Labels:
    """Use the site's `label_map`, else the names that the data set gives its mask values."""
    masks = config.outputs.per_pixel
    known = {fold_id(name): index for index, name in enumerate(config.classes)}
    named = {v: known[fold_id(n)] for v, n in listing.label_names.items() if fold_id(n) in known}
    if site.label_map or all(value == index for value, index in named.items()):
        return Labels(config.classes, site.label_map, masks)
    return Labels(config.classes, {v: config.classes[index] for v, index in named.items()}, masks)


def _patients(cases: Sequence[Case], labels: Labels, findings: Findings) -> list[Patient]:
    grouped: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        grouped[_key(case)].append(case)
    patients = []
    for key, own in grouped.items():
        sides = {case.side: case.name for case in own}
        if len(sides) > 1:
            where = " and ".join(f"{side} ({name})" for side, name in sides.items())
            findings.problems.append(
                f"patient {own[0].patient or own[0].name!r} is in {where}. "
                "Put all of a patient's images in one split"
            )
        patients.append(Patient(key, max(_stratum(case, labels) for case in own), own[0].side))
    return patients


def _stratum(case: Case, labels: Labels) -> int:
    try:
        return labels.class_of(case.label) if isinstance(case.label, str) else 0
    except Unusable:
        return 0


def _find_duplicates(entries: Sequence[UsableCase], findings: Findings) -> None:
    first: dict[str, UsableCase] = {}
    for entry in entries:
        if entry.digest is None or (other := first.setdefault(entry.digest, entry)) is entry:
            continue
        name, twin = entry.origin.name, other.origin.name
        cause = f"{name}: is listed twice" if name == twin else f"{name}: is a duplicate of {twin}"
        findings.problems.append(f"{cause}. Remove one, so that no image counts twice")


def _judge_split(survey: Survey, site: SiteConfig, classes: Sequence[str]) -> None:
    counts = Counter(survey.sides.values())
    if empty := [side for side in needed_sides(site) if not counts[side]]:
        survey.findings.problems.append(
            f"{len(survey.sides)} patient(s) leave {some(empty)} empty. Add patients, correct "
            "the patient ids, or give a small site `role: train_only` or `role: test_only`"
        )
        return
    trained = {c for e in survey.entries if survey.sides[e.key] == "train" for c in e.classes}
    absent = [name for index, name in enumerate(classes) if index not in trained]
    if absent and site.trains and not site.annotates:
        survey.findings.warnings.append(f"no usable training image shows {some(absent)}")


def _judge_ids(config: StudyConfig, site: SiteConfig, listing: Listing, findings: Findings) -> None:
    dp = config.dp_at(site.name)
    if listing.identified or not listing.cases or (dp and dp.each_image_is_a_patient):
        return
    if dp:
        findings.problems.append(
            "differential privacy protects patients, but the data has no patient ids. Use a "
            "manifest with a `patient` column or, if no two images share a patient, set "
            "`dp.each_image_is_a_patient: true`"
        )
    else:
        findings.warnings.append(
            "no patient ids, so each image (or subfolder) counts as a patient. If a patient has "
            "several, scores will be too high: use a manifest with a `patient` column"
        )


def _judge_numbering(listing: Listing, labels: Labels, findings: Findings) -> None:
    written = {fold_id(case.label) for case in listing.cases if isinstance(case.label, str)}
    if "0" not in written and any(map(labels.is_position, written)):
        findings.problems.append(
            f"the labels are {some(sorted(written))}, which may count from 0 or from 1. "
            "Give this site a `label_map` that names the class of each"
        )


def _phantom_listing(phantoms: Phantoms, config: StudyConfig) -> Listing:
    names = [f"phantom-{phantoms.site}-{number:03}" for number in range(phantoms.patients)]
    kinds = 1 if config.outputs.per_pixel else len(config.classes)
    cases = (Case(name, (), config.classes[i % kinds], name) for i, name in enumerate(names))
    return Listing("synthetic phantoms", tuple(cases), identified=True)


def survey_site(
    config: StudyConfig, site: SiteConfig, kept: KeptSplit, keep: Callable[[Sample], int]
) -> Survey:
    """Read all of a site's data, handing each sample to `keep`. Writes nothing."""
    recipe, findings = Recipe.of(config, site), Findings()
    try:
        phantoms = Phantoms.parse(site.data) if site.data.startswith(PREFIX) else None
        if phantoms:
            listing = _phantom_listing(phantoms, config)
        else:
            listing = list_cases(Path(site.data), config.outputs.per_pixel, recipe.dims, findings)
        labels = _labels_for(config, site, listing)
    except ConfigError as error:
        raise ConfigError(f"site {site.name}: {error}") from None
    survey = Survey(listing.layout, listing.identified, findings=findings)
    _judge_ids(config, site, listing, findings)
    _judge_numbering(listing, labels, findings)
    patients = _patients(listing.cases, labels, findings)
    chosen = take_part(patients, site.part or "1/1")
    reader = _Reader(recipe, labels, phantoms, findings)
    cases = sorted((c for c in listing.cases if _key(c) in chosen), key=lambda c: fold_id(c.name))
    survey.entries = [entry for case in cases if (entry := reader.read(case, keep))]
    reader.conclude()
    _find_duplicates(survey.entries, findings)
    digests: dict[str, list[str]] = defaultdict(list)
    for entry in survey.entries:
        digests[entry.key] += [entry.digest] if entry.digest else []
    survey.patients = [
        Patient(p.key, p.stratum, p.side, tuple(digests[p.key]))
        for p in patients
        if p.key in chosen
    ]
    survey.sides = deal_by_role(site, survey.patients, kept, findings)
    if listing.cases or not findings.problems:
        _judge_split(survey, site, config.classes)
    return survey
