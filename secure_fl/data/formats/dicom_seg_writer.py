"""Writing a prediction as a DICOM segmentation, through highdicom."""

import colorsys
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.sr.coding import Code

from secure_fl import __version__
from secure_fl.config.text import visible
from secure_fl.data.formats.dicom import SERIES_DESCRIPTION, SERIES_NUMBER, as_frames
from secure_fl.data.formats.dicom_frames import Frame
from secure_fl.data.formats.files import reading
from secure_fl.data.formats.scan import Unusable

_PRODUCT = "secure-fl"
# A study gives its classes names but no codes, so each segment gets the most general one.
_TISSUE = Code("85756007", "SCT", "Tissue")
_ALGORITHM = Code("123110", "DCM", "Artificial Intelligence")
_LONGEST_LABEL = 64
_NEEDED = ("SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# The standard lets these be empty, and anonymisers often remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "Modality"),
)


def _description(number: int, name: str) -> Any:
    label = visible(name).replace("\\", "/").encode()[:_LONGEST_LABEL].decode(errors="ignore")
    # Steps of the golden angle keep any number of hues apart.
    colour = colorsys.hsv_to_rgb((number - 1) * 0.382 % 1, 0.8, 1)
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=label,
        segmented_property_category=_TISSUE,
        segmented_property_type=_TISSUE,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            _PRODUCT, _ALGORITHM, __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*(round(255 * c) for c in colour)),
    )


def _sources(frames: Sequence[Frame]) -> list[Any]:
    """Return the headers of the frames' files, made regular enough for highdicom."""
    headers = list({frame.path: frame.header for frame in frames}.values())
    first = headers[0]
    if missing := [name for name in _NEEDED if not all(header.get(name) for header in headers)]:
        raise Unusable(
            f"lacks `{missing[0]}`, by which a DICOM SEG refers to it. Export it with its UIDs, "
            "or pass `--dicom capture`"
        )
    thickness = frames[0].value("SliceThickness") or 1
    # Where an export dropped these, a new one stands in: frames refer to their images directly.
    placed = frames[0].plane() is not None
    shared_uids = ("StudyInstanceUID", *["FrameOfReferenceUID"] * placed)
    uids = {name: first.get(name) or uid.generate_uid() for name in shared_uids}
    for header in headers:
        header.update(uids)
        for name in _MAY_BE_EMPTY:
            setattr(header, name, header.get(name) or "")
        if "ImageOrientationPatient" in first:  # They differ by rounding at most.
            header.ImageOrientationPatient = first.ImageOrientationPatient
            header.SliceThickness = header.get("SliceThickness") or thickness
    if "PerFrameFunctionalGroupsSequence" in first:
        shared = first.SharedFunctionalGroupsSequence[0]
        for name in ("PlaneOrientationSequence", "PixelMeasuresSequence"):
            if name not in shared and name in first.PerFrameFunctionalGroupsSequence[0]:
                shared.add(copy.deepcopy(first.PerFrameFunctionalGroupsSequence[0][name]))
    return headers


def write_seg(source: Path, labels: NDArray[np.uint8], names: Sequence[str], target: Path) -> None:
    """Write one binary SEG for the series or file `source`, with a segment for each name.

    `labels` lies on `read_scan(source)`, and holds each pixel's position in `names`, from 1.
    """
    with reading("cannot be given a DICOM SEG ({}). Pass `--dicom capture`"):
        frames, stored = as_frames(source, labels)
        if len({frame.path for frame in frames}) == 1:  # A file's frames stay in its own order.
            stored = stored[np.argsort([frame.index for frame in frames])]
        segmentation = highdicom.seg.Segmentation(
            source_images=_sources(frames),
            pixel_array=stored,
            segmentation_type="BINARY",
            omit_empty_frames=bool(stored.any()),
            segment_descriptions=[_description(n, name) for n, name in enumerate(names, 1)],
            series_instance_uid=uid.generate_uid(),
            series_number=SERIES_NUMBER,
            series_description=SERIES_DESCRIPTION,
            sop_instance_uid=uid.generate_uid(),
            instance_number=1,
            content_label="PREDICTION",
            manufacturer=_PRODUCT,
            manufacturer_model_name=_PRODUCT,
            software_versions=__version__,
            device_serial_number="none",
            specific_character_set="ISO_IR 192",
        )
    segmentation.save_as(target, enforce_file_format=True)
