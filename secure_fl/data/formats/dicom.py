"""DICOM images and series, through pydicom."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import pixels, uid

from secure_fl.data.formats.dicom_frames import (
    Frame,
    Stack,
    accompanies_images,
    holds_outlines,
    ids_of,
    image_frames,
    is_map,
    open_header,
    referenced_series,
    stack_frames,
)
from secure_fl.data.formats.dicom_units import measure_of
from secure_fl.data.formats.files import is_dicom, reading, series_files
from secure_fl.data.formats.geometry import LPS_TO_RAS, Affine, place, unplace
from secure_fl.data.formats.scan import Measure, Scan, Unusable, wrong_axes

UNEVEN = "have unevenly spaced slices, and are resampled to even ones"
_IDENTIFYING = {
    "BurnedInAnnotation": "declare burnt-in text that identifies the patient. Black it out, since "
    "a model can learn it and pictures of the data show it",
    "RecognizableVisualFeatures": "declare features by which the patient can be recognised, such "
    "as a face. A model can learn them, and pictures of the data show them",
}
SERIES_NUMBER = 9001
SERIES_DESCRIPTION = "secure-fl prediction, for research"
_COPIED = (
    *("SpecificCharacterSet", "PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
    *("ReferringPhysicianName", "FrameOfReferenceUID", "InstanceNumber", "PatientOrientation"),
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "ImagerPixelSpacing"),
    *("SliceThickness", "Rows", "Columns"),
)


def _headers(path: Path) -> Iterator[Any]:
    """Yield the header of a file, or of each file in a folder, passing over damaged ones."""
    with suppress(OSError):
        for file in series_files(path) if path.is_dir() else [path] * is_dicom(path):
            try:
                with warnings.catch_warnings(action="ignore"):
                    header = open_header(file)
            except Exception:  # pydicom raises all kinds on damaged files.
                continue
            yield header


def _first_stated(path: Path, keyword: str) -> str | None:
    """Return an attribute of the first image that has it. An index or a report is no image."""
    of_map = None
    with suppress(Exception):  # Reading the image will report the damage.
        for header in _headers(path):
            text = str(header.get(keyword) or "").strip()
            if text and not accompanies_images(header):
                return text
            of_map = of_map or (text if is_map(header) else None)
    return of_map or None


def patient_id(path: Path) -> str | None:
    """Return the `PatientID` of an image or a series. Never raises."""
    return _first_stated(path, "PatientID")


def series_uid(path: Path) -> str | None:
    """Return the `SeriesInstanceUID` of an image or a series. Never raises."""
    return _first_stated(path, "SeriesInstanceUID")


def is_volume(folder: Path) -> bool:
    """Whether a folder's DICOM images are the slices of one volume."""
    with suppress(Unusable), reading():
        return len(stack_frames(image_frames(folder)).frames) > 1
    return False


def has_many_frames(path: Path) -> bool:
    with suppress(Exception):  # As above.
        return any(int(header.get("NumberOfFrames") or 1) > 1 for header in _headers(path))
    return False


def is_outline(path: Path) -> bool:
    """Whether this is a DICOM SEG or RTSTRUCT file, or a folder that holds only such files."""
    with suppress(Exception):  # As above.
        kinds = map(holds_outlines, _headers(path))
        return next(kinds, False) and all(kinds)
    return False


def outlined_series(path: Path) -> tuple[str, ...]:
    """Return the `SeriesInstanceUID` of each series that a SEG or RTSTRUCT refers to."""
    found = []
    with suppress(Exception):  # As above.
        for header in _headers(path):
            found += referenced_series(header)
    return tuple(dict.fromkeys(found))


def _is_inverted(header: Any) -> bool:
    # A film usually states both, and they mean one inversion.
    shades, shape = header.get("PhotometricInterpretation"), header.get("PresentationLUTShape")
    return bool(shades == "MONOCHROME1" or shape == "INVERSE")


def _grey(stored: NDArray[Any], frame: Frame, invert: bool) -> NDArray[Any]:
    """Apply the modality's table or slope and then the inversion, in the standard's order."""
    header = frame.header
    if header.get("ModalityLUTSequence"):
        values: NDArray[Any] = pixels.apply_modality_lut(stored, header)
        top = 2 ** int(header.ModalityLUTSequence[0].LUTDescriptor[2]) - 1
        return top - values if invert else values
    if invert:
        # Mirroring the stored range before a slope equals mirroring the output's range after it.
        unsigned = stored.dtype.kind == "u"
        stored = (2 ** int(header.BitsStored) - 1 if unsigned else -1) - stored
    slope, intercept = frame.value("RescaleSlope") or 1, frame.value("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0):
        return stored
    return stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)


def _padding(stored: NDArray[Any], header: Any) -> NDArray[np.bool_]:
    """Mark the pixels that the header calls padding: outside a CT's circle, or a collimator."""
    stated = (header.get(f"PixelPadding{name}") for name in ("Value", "RangeLimit"))
    limits = [value for value in stated if isinstance(value, int)]
    if not limits:
        return np.zeros(stored.shape, dtype=np.bool_)
    # Writers confuse the signed and the unsigned form: 63536 is -2000.
    words = np.array(limits).astype(np.int16 if stored.dtype.kind == "i" else np.uint16)
    return (stored >= int(words.min())) & (stored <= int(words.max()))


def _values(frame: Frame, mask: bool) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return (rows, columns, channels) in the modality's units, and which of them are padding."""
    stored, header = frame.decode(), frame.header
    if header.get("PhotometricInterpretation") == "PALETTE COLOR" and not mask:
        stored = pixels.apply_color_lut(stored, header)[..., :3]
    if stored.ndim == 3:
        return stored, np.zeros(stored.shape, dtype=np.bool_)
    stored = stored[..., None]
    return _grey(stored, frame, _is_inverted(header) and not mask), _padding(stored, header)


def _unplaced(stack: Stack) -> list[Affine]:
    """Return the affines that ITK gives one file's frames if it does not find where they lie."""
    first, last = stack.frames[0], stack.frames[-1]
    if first.path != last.path:
        return []
    onward = np.sign(last.index - first.index)
    order = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, onward, first.index], [0, 0, 0, 1]])
    down, across, deep = np.linalg.norm(stack.affine[:3, :3], axis=0)
    return [LPS_TO_RAS @ np.diag(sizes) @ order for sizes in ([1] * 4, [across, down, deep, 1])]


def _measures(frames: Sequence[Frame], scan: Scan, affine: Affine | None) -> tuple[Measure, ...]:
    """`affine` is that of the frames' stack, if they are several."""
    if len(scan.array) > 1:
        return ()
    measure = measure_of(frames)
    if affine is not None and measure.line is not None:
        measure = replace(measure, line=place(measure.line.T[None, None], affine, 3).array)
    return (measure,)


def _volume(frames: Sequence[Frame], mask: bool) -> Scan:
    stack = stack_frames(frames)
    decoded = zip(*(_values(frame, mask) for frame in stack.frames), strict=True)
    array, padding = (np.stack(slices, axis=2) for slices in decoded)
    scan = place(array, stack.affine, 3, centres=stack.centres, others=_unplaced(stack))
    onward = np.linalg.solve(np.asarray(scan.affine)[:, :3], stack.affine[:3, 2])
    axis = int(np.abs(onward).argmax())
    return replace(
        scan,
        # ITK orders slices the other way round.
        first_slice=(axis, len(frames) - 1 if onward[axis] > 0 else 0),
        padding=place(padding, stack.affine, 3).array if padding.any() else None,
        notes=(UNEVEN,) * (stack.centres is not None and not mask),
        measures=_measures(stack.frames, scan, stack.affine),
    )


def _picture(frame: Frame, mask: bool) -> Scan:
    array, padding = (np.moveaxis(each, -1, 0) for each in _values(frame, mask))
    spacing, plane = frame.spacing(), frame.plane()
    scan = Scan(
        array,
        None if spacing is None else tuple(spacing.tolist()),
        None if plane is None else LPS_TO_RAS[:3, :3] @ plane,
        eight_bit=array.dtype == np.uint8 and frame.header.get("BitsStored") == 8,
        padding=padding if padding.any() else None,
    )
    return replace(scan, measures=_measures([frame], scan, None))


def read(path: Path, dims: int, mask: bool) -> Scan:
    frames = image_frames(path)
    first = frames[0].header
    if (len(frames) == 1) != (dims == 2):
        raise wrong_axes((first.Rows, first.Columns, len(frames))[: 5 - dims], dims)
    scan = _volume(frames, mask) if dims == 3 else _picture(frames[0], mask)
    modalities = (str(first.get("Modality") or ""),) * len(scan.array)
    declared = (
        note
        for keyword, note in _IDENTIFYING.items()
        if any(str(frame.header.get(keyword)).upper() == "YES" for frame in frames)
    )
    scan = replace(scan, notes=(*scan.notes, *declared), ids=ids_of(first))
    return replace(scan, colour=len(scan.array) == 3, modalities=modalities)


def as_frames(source: Path, labels: NDArray[np.uint8]) -> tuple[list[Frame], NDArray[Any]]:
    """Turn labels on `read(source)` into (frames, rows, columns), and return those frames too."""
    frames = image_frames(source)
    if len(frames) == 1:
        return frames, labels[None]
    stack = stack_frames(frames)
    return stack.frames, np.moveaxis(unplace(labels, stack.affine, stack.shape), 2, 0)


def _copy_groups(groups: Sequence[Any]) -> list[Any]:
    """Copy an enhanced file's functional groups, keeping only their geometry."""
    copies = [pydicom.Dataset() for _ in groups]
    for source, copy in zip(groups, copies, strict=True):
        for name in ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"):
            if name in source:
                copy.add(source[name])
    return copies


def _derive(source: Any, labels: NDArray[np.uint8], series: str) -> Any:
    """Make a secondary capture of (frames, rows, columns), in the study and place of `source`."""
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
    result.SeriesInstanceUID, result.SeriesNumber = series, SERIES_NUMBER
    result.SeriesDescription = SERIES_DESCRIPTION
    result.Modality, result.ConversionType = "OT", "WSD"
    result.ImageType = ["DERIVED", "SECONDARY"]
    return result


def write(source: Path, labels: NDArray[np.uint8], target: Path) -> None:
    """Write one secondary capture for each file of the source, under the same name."""
    frames, stored = as_frames(source, labels)
    files: dict[Path, list[int]] = {}
    for position in sorted(range(len(frames)), key=lambda i: frames[i].index):
        files.setdefault(frames[position].path, []).append(position)
    if source.is_dir():
        target.mkdir()
    series = uid.generate_uid()
    for path, positions in files.items():
        result = _derive(frames[positions[0]].header, stored[positions].copy(), series)
        result.save_as(target / path.name if source.is_dir() else target, enforce_file_format=True)
