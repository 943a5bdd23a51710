"""The unit of a DICOM image's values, and how they become SUV or another physical quantity."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from secure_fl.data.formats.dicom_frames import Frame
from secure_fl.data.formats.dicom_suv import NoSuv, scan_start, to_suv
from secure_fl.data.formats.scan import Measure

_NO_UNIT = ("", "1", "US", "NONE")
_SPECTRAL_CT = ("MGML", "Z_EFF", "ED", "EDW", "PCT")
_NAMES = {"BQML": "Bq/ml", "GML": "SUV", "SUVBW": "SUV", "CM2ML": "SUVbsa", "[HNSF'U]": "HU"}


def _named(code: object) -> str:
    """Spell a unit in one way. A model records it, so free text counts as no unit."""
    text = str(code or "").strip()
    if suv := re.search(r"\{(SUV[\w()]+)\}", text):
        text = re.sub("[()]", "", suv[1])
    text = _NAMES.get(text.upper().replace("BQ/ML", "BQML"), text)
    return text if text not in _NO_UNIT and re.fullmatch(r"[\w/.*%{}\[\]-]{1,16}", text) else ""


def _mapping(frame: Frame) -> tuple[str, Any]:
    """Return the unit and the item of a frame's linear real-world mapping, if it has one."""
    found: dict[str, list[Any]] = {}
    keyword = "RealWorldValueMappingSequence"
    for item in frame.items(keyword) or frame.header.get(keyword, []):
        code = (item.get("MeasurementUnitsCodeSequence") or [{}])[0].get("CodeValue")
        found.setdefault(_named(code), []).append(item)
    # Several items in one unit are the pieces of a curve.
    linear = {
        u: own[0] for u, own in found.items() if own[0].get("RealWorldValueSlope") and not own[1:]
    }
    unit = "SUV" if "SUV" in linear else next(iter(linear), "")
    return unit, linear.get(unit)


def _stated(frame: Frame) -> str:
    """Return the unit of a frame's values after its slope and intercept."""
    header = frame.header
    if header.get("Modality") == "CT":
        return kind if (kind := frame.value("RescaleType")) in _SPECTRAL_CT else "HU"
    if header.get("Modality") != "PT":
        return ""
    unit, kind = _named(header.get("Units") or frame.value("RescaleType")), header.get("SUVType")
    return _named(f"SUV{kind.lower()}") if unit == "SUV" and kind else unit


def _linear(frame: Frame) -> tuple[str, float, float]:
    """Return a frame's physical unit, with the slope and intercept that lead to it."""
    unit, item = _mapping(frame)
    stated = _stated(frame)
    is_map = "Parametric" in str(getattr(frame.header.get("SOPClassUID"), "name", ""))
    if item is None or not (is_map or unit == "SUV" or (unit and not stated)):
        dose = frame.header.get("DoseUnits") == "GY" and frame.header.get("DoseGridScaling")
        return ("Gy", float(dose), 0) if dose else (stated, 1, 0)
    # A mapping starts from the stored values, so the modality's own slope is taken back.
    slope = item.RealWorldValueSlope / (frame.value("RescaleSlope") or 1)
    shift = slope * (frame.value("RescaleIntercept") or 0)
    return unit, slope, (item.get("RealWorldValueIntercept") or 0) - shift


def measure_of(frames: Sequence[Frame]) -> Measure:
    """Return the frames' units, with a slope and an intercept for each frame in turn."""
    units, slopes, intercepts = zip(*map(_linear, frames), strict=True)
    stated, unit, lines = _stated(frames[0]), units[0], np.array([slopes, intercepts], float)
    if frames[0].header.get("Modality") != "PT" and not unit.startswith("SUV"):
        return Measure(stated, unit, lines)
    try:
        start = scan_start([frame.header for frame in frames])
        factors = [
            to_suv(frame.header, own, start) for frame, own in zip(frames, units, strict=True)
        ]
    except (NoSuv, ValueError, TypeError, ArithmeticError) as error:
        cause = error if isinstance(error, NoSuv) else "its header is not valid"
        return Measure(stated, unit, lines, f"are PET that cannot be converted to SUV, as {cause}")
    return Measure(stated, "SUV", lines * factors)
