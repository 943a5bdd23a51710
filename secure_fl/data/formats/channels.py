"""Reading the channels of one image, in the order that the study names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from secure_fl.config.data import channel_key
from secure_fl.data.formats.channel_names import (
    MODALITIES,
    are_names,
    order_by_names,
    order_by_paths,
)
from secure_fl.data.formats.files import grid_difference, read_scan
from secure_fl.data.formats.scan import CT_NOTE, Measure, Scan, Unusable, check_size, in_memory

UNCONFIRMED = (
    "have channels that neither their file names nor the data's description name; they are taken "
    "in the order of `channel_names`"
)
MISPLACED_CT = "hold Hounsfield units in another channel than the one named CT. Check their order"
ALPHA = (
    "have an alpha channel that varies, and it is dropped as transparency. If it holds data, count "
    "it in `channels` or `channel_names`"
)
FURTHER = "have more channels than `channel_names` lists, and those are left out"


def _order_by_modality(scan: Scan, wanted: Sequence[str]) -> list[int] | None:
    """Return which channel is each wanted one, if DICOM's modalities settle it."""
    needed = [MODALITIES.get(channel_key(name), "") for name in wanted]
    if len(set(needed)) == len(needed) and sorted(needed) == sorted(scan.modalities):
        return [scan.modalities.index(each) for each in needed]
    return None


def _check_modalities(scan: Scan, names: Sequence[str]) -> None:
    for name, modality in zip(names, scan.modalities, strict=False):
        needed = MODALITIES.get(channel_key(name))
        if needed and modality in MODALITIES.values() and modality != needed:
            raise Unusable(
                f"has a DICOM series of modality {modality} as its channel {name}. "
                "List the right series, or correct `channel_names`"
            )


def _picked(scan: Scan, order: list[int]) -> Scan:
    if order == list(range(len(scan.array))):
        return scan
    return replace(
        scan,
        array=scan.array[order],
        colour=False,
        modalities=tuple(scan.modalities[index] for index in order if scan.modalities),
        measures=tuple(scan.measures[index] for index in order if scan.measures),
        padding=None if scan.padding is None else scan.padding[order],
        notes=(*scan.notes, *[FURTHER] * (len(order) < len(scan.array))),
    )


def _with_alpha_settled(scan: Scan, channels: int = 0) -> Scan:
    """Take alpha for a channel if the network has one for it. Otherwise drop it."""
    if scan.alpha is None:
        return scan
    if len(scan.array) + 1 == channels:
        array = np.concatenate([scan.array, scan.alpha])
        return replace(scan, array=array, colour=False, alpha=None)
    varies = bool(scan.alpha.min() != scan.alpha.max())
    return replace(scan, alpha=None, notes=(*scan.notes, *[ALPHA] * varies))


def _joined(paths: Sequence[Path], dims: int, channels: int) -> Scan:
    scans = [first := _with_alpha_settled(read_scan(paths[0], dims), channels * (len(paths) == 1))]
    for path in paths[1:]:
        try:
            scans.append(_with_alpha_settled(read_scan(path, dims)))
            if difference := grid_difference(first, scans[-1]):
                raise Unusable(f"{difference}. Register the channels to one grid")
        except Unusable as error:
            raise Unusable(f"its channel {path.name} {error}") from None
        check_size((sum(len(scan.array) for scan in scans), *first.shape))
    if len(scans) == 1:
        return first
    array = np.concatenate([scan.array for scan in scans])
    padding = [np.zeros(s.array.shape, bool) if s.padding is None else s.padding for s in scans]
    return replace(
        first,
        array=array,
        colour=False,
        eight_bit=first.eight_bit and array.itemsize == 1,
        modalities=tuple(m for s in scans for m in s.modalities or [""] * len(s.array)),
        measures=tuple(m for s in scans for m in s.measures or [Measure()] * len(s.array)),
        notes=tuple(dict.fromkeys(note for s in scans for note in s.notes)),
        padding=np.concatenate(padding) if any(s.padding is not None for s in scans) else None,
    )


def _has_hounsfield_units(scan: Scan, channel: int) -> bool:
    """Whether a channel shows air near -1000 and tissue near 0, with little between or below."""
    values = scan.array[channel]
    if values.dtype.kind not in "if":
        return False
    values = values[(slice(None, None, 1 + round(values.size / 2**21) // 2),) * values.ndim]
    _, air, between, tissue, _ = np.histogram(values, [-2e4, -1100, -850, -250, 250, 2e4])[0]
    low = np.count_nonzero((values > -1600) & (values < -1100))
    return bool(min(air, tissue) > 0.02 * values.size and air > 3 * low and between < air + tissue)


def _with_ct(scan: Scan, names: Sequence[str]) -> Scan:
    """Mark the channels that are CT: by their modality, else their name, else their values."""
    count = len(scan.array)
    named = (
        [channel_key(name) == "ct" for name in names] if len(names) == count else [False] * count
    )
    modalities = scan.modalities or ("",) * count
    seen = [m == "CT" if m else _has_hounsfield_units(scan, c) for c, m in enumerate(modalities)]
    # A CT that was saved as a picture has been through a window already.
    ct = tuple(s or (n and not scan.eight_bit) for s, n in zip(seen, named, strict=True))
    misplaced = any(named) and any(seen) and not any(map(min, named, seen))
    notes = (*scan.notes, *[CT_NOTE] * any(ct), *[MISPLACED_CT] * misplaced)
    return replace(scan, ct=ct, notes=notes)


@in_memory()
def read_channels(
    paths: Sequence[Path],
    dims: int,
    stated: Sequence[str] = (),
    wanted: Sequence[str] = (),
    channels: int = 0,
) -> Scan:
    """Read one image, from a single file or from a file for each channel.

    `stated` is what the data's description calls each file, or each channel of a single one.
    `wanted` is the study's `channel_names`: the result has those channels, in that order.
    `channels` is how many the network takes from the file, which tells alpha from data.
    """
    stated = stated if are_names(stated) else ()
    files = None
    if wanted:
        by_description = len(stated) == len(paths) > 1
        files = order_by_names(stated, wanted) if by_description else order_by_paths(paths, wanted)
    scan = _joined([paths[index] for index in files] if files else paths, dims, channels)
    if files and len(files) < len(paths):
        scan = replace(scan, notes=(*scan.notes, FURTHER))
    count = 1 if scan.colour and len(wanted) == 1 else len(scan.array)
    if not wanted or (scan.colour and count == 1):
        return _with_ct(scan, stated)
    if len(stated) == count and not files:
        scan = _picked(scan, order_by_names(stated, wanted))
    elif count != len(wanted):
        raise Unusable(
            f"has {count} channel{'s' * (count > 1)}, but `channel_names` lists {len(wanted)} "
            f"({', '.join(wanted)}). Give it each of those, and no other"
        )
    elif not files and (order := _order_by_modality(scan, wanted)):
        scan = _picked(scan, order)
    elif not files and count > 1 and not scan.colour:
        scan = replace(scan, notes=(*scan.notes, UNCONFIRMED))
    _check_modalities(scan, wanted)
    return _with_ct(scan, wanted)
