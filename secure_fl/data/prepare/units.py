"""The units of an image's channels. `check`, `predict` and `evaluate` all compare them here."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from secure_fl.config.data import PreprocessingConfig
from secure_fl.data.cases import Concerns
from secure_fl.data.formats.scan import Measure, Scan

Units = tuple[str, ...]
"""One for each channel. It is empty where the files state none."""


def converted(scan: Scan, preprocessing: PreprocessingConfig) -> Scan:
    """Return the scan in the units in which the network takes it."""
    if preprocessing.dicom_units == "stored":
        return scan
    array, notes = scan.array, list(scan.notes)
    for channel, measure in enumerate(scan.measures):
        notes += [measure.doubt] * bool(measure.doubt)
        if measure.line is not None and ((measure.line[0] != 1) | (measure.line[1] != 0)).any():
            array = array.astype(np.float32, copy=array is scan.array)
            array[channel] = array[channel] * measure.line[0] + measure.line[1]
    measures = tuple(Measure(each.converted, each.converted) for each in scan.measures)
    eight_bit = scan.eight_bit and array is scan.array
    return replace(scan, array=array, measures=measures, notes=tuple(notes), eight_bit=eight_bit)


def units_of(scan: Scan) -> Units:
    """Return the units of a `converted` scan. Outside DICOM, only CT can be recognised."""
    measures = scan.measures or (Measure(),) * len(scan.array)
    ct = scan.ct or (False,) * len(measures)
    units = tuple(each.unit or "HU" * is_ct for each, is_ct in zip(measures, ct, strict=True))
    return units if any(units) else ()


def compare_units(
    owners: Mapping[Units, str], preprocessing: PreprocessingConfig, concerns: Concerns
) -> None:
    """Report a channel that comes in two units. Each set of units comes with who has it."""
    first: dict[int, tuple[str, str]] = {}
    for units, owner in owners.items():
        for channel, unit in enumerate(units):
            usual, other = first.setdefault(channel, (unit, owner)) if unit else (unit, owner)
            if unit == usual:
                continue
            which = f"its channel {channel + 1} " * (len(units) > 1)
            text = f"{owner}: {which}is in the unit {unit}, but {other} in {usual}"
            windows = preprocessing.windows
            if not (windows[channel] if len(windows) == len(units) else any(windows)):
                concerns.warn(f"{text}. See that they show the same kind of image", "other")
            elif preprocessing.dicom_units == "stored":
                concerns.warn(f"{text}, and one `preprocessing.window` cannot fit both", "other")
            else:
                concerns.problems.append(
                    f"{text}, and one `preprocessing.window` cannot fit both. Give images in one "
                    "unit; PET needs the weight, dose and times in its header"
                )
