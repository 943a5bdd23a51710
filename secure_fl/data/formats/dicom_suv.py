"""PET as SUV: the activity in a gram of tissue, over the dose for each gram of the patient."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydicom.valuerep import DT

_HOUR, _DAY = 3600, 86400
_ANY_DAY = "20000101"
# Where Siemens and GE note the time to which they corrected for decay.
_CORRECTED_TO = {"SIEMENS": 0x00711022, "GE ": 0x0009100D}
_PHILIPS_TO_SUV, _PHILIPS_TO_BECQUERELS = 0x70531000, 0x70531009


class NoSuv(Exception):
    """A header does not allow the conversion. The text is a cause, and quotes none of it."""


def _needed(item: Any, keyword: str) -> float:
    with suppress(TypeError, ValueError):
        if 0 < (value := float(item.get(keyword))) < math.inf:
            return value
    raise NoSuv(f"it lacks `{keyword}`")


def _private(header: Any, maker: str, tag: int) -> str:
    """Return a maker's own attribute as text. Without its dictionary, it comes as bytes."""
    ours = f"{header.get('Manufacturer')} ".upper().startswith(maker) and tag in header
    value = (header[tag].value if ours else None) or ""
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip(" \0")


def _seconds(moment: object) -> float | None:
    """Read a date with a time. A series' times share one zone, which only some of them state."""
    with suppress(ValueError):
        if len(text := str(moment or "").replace(":", "")) >= len("YYYYMMDDHHMM"):
            return (datetime.combine(DT(text), DT(text).time()) - datetime.min).total_seconds()
    return None


def _moment(header: Any, event: str) -> float | None:
    days = map(header.get, (f"{event}Date", "AcquisitionDate", "SeriesDate"))
    time = header.get(f"{event}Time")
    return _seconds(f"{next(filter(None, days), _ANY_DAY)}{time}") if time else None


def _counted_at(header: Any, half_life: float) -> float | None:
    """Return when a slice's activity equalled its mean over the time that it was counted."""
    decayed = math.log(2) * float(header.get("ActualFrameDuration") or 0) / 1000 / half_life
    delay = half_life * math.log2(decayed / -math.expm1(-decayed)) if decayed else 0
    return (start := _moment(header, "Acquisition")) and start + delay


def scan_start(headers: Sequence[Any]) -> float | None:
    """Return when a series began, unless a later program has put its own time in the header."""
    starts = [start for header in headers if (start := _moment(header, "Acquisition"))]
    series = _moment(headers[0], "Series")
    if series and series <= min(starts, default=series):
        return series
    stepped = any(header.get("FrameReferenceTime") for header in headers)
    return min(starts) if starts[1:] and not stepped else None


def _corrected_to(header: Any, half_life: float, start: float | None) -> float | None:
    """Return the moment whose activity the pixels show."""
    if header.get("DecayCorrection") == "NONE" or header.get("DecayCorrected") == "NO":
        return _counted_at(header, half_life)
    own = (_private(header, maker, tag) for maker, tag in _CORRECTED_TO.items())
    stated = map(_seconds, (header.get("DecayCorrectionDateTime"), *own))
    if found := next(filter(None, stated), start):
        return found
    offset, counted = header.get("FrameReferenceTime"), _counted_at(header, half_life)
    if offset is None or counted is None:
        return None
    # GE counts this offset to a slice's start, and other makers to its mean activity.
    is_ge = f"{header.get('Manufacturer')} ".upper().startswith("GE ")
    return ((is_ge and _moment(header, "Acquisition")) or counted) - float(offset) / 1000


def _dose_left(header: Any, start: float | None) -> float:
    """Return the becquerels that were left of the dose at the moment which the pixels show."""
    tracer = (header.get("RadiopharmaceuticalInformationSequence") or [{}])[0]
    dose = _needed(tracer, "RadionuclideTotalDose")
    dose *= 1e6 if dose < 1e4 else 1  # Enhanced PET gives megabecquerels, and some others do.
    if header.get("DecayCorrection") == "ADMIN":
        return dose
    half_life = _needed(tracer, "RadionuclideHalfLife")
    dated = _seconds(tracer.get("RadiopharmaceuticalStartDateTime"))
    # Anonymisers move some dates and not others, so only a long-lived tracer goes by them.
    by_date = half_life > 4 * _HOUR
    given = dated if dated or by_date else _moment(tracer, "RadiopharmaceuticalStart")
    if not (given and (shown := _corrected_to(header, half_life, start))):
        raise NoSuv("it lacks the time of the injection or of the scan")
    waited = shown - given if by_date else (shown - given + _HOUR) % _DAY - _HOUR
    if not -_HOUR <= waited < 8 * half_life:
        raise NoSuv("its times of injection and scan do not fit together")
    return dose * math.exp2(-waited / half_life)


def _kilograms(header: Any) -> float:
    weight = _needed(header, "PatientWeight")
    return weight / 1000 if weight >= 1000 else weight


def _size(header: Any, kind: str) -> float:
    """Return what another kind of SUV has in place of the weight, by DICOM's formulas."""
    weight, height = _kilograms(header), _needed(header, "PatientSize")
    height *= 100 if height < 3 else 1
    if kind == "BSA":  # In tenths of a square metre, which relate to cm2 as kilograms to grams.
        return 0.07184 * math.pow(weight, 0.425) * math.pow(height, 0.725)
    squared = (weight / height) ** 2
    index = 1e4 * squared / weight
    sizes = {
        "LBM": (1.1 * weight - 120 * squared, 1.07 * weight - 148 * squared),
        "LBMJAMES128": (1.1 * weight - 128 * squared, 1.07 * weight - 148 * squared),
        "LBMJANMA": (9270 * weight / (6680 + 216 * index), 9270 * weight / (8780 + 244 * index)),
        "IBW": (48 + 1.06 * (height - 152), 45.5 + 0.91 * (height - 152)),
    }
    sex = header.get("PatientSex")
    if kind not in sizes or sex not in ("M", "F") or sizes[kind][sex == "F"] <= 0:
        raise NoSuv("it is another kind of SUV, and its header does not say how to undo that")
    return sizes[kind][sex == "F"]


def to_suv(header: Any, unit: str, start: float | None) -> float:
    """Return the factor from `unit` to SUV by body weight. `start` is the series' `scan_start`."""
    if unit.startswith("SUV"):
        return 1 if unit == "SUV" else _kilograms(header) / _size(header, unit[3:].upper())
    corrections = header.get("CorrectedImage") or "ATTN"
    if "ATTN" not in corrections or header.get("AttenuationCorrected") == "NO":
        raise NoSuv("it is not corrected for attenuation")
    becquerels = 1.0
    if unit != "Bq/ml":
        if factor := float(_private(header, "PHILIPS", _PHILIPS_TO_SUV) or 0):
            return factor
        if not (becquerels := float(_private(header, "PHILIPS", _PHILIPS_TO_BECQUERELS) or 0)):
            raise NoSuv("its `Units` are no activity")
    return becquerels * 1000 * _kilograms(header) / _dose_left(header, start)
