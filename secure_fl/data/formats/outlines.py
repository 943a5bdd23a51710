"""DICOM SEG and RTSTRUCT files as masks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from secure_fl.data.formats import dicom_seg, rtstruct
from secure_fl.data.formats.dicom_frames import ids_of, open_header, referenced_series
from secure_fl.data.formats.files import series_files
from secure_fl.data.formats.scan import Geometry, Scan, Unusable

OTHER_SERIES = "have outlines that were drawn on another series of the same examination"
REJECTED = "have outlines that a reviewer has marked as rejected"


def _frames_of_reference(header: Any) -> set[str]:
    items = [header, *header.get("ReferencedFrameOfReferenceSequence", [])]
    found = [item.get("FrameOfReferenceUID") for item in items]
    structures = header.get("StructureSetROISequence", [])
    found += [structure.get("ReferencedFrameOfReferenceUID") for structure in structures]
    return {str(each) for each in found if each}


def _read_file(path: Path, image: Geometry) -> Scan:
    header, ids = open_header(path), image.ids
    patient, spaces = ids_of(header).patient, _frames_of_reference(header)
    if ids.patient and patient and ids.patient.casefold() != patient.casefold():
        raise Unusable("has another `PatientID` than the image. Pair it with its own series")
    series = referenced_series(header)
    elsewhere = bool(ids.series and series and ids.series not in series)
    same_space = ids.frame_of_reference in spaces
    stated = bool(ids.frame_of_reference and spaces)
    # Without a shared frame of reference, coordinates in two series say nothing of each other.
    if not same_space and (stated or elsewhere):
        raise Unusable(
            "was drawn on another series, in another frame of reference. Pair it with that series"
        )
    if "ROIContourSequence" in header or "StructureSetROISequence" in header:
        mask = rtstruct.read(header, image)
    else:
        space: dicom_seg.Space = "other series" if elsewhere else "same"
        mask = dicom_seg.read(path, header, image, space if same_space else "unstated")
    notes = (*mask.notes, *[OTHER_SERIES] * elsewhere)
    notes += (REJECTED,) * (header.get("ApprovalStatus") == "REJECTED")
    return Scan(mask.array.reshape(-1, *image.shape), notes=notes, segments=mask.segments)


def read(path: Path, image: Geometry) -> Scan:
    """Read a SEG or RTSTRUCT, or all those in a folder, as layers on the image's grid."""
    files = series_files(path) if path.is_dir() else [path]
    masks, segments, layers = [_read_file(file, image) for file in files], [], 0
    for file, mask in zip(files, masks, strict=True):
        segments += [replace(s, layer=s.layer + layers, source=str(file)) for s in mask.segments]
        layers += len(mask.array)
    if segments and all(segment.fault for segment in segments):
        raise Unusable(segments[0].fault)
    return Scan(
        np.concatenate([mask.array for mask in masks]),
        affine=image.affine,
        notes=tuple(dict.fromkeys(note for mask in masks for note in mask.notes)),
        segments=tuple(segments),
        uneven=image.uneven,
    )
