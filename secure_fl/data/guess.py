"""What a look at a site's data suggests for a configuration."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from secure_fl.data.cases import Findings, Listing
from secure_fl.data.channels import read_channels
from secure_fl.data.formats import read_scan, suffix_of
from secure_fl.data.labels import mask_values
from secure_fl.data.layouts import list_cases, looks_paired
from secure_fl.data.scan import CT_NOTE, Unusable
from secure_fl.errors import DataError

_LOOKED_AT = {2: 200, 3: 12}


@dataclass(frozen=True, repr=False)
class ImageSummary:
    """What one image and its mask say about the settings."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    channels: int
    is_ct: bool
    values: tuple[int, ...]
    """The values in its mask."""


@dataclass(frozen=True, repr=False)
class Guess:
    masks: bool
    dims: int
    listing: Listing
    images: list[ImageSummary]
    """Of a sample of the cases, evenly spread."""


def _has_masks(path: Path) -> bool:
    with suppress(Unusable, OSError):
        if path.is_dir() and looks_paired(path):
            return True
    listing = list_cases(path, True, 2, Findings())
    labels = (Path(case.label) for case in listing.cases[:10])
    return any(
        suffix_of(label) or label.is_file() or _is_mask_folder(label, path) for label in labels
    )


def _is_mask_folder(label: Path, manifest: Path) -> bool:
    """Whether a label names a DICOM series, and not a class that also has a folder of its name."""
    return label.is_dir() and label.parent not in (manifest, manifest.parent)


def _look(listing: Listing, dims: int, findings: Findings) -> Iterator[ImageSummary]:
    for case in listing.cases[:: -(-len(listing.cases) // _LOOKED_AT[dims]) or 1]:
        try:
            scan = read_channels(case.images, dims)
            mask = read_scan(case.label, dims, mask=True) if isinstance(case.label, Path) else None
            values = mask_values(mask) if mask else ()
        except Unusable as error:
            findings.problems.append(f"{case.name}: {error}")
            continue
        yield ImageSummary(scan.shape, scan.spacing, len(scan.array), CT_NOTE in scan.notes, values)


def guess(path: Path, masks: bool | None, dims: int | None) -> Guess:
    """Work out a site's task and number of axes, and sample its images.

    Volumes are tried first, since each slice of a DICOM series would pass as a 2D image.
    """
    masks = _has_masks(path) if masks is None else masks
    causes = []
    for axes in (dims,) if dims else (3, 2):
        findings = Findings()
        listing = list_cases(path, masks, axes, findings)
        if images := list(_look(listing, axes, findings)):
            return Guess(masks, axes, listing, images)
        causes += findings.problems[:1]
    telling = [cause for cause in causes if "`image_size`" not in cause] or causes
    raise DataError(f"no image in {path} can be used. {telling[-1]}")
