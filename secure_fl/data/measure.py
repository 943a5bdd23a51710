"""A site's part of the survey. Each image is read, measured and let go: no copy is made."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.data import PreprocessingConfig
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import Case, Concerns
from secure_fl.data.formats.scan import Scan, Unusable, in_memory
from secure_fl.data.labels.mask_labels import Label
from secure_fl.data.labels.site_labels import classes_in
from secure_fl.data.layouts.patients import key_of
from secure_fl.data.layouts.roles import deal_by_role
from secure_fl.data.layouts.split import KeptSplit, keep, read_kept
from secure_fl.data.prepare.case_reader import CaseReader, Remarks, digest_of
from secure_fl.data.prepare.slices import read_image
from secure_fl.data.prepare.units import converted, units_of
from secure_fl.data.prepare.views import Turn
from secure_fl.data.prepare.workers import in_parallel, progress_bar, thread_count
from secure_fl.data.samples import IGNORED, is_foreground
from secure_fl.data.site import for_generated_images
from secure_fl.data.survey import Selection, refuse_problems, select
from secure_fl.errors import ConfigError
from secure_fl.planning.bins import CHANNELS, MOST_PATIENTS, POINTS
from secure_fl.planning.plan import plan_from, required_dims
from secure_fl.planning.scales import Counts, is_private
from secure_fl.planning.tally import Channel, Measured, Structure, tally

_PROBED = 3
_PHANTOM_SIDE = {2: 64, 3: 32}
_VALUES_LOOKED_AT = 2**18
_PEAK_BYTES_A_VALUE = 16
_DENSER_THAN_AIR = -950
_OTHER_AXES = (
    "some images do not have the axes that the study plans for. If the study should be 2D or 3D, "
    "set `planning.dims`; under DP it is 2D otherwise"
)


def _quantiles(values: NDArray[np.generic], shares: NDArray[np.float64]) -> list[float]:
    some = np.sort(values[:: 1 + len(values) // _VALUES_LOOKED_AT].astype(np.float64))
    if not np.isfinite(some).all():
        raise Unusable("holds NaN or infinite values. Replace them, with 0 for example")
    return list(some[(shares * len(some)).astype(np.intp)].tolist()) if len(some) else []


def _channel(scan: Scan, index: int, mask: Label | None) -> Channel:
    values, stated = scan.array[index], (units_of(scan) or ("",) * len(scan.array))[index]
    unit = "HU" if stated == "HU" else "SUV" if stated.startswith("SUV") else "other"
    unit = unit if stated else "8-bit" if scan.eight_bit else "unstated"
    every = 1 + int((values.size / _VALUES_LOOKED_AT) ** (1 / values.ndim))
    spread = values[(slice(None, None, every),) * values.ndim].ravel()
    (brightness,) = _quantiles(spread, np.array([0.995]))
    if unit != "HU":
        return Channel(unit, brightness)
    tissue = spread[spread > _DENSER_THAN_AIR] if mask is None else values[is_foreground(mask)]
    return Channel(unit, brightness, tuple(_quantiles(tissue, (np.arange(POINTS) + 0.5) / POINTS)))


def _structures(mask: Label) -> dict[int, Structure]:
    count = partial(np.bincount, minlength=IGNORED + 1)
    pixels, outline = count(mask[mask != 0]), np.zeros(IGNORED + 1, np.int64)
    for axis in 0, 1:
        along = np.moveaxis(mask, axis, 0)
        differs = along[1:] != along[:-1]
        outline += count(along[1:][differs]) + count(along[:-1][differs])
    widest = min(mask.shape[:2])
    return {
        index: Structure(
            int(pixels[index]), min(widest, 2 * pixels[index] / max(1, outline[index]))
        )
        for index in np.flatnonzero(pixels[:IGNORED]).tolist()
    }


@in_memory()
def measure(stored: Scan, label: Label, preprocessing: PreprocessingConfig) -> Measured:
    """Measure an image with its mask, class or findings, as the network would be given it."""
    scan = converted(stored, preprocessing)
    turn = Turn.of(scan, preprocessing)
    scan, mask = turn.scan(scan), turn.apply(label) if label.ndim > 1 else None
    # A flat image is stored as rows and then columns.
    order = 1 if len(scan.shape) == 3 else -1
    channels = [_channel(scan, index, mask) for index in range(min(len(scan.array), CHANNELS))]
    return Measured(
        scan.shape[::order],
        (scan.spacing or ())[::order],
        (*channels, *[Channel()] * (len(scan.array) - len(channels))),
        scan.colour,
        frozenset(classes_in(label)),
        {} if mask is None else _structures(mask),
    )


@dataclass(repr=False)
class _Visit:
    case: Case
    remarks: Remarks = field(default_factory=Remarks)
    measured: Measured | None = None
    digest: str | None = None


def _visit(reader: CaseReader, visit: _Visit) -> None:
    case, remarks = visit.case, visit.remarks
    try:
        label = None if case.masks or reader.phantoms else reader.labels.of_image(case)
        scan, label = reader.open(case, label, remarks)
        if scan and label is not None:
            visit.measured = measure(scan, label, reader.recipe.preprocessing)
            visit.digest = digest_of(scan)
    except Unusable as error:
        remarks.problems.append(str(error))


def _visit_all(chosen: Selection, concerns: Concerns, most: Mapping[int, int]) -> list[_Visit]:
    """`most` limits, by their number of axes, how many evenly spread patients are read."""
    keys = sorted(patient.key for patient in chosen.patients)
    read = set(keys[:: -(-len(keys) // most.get(chosen.reader.recipe.dims, MOST_PATIENTS)) or 1])
    visits = [_Visit(case) for case in chosen.cases if key_of(case) in read]
    work = partial(_visit, chosen.reader)
    with progress_bar("Surveying images", len(visits)) as advance:
        # The first shows how many fit in memory at once.
        in_parallel(work, visits[:1], 1, advance)
        first = visits[0].measured if visits else None
        values = int(np.prod(first.sides)) * len(first.channels) if first else 0
        threads = thread_count(_PEAK_BYTES_A_VALUE * values) if values else 1
        in_parallel(work, visits[1:], threads, advance)
    for visit in visits:
        concerns.problems += [f"{visit.case.name}: {text}" for text in visit.remarks.problems]
        chosen.reader.labels.add(visit.remarks.masks, visit.case)
    return visits


def _select(
    config: StudyConfig, site: SiteConfig, kept: KeptSplit, dims: int
) -> tuple[Selection, Concerns]:
    sized = config.model_copy(update={"image_size": (_PHANTOM_SIDE[dims],) * dims})
    return select(sized, site, kept, concerns := Concerns()), concerns


def _holds_volumes(chosen: Selection) -> bool:
    for case in chosen.cases[:_PROBED]:
        try:
            return bool(read_image(case.images, chosen.reader.recipe, case.channels))
        except Unusable:
            continue
    return False


def _read(
    config: StudyConfig, site: SiteConfig, kept: KeptSplit, most: Mapping[int, int]
) -> tuple[Selection, list[_Visit], Concerns]:
    """Try volumes first, since each slice of a DICOM series would pass as a flat image."""
    if config.rehearsal:
        config, site = for_generated_images(config, site)
    required = required_dims(config)
    dims = required[0] if required else 2 if site.is_phantom else None
    chosen, concerns = _select(config, site, kept, dims or 3)
    if not (dims or _holds_volumes(chosen)):
        dims, (chosen, concerns) = 2, _select(config, site, kept, 2)
    visits = _visit_all(chosen, concerns, most)
    if concerns.problems and not dims and config.outputs.per_pixel:
        # A site may hold flat images beside its volumes, and a 2D study takes both.
        flat, of_flat = _select(config, site, kept, 2)
        if (again := _visit_all(flat, of_flat, most)) and not of_flat.problems:
            return flat, again, of_flat
    return chosen, visits, concerns


def _unplannable_channels(visits: Sequence[_Visit], config: StudyConfig) -> list[str]:
    counts = {len(v.measured.channels) for v in visits if v.measured and not v.measured.colour}
    stated = config.channels or config.channel_names or config.preprocessing.windows[1:]
    if stated or not is_private(config) or counts <= {1}:
        return []
    return [
        f"the images have {max(counts)} channels, and under DP the survey does not count them. "
        "List them in the study's `channel_names`"
    ]


def survey_of(config: StudyConfig, site: SiteConfig, home: Path | None = None) -> Counts:
    """Return a site's vector for the survey of a study that has no `image_size`.

    It counts the patients that the data does not set aside for the test. Under DP it counts only
    training patients, and so fixes the split in `home`. A `DataError` may name files and patients.
    """
    nobody = tally([], config)
    plan_from(nobody, config)  # A study that no plan suits fails here, before any sum.
    if not site.trains:
        return nobody
    kept = read_kept(home)
    try:
        chosen, visits, concerns = _read(config, site, kept, {})
        chosen.reader.labels.conclude(concerns)
    except ConfigError as error:
        raise ConfigError(f"site {site.name}: {error}") from None
    concerns.problems += _unplannable_channels(visits, config)
    patients = chosen.with_digests((key_of(visit.case), visit.digest) for visit in visits)
    sides = deal_by_role(config, site, patients, kept, concerns)
    concerns.shorten()
    if any("`image_size` has" in text for text in concerns.problems):
        concerns.problems.insert(0, _OTHER_AXES)
    refuse_problems(site, concerns.problems)
    if not is_private(config):
        # Which other patients are dealt to the test depends on who else is at the site.
        return _tally(visits, {each.key for each in patients if each.side != "test"}, config, site)
    if home:
        keep(home, patients, sides)
    return _tally(visits, {key for key, side in sides.items() if side == "train"}, config, site)


def preview_of(
    config: StudyConfig, site: SiteConfig, most: Mapping[int, int] | None = None
) -> Counts:
    """As `survey_of`, for a plan that stays on this machine. It skips what cannot be read.

    `most` gives, for two and three axes, how many patients to read. They stand for the rest.
    """
    chosen, visits, _ = _read(config, site, KeptSplit(), most or {})
    read = {key_of(visit.case) for visit in visits}
    counted = {each.key for each in chosen.patients if each.side != "test"} & read or read
    return _tally(visits, counted, config, site) * round(len(chosen.patients) / max(1, len(read)))


def _tally(
    visits: Sequence[_Visit], counted: Collection[str], config: StudyConfig, site: SiteConfig
) -> Counts:
    images = defaultdict(list)
    for visit in visits:
        if visit.measured and key_of(visit.case) in counted:
            images[key_of(visit.case)].append(visit.measured)
    return tally(images.values(), config, _labelled(config, site))


def _labelled(config: StudyConfig, site: SiteConfig) -> list[int]:
    """Return the classes, other than the background, that a site's labels can show."""
    outputs = config.outputs
    own = {name for i in outputs.annotated(site.annotates) for name in outputs.members[i]}
    return [index for index, name in enumerate(config.classes) if name in own]
