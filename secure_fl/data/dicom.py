"""DICOM files and series, through pydicom."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import pixels, uid

from secure_fl.data.formats import is_dicom, series_files
from secure_fl.data.geometry import LPS_TO_RAS, Affine, place, unplace
from secure_fl.data.scan import CT_NOTE, Scan, Unusable, check_size, wrong_axes

logging.getLogger("pydicom").propagate = False

_CONVERT = "Convert it to NIfTI, with dcm2niix for example"
_UNEVEN = 0.1
"""How far a slice may lie from its place in an even stack, in slices."""
_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}
_COPIED = (
    *("SpecificCharacterSet", "PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
    *("ReferringPhysicianName", "FrameOfReferenceUID", "InstanceNumber", "PatientOrientation"),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "ImagerPixelSpacing"),
    *("SliceThickness", "Rows", "Columns"),
)


@dataclass(frozen=True, eq=False, repr=False)
class _Frame:
    path: Path
    header: Any
    index: int

    def value(self, keyword: str) -> Any:
        """An attribute, from wherever an enhanced or a classic file keeps it."""
        own = self.header.get("PerFrameFunctionalGroupsSequence", [])[self.index : self.index + 1]
        for groups in (*own, *self.header.get("SharedFunctionalGroupsSequence", [])):
            for item in groups.get(_GROUPS[keyword], []):
                if item.get(keyword) is not None:
                    return item.get(keyword)
        return self.header.get(keyword)

    def numbers(self, keyword: str, count: int) -> NDArray[np.float64] | None:
        values = np.array(self.value(keyword) or [], dtype=np.float64)
        return values if values.shape == (count,) else None

    def spacing(self) -> NDArray[np.float64] | None:
        """Return the millimetres between rows, then between columns."""
        stated = self.value("PixelSpacing") or self.header.get("ImagerPixelSpacing") or []
        values = np.array(stated, dtype=np.float64)
        return values if values.shape == (2,) and (values > 0).all() else None


def _open(path: Path) -> Any:
    header = pydicom.dcmread(path, force=True, defer_size="16 KB")
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = {
            (True, True): uid.ImplicitVRLittleEndian,
            (False, False): uid.ExplicitVRBigEndian,
        }.get(header.original_encoding, uid.ExplicitVRLittleEndian)
    return header


def patient_id(path: Path) -> str | None:
    """Return `PatientID`, or None if it is absent or the file is damaged (`read` reports that)."""
    try:
        first = series_files(path)[0] if path.is_dir() else path
        return str(_open(first).get("PatientID") or "").strip() or None
    except Exception:  # pydicom raises all kinds on damaged files.
        return None


def has_many_frames(path: Path) -> bool:
    try:
        return int(_open(path).get("NumberOfFrames") or 1) > 1
    except Exception:  # As above.
        return False


def _kind(header: Any) -> str:
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    return str(getattr(kind, "name", "") or "")


def _accompanies_images(header: Any) -> bool:
    """Whether this is a report, plan, dose or contour set, as exports put beside the slices."""
    return _kind(header).endswith("Storage") and "Image" not in _kind(header)


def _headers(path: Path) -> Iterator[Any]:
    """Yield the header of a file, or of each file in a folder, passing over damaged ones."""
    with suppress(OSError):
        for file in series_files(path) if path.is_dir() else [path] * is_dicom(path):
            try:
                with warnings.catch_warnings(action="ignore"):
                    header = _open(file)
            except Exception:  # pydicom raises all kinds on damaged files.
                continue
            yield header


def _is_outline(header: Any) -> bool:
    return "Segmentation" in _kind(header) or "Structure Set" in _kind(header)


def is_outline(path: Path) -> bool:
    """Whether this is a DICOM SEG or RTSTRUCT file, or a folder that holds only such files."""
    kinds = map(_is_outline, _headers(path))
    return next(kinds, False) and all(kinds)


def series_uid(path: Path) -> str | None:
    """Return the `SeriesInstanceUID` of an image, or of the first image in a folder."""
    images = (header for header in _headers(path) if not _accompanies_images(header))
    return next((str(h.SeriesInstanceUID) for h in images if h.get("SeriesInstanceUID")), None)


def outlined_series(path: Path) -> tuple[str, ...]:
    """Return the `SeriesInstanceUID` of each series that a SEG or RTSTRUCT refers to."""
    found = []
    with suppress(Exception):  # A damaged sequence fails only when it is first used.
        for header in _headers(path):
            found += list(header.get("ReferencedSeriesSequence", []))
            for frame in header.get("ReferencedFrameOfReferenceSequence", []):
                for study in frame.get("RTReferencedStudySequence", []):
                    found += list(study.get("RTReferencedSeriesSequence", []))
    return tuple(dict.fromkeys(str(s.SeriesInstanceUID) for s in found if "SeriesInstanceUID" in s))


def _frames_of(path: Path, header: Any, within: str) -> list[_Frame]:
    if "Segmentation" in _kind(header) or "Structure Set" in _kind(header):
        raise Unusable(f"{within}is a DICOM segmentation or contour set. Export it as a NIfTI mask")
    stores = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
    if "Rows" not in header or not any(name in header for name in stores):
        raise Unusable(f"{within}holds no pixels: it is cut short, or no image. Export it again")
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise Unusable(f"{within}is a Siemens mosaic of many slices. {_CONVERT}")
    count = int(header.get("NumberOfFrames") or 1)
    check_size((count, header.Rows, header.Columns, header.get("SamplesPerPixel", 1)))
    return [_Frame(path, header, index) for index in range(count)]


def _frames(path: Path) -> list[_Frame]:
    if not path.is_dir():
        return _frames_of(path, _open(path), "")
    headers = {file: _open(file) for file in series_files(path)}
    images = {file: h for file, h in headers.items() if not _accompanies_images(h)}
    if not images:
        raise Unusable("is a folder without DICOM images. Name an image, or the folder of a series")
    frames = [
        f for file, h in images.items() for f in _frames_of(file, h, f"its file {file.name} ")
    ]
    if (count := len({h.get("SeriesInstanceUID") for h in images.values()})) > 1:
        raise Unusable(f"mixes {count} DICOM series. Give each its own folder")
    if len({(h.Rows, h.Columns, h.get("SamplesPerPixel")) for h in images.values()}) > 1:
        raise Unusable("holds slices of different sizes. Remove localisers and reports")
    check_size((len(frames), frames[0].header.Rows, frames[0].header.Columns))
    return frames


def _plane(frame: _Frame) -> NDArray[np.float64] | None:
    """In LPS: the step to the next row, the step to the next column, and the first pixel."""
    cosines, spacing = frame.numbers("ImageOrientationPatient", 6), frame.spacing()
    position = frame.numbers("ImagePositionPatient", 3)
    if cosines is None or spacing is None or position is None:
        return None
    return np.column_stack([cosines[3:] * spacing[0], cosines[:3] * spacing[1], position])


def _stack(frames: Sequence[_Frame]) -> tuple[list[_Frame], Affine]:
    """Frames in their order in space, and the RAS affine of (rows, columns, slices)."""
    planes = np.array([plane for frame in frames if (plane := _plane(frame)) is not None])
    placed = all(not f.index or "PerFrameFunctionalGroupsSequence" in f.header for f in frames)
    if len(planes) < len(frames) or not placed:
        raise Unusable(f"does not give each frame a position in space. {_CONVERT}")
    if not np.allclose(planes[:, :, :2], planes[0, :, :2], atol=1e-3):
        raise Unusable("holds slices of different orientation or spacing. Remove localisers")
    heights = planes[:, :, 2] @ np.cross(planes[0, :, 0], planes[0, :, 1])
    order = np.argsort(heights)
    positions = planes[order, :, 2]
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if gaps.min() < 1e-4:
        raise Unusable("holds several slices at one position (times, echoes or copies). Keep one")
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    even = positions[0] + np.arange(len(frames))[:, None] * step
    if np.linalg.norm(positions - even, axis=1).max() > _UNEVEN * np.linalg.norm(step):
        raise Unusable(
            f"has slices {gaps.min():.3g} to {gaps.max():.3g} mm apart. Add the missing ones, "
            "or resample it to NIfTI"
        )
    affine = np.vstack([np.column_stack([planes[0, :, :2], step, positions[0]]), [0, 0, 0, 1]])
    return [frames[index] for index in order], LPS_TO_RAS @ affine


def _decode(frame: _Frame) -> NDArray[Any]:
    syntax = frame.header.file_meta.TransferSyntaxUID
    try:
        return np.asarray(pixels.pixel_array(frame.header, index=frame.index))
    except (RuntimeError, NotImplementedError):
        raise Unusable(
            f"is compressed as {syntax.name}, and no installed decoder reads it. Run "
            "`pip install python-gdcm 'pylibjpeg[all]'`, or export it uncompressed"
        ) from None


def _values(frame: _Frame, mask: bool) -> NDArray[Any]:
    """(rows, columns, channels) in the modality's units, with bright as high."""
    array, header = _decode(frame), frame.header
    shades = header.get("PhotometricInterpretation")
    if shades == "PALETTE COLOR" and not mask:
        array = pixels.apply_color_lut(array, header)[..., :3]
    if array.ndim == 3:
        return array
    if shades == "MONOCHROME1" and not mask:
        signed = array.dtype.kind != "u"
        array = -1 - array if signed else (2 ** int(header.BitsStored) - 1) - array
    slope, intercept = frame.value("RescaleSlope") or 1, frame.value("RescaleIntercept") or 0
    if header.get("ModalityLUTSequence"):
        array = pixels.apply_modality_lut(array, header)
    elif (slope, intercept) != (1, 0):
        array = array.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    return array[..., None]


def read(path: Path, dims: int, mask: bool) -> Scan:
    frames = _frames(path)
    first = frames[0].header
    if (len(frames) == 1) != (dims == 2):
        raise wrong_axes((first.Rows, first.Columns, len(frames))[: 5 - dims], dims)
    colour = first.get("SamplesPerPixel") == 3 or (
        first.get("PhotometricInterpretation") == "PALETTE COLOR" and not mask
    )
    notes = (CT_NOTE,) * (first.get("Modality") == "CT")
    if dims == 3:
        frames, affine = _stack(frames)
        array = np.stack([_values(frame, mask) for frame in frames], axis=2)
        return place(array, affine, dims, colour=colour, notes=notes)
    array = np.moveaxis(_values(frames[0], mask), -1, 0)
    spacing, plane = frames[0].spacing(), _plane(frames[0])
    return Scan(
        array,
        None if spacing is None else tuple(spacing.tolist()),
        None if plane is None else LPS_TO_RAS[:3, :3] @ plane,
        colour,
        array.dtype == np.uint8 and first.get("BitsStored") == 8,
        notes,
    )


def _copy_groups(groups: Sequence[Any]) -> list[Any]:
    """Only the geometry of an enhanced file's functional groups."""
    copies = [pydicom.Dataset() for _ in groups]
    for source, copy in zip(groups, copies, strict=True):
        for name in ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"):
            if name in source:
                copy.add(source[name])
    return copies


def _derive(source: Any, labels: NDArray[np.uint8], series: str) -> Any:
    """A secondary capture of (frames, rows, columns), in the study and place of `source`."""
    result = pydicom.Dataset()
    for keyword in _COPIED:
        if keyword in source:
            result.add(source[keyword])
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        if keyword in source:
            setattr(result, keyword, _copy_groups(source.get(keyword)))
    result.SOPClassUID = uid.SecondaryCaptureImageStorage
    if len(labels) > 1:
        result.SOPClassUID = uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage
    result.set_pixel_data(labels if len(labels) > 1 else labels[0], "MONOCHROME2", 8)
    result.SeriesInstanceUID, result.SeriesNumber = series, 9001
    result.SeriesDescription = "secure-fl prediction, for research"
    result.Modality, result.ConversionType = "OT", "WSD"
    result.ImageType = ["DERIVED", "SECONDARY"]
    return result


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    """Write one secondary capture for each file of the source, under the same name."""
    frames, stored = _frames(source), labels[..., None]
    if labels.ndim == 3:
        frames, affine = _stack(frames)
        header = frames[0].header
        stored = unplace(labels, affine, (header.Rows, header.Columns, len(frames)))
    files: dict[Path, list[int]] = {}
    for position in sorted(range(len(frames)), key=lambda i: frames[i].index):
        files.setdefault(frames[position].path, []).append(position)
    if source.is_dir():
        target.mkdir()
    series = uid.generate_uid()
    for path, positions in files.items():
        own = np.ascontiguousarray(np.moveaxis(stored[..., positions], -1, 0))
        result = _derive(frames[positions[0]].header, own, series)
        result.save_as(target / path.name if source.is_dir() else target, enforce_file_format=True)
