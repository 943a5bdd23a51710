"""DICOM headers and frames, and how the frames of a series stack in space."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import pixels, uid

from secure_fl.data.formats import dicom_jpeg
from secure_fl.data.formats.dicom_places import other_spacing, place_frames
from secure_fl.data.formats.files import series_files
from secure_fl.data.formats.geometry import LPS_TO_RAS, Affine
from secure_fl.data.formats.scan import DicomIds, Unusable, check_size
from secure_fl.liveness import note_progress

logging.getLogger("pydicom").propagate = False
dicom_jpeg.register()

_CONVERT = "Convert it to NIfTI, with dcm2niix for example"
_ROUNDING = 0.1
"""How far a slice may lie from its place in an even stack, in slices."""
_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
    "ImagerPixelSpacing": "FramePixelDataPropertiesSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "SourceImageSequence": "DerivationImageSequence",
}


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """One picture of a DICOM file."""

    path: Path
    header: Any
    index: int

    def items(self, sequence: str) -> list[Any]:
        """Return the items of a functional group: the frame's own, and then the shared ones."""
        own = self.header.get("PerFrameFunctionalGroupsSequence", [])[self.index : self.index + 1]
        holders = (*own, *self.header.get("SharedFunctionalGroupsSequence", []))
        return [item for groups in holders for item in groups.get(sequence, [])]

    def value(self, keyword: str) -> Any:
        """Return an attribute, from wherever an enhanced or a classic file keeps it."""
        for item in self.items(_GROUPS[keyword]):
            if item.get(keyword) is not None:
                return item.get(keyword)
        return self.header.get(keyword)

    def _numbers(self, keyword: str, count: int) -> NDArray[np.float64] | None:
        values = np.array(self.value(keyword) or [], dtype=np.float64)
        return values if values.shape == (count,) else None

    def spacing(self) -> NDArray[np.float64] | None:
        """Return the millimetres between rows, then between columns."""
        stated = self.value("PixelSpacing") or self.value("ImagerPixelSpacing")
        values = np.array(stated or other_spacing(self.header), dtype=np.float64)
        return values if values.shape == (2,) and (values > 0).all() else None

    def plane(self) -> NDArray[np.float64] | None:
        """Return three LPS columns: the step of a row, that of a column, and the first pixel."""
        cosines, spacing = self._numbers("ImageOrientationPatient", 6), self.spacing()
        position = self._numbers("ImagePositionPatient", 3)
        if cosines is None or spacing is None or position is None:
            return None
        return np.column_stack([cosines[3:] * spacing[0], cosines[:3] * spacing[1], position])

    def decode(self) -> NDArray[Any]:
        """Return the stored values."""
        syntax = self.header.file_meta.TransferSyntaxUID
        try:
            return np.asarray(pixels.pixel_array(self.header, index=self.index))
        except (RuntimeError, NotImplementedError):
            raise Unusable(
                f"is compressed as {syntax.name}, and is damaged or cannot be decoded. "
                "Export it again, uncompressed"
            ) from None


def open_header(path: Path) -> Any:
    """Read a file's attributes. Its pixels are read when first used."""
    header = pydicom.dcmread(path, force=True, defer_size="16 KB")
    note_progress()
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = {
            (True, True): uid.ImplicitVRLittleEndian,
            (False, False): uid.ExplicitVRBigEndian,
        }.get(header.original_encoding, uid.ExplicitVRLittleEndian)
    return header


def ids_of(header: Any) -> DicomIds:
    keywords = ("PatientID", "FrameOfReferenceUID", "SeriesInstanceUID", "SOPInstanceUID")
    return DicomIds(*(str(header.get(keyword) or "").strip() for keyword in keywords))


def _kind(header: Any) -> str:
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    return str(getattr(kind, "name", "") or "")


def holds_outlines(header: Any) -> bool:
    """Whether this is a SEG or an RTSTRUCT."""
    # pydicom has no name for the newest kind of SEG, the label map.
    named = "Segmentation" in _kind(header) or "Structure Set" in _kind(header)
    return named or "SegmentSequence" in header


def accompanies_images(header: Any) -> bool:
    """Whether this is an index, report, plan, dose or outline, as exports put beside the slices."""
    other = _kind(header).endswith("Storage") and "Image" not in _kind(header)
    return other or holds_outlines(header)


def is_map(header: Any) -> bool:
    """Whether this has pixels though its class is not called an image, as a parametric map has."""
    return "Rows" in header and not holds_outlines(header) and "Spectroscopy" not in _kind(header)


def referenced_series(header: Any) -> list[str]:
    """Return the UIDs of the series on which a SEG or RTSTRUCT was drawn."""
    found = list(header.get("ReferencedSeriesSequence", []))
    for frame in header.get("ReferencedFrameOfReferenceSequence", []):
        for study in frame.get("RTReferencedStudySequence", []):
            found += study.get("RTReferencedSeriesSequence", [])
    return [str(series.SeriesInstanceUID) for series in found if series.get("SeriesInstanceUID")]


def _frames_of(path: Path, header: Any, within: str) -> list[Frame]:
    if holds_outlines(header):
        raise Unusable("is a DICOM SEG or RTSTRUCT, not an image. Use it as its series' mask")
    stores = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
    if "Rows" not in header or not any(name in header for name in stores):
        raise Unusable(f"{within}holds no pixels: it is cut short, or no image. Export it again")
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise Unusable(f"{within}is a Siemens mosaic of many slices. {_CONVERT}")
    count = int(header.get("NumberOfFrames") or 1)
    check_size((count, header.Rows, header.Columns, header.get("SamplesPerPixel", 1)))
    place_frames(header, count)
    return [Frame(path, header, index) for index in range(count)]


def image_frames(path: Path) -> list[Frame]:
    """Return the frames of an image file, or of the one series in a folder."""
    if not path.is_dir():
        return _frames_of(path, open_header(path), "")
    headers = {file: open_header(file) for file in series_files(path)}
    images = {file: h for file, h in headers.items() if not accompanies_images(h)}
    images = images or {file: h for file, h in headers.items() if is_map(h)}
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


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """The frames of a volume, in their order in space."""

    frames: list[Frame]
    affine: Affine
    """From (row, column, slice) to RAS. Its third step is the mean one."""
    centres: NDArray[np.float64] | None
    """Where the slices lie, counted in mean steps. None if they are evenly spaced."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.frames[0].header.Rows, self.frames[0].header.Columns, len(self.frames)


def parallel_planes(frames: Sequence[Frame]) -> NDArray[np.float64]:
    """Return each frame's `plane`. Refuses frames that have none, or that are not parallel."""
    planes = np.array([plane for frame in frames if (plane := frame.plane()) is not None])
    placed = all(not f.index or "PerFrameFunctionalGroupsSequence" in f.header for f in frames)
    if len(planes) < len(frames) or not placed:
        raise Unusable(f"does not give each frame a position in space. {_CONVERT}")
    if not np.allclose(planes[:, :, :2], planes[0, :, :2], atol=1e-3):
        raise Unusable("holds slices of different orientation or spacing. Remove localisers")
    return planes


def frame_affine(plane: NDArray[np.float64], step: NDArray[np.float64]) -> Affine:
    """Return the RAS affine of slices that start at `plane` and lie `step` apart."""
    columns = np.column_stack([plane[:, :2], step, plane[:, 2]])
    return np.asarray(LPS_TO_RAS @ np.vstack([columns, [0, 0, 0, 1]]))


def _lacks_slices(gaps: NDArray[np.float64], thicknesses: Sequence[float]) -> bool:
    """Tell a hole in a series from a change of protocol.

    A hole is one or two gaps that are a multiple of the gaps around them, or far larger, and that
    thicker slices do not account for.
    """
    changes = np.flatnonzero(np.abs(np.diff(gaps)) > _ROUNDING * gaps[:-1]) + 1
    for start, stop in itertools.pairwise([0, *changes, len(gaps)]):
        around = [gaps[i] for i in (start - 1, stop) if 0 <= i < len(gaps)]
        thickest = max(thicknesses[start : stop + 1])
        thicker = thickest > 1.5 * min(thicknesses) and gaps[start] < 1.5 * thickest
        if stop - start > 2 or not around or thicker:
            continue
        times = gaps[start] / np.array(around)
        whole = (np.abs(times - np.rint(times)) < _ROUNDING) & (times > 1.5)
        if (whole | (times > 4)).all():
            return True
    return False


def stack_frames(frames: Sequence[Frame]) -> Stack:
    """Order frames by their positions. Refuses any that do not make one volume."""
    planes = parallel_planes(frames)
    order = np.argsort(planes[:, :, 2] @ np.cross(planes[0, :, 0], planes[0, :, 1]))
    ordered, offsets = [frames[i] for i in order], planes[order, :, 2] - planes[order[0], :, 2]
    gaps = np.linalg.norm(np.diff(offsets, axis=0), axis=1)
    if gaps.min() < 1e-4:
        raise Unusable("holds several slices at one position (times, echoes or copies). Keep one")
    step = offsets[-1] / (len(frames) - 1)
    affine = frame_affine(np.column_stack([planes[0, :, :2], planes[order[0], :, 2]]), step)

    def lie_at(centres: NDArray[Any]) -> bool:
        astray = np.linalg.norm(offsets - centres[:, None] * step, axis=1).max()
        return bool(astray <= _ROUNDING * np.linalg.norm(step))

    if lie_at(np.arange(len(frames))):
        return Stack(ordered, affine, None)
    if not lie_at(centres := offsets @ step / (step @ step)):
        raise Unusable(f"holds slices that are shifted sideways against each other. {_CONVERT}")
    if _lacks_slices(gaps, [float(frame.value("SliceThickness") or 0) for frame in ordered]):
        raise Unusable(
            f"has slices {gaps.min():.3g} to {gaps.max():.3g} mm apart, so some are missing. "
            "Add the missing ones, or resample it to NIfTI"
        )
    return Stack(ordered, affine, centres)
