"""Spacing and position, for the modalities that do not keep them where CT and MR do."""

from typing import Any

import numpy as np
import pydicom

_SPACINGS = ("NominalScannedPixelSpacing", "ImagePlanePixelSpacing")
_TISSUE_IN_CENTIMETRES = (1, 3, 3)
"""An ultrasound region's format, and its units across and down. Other regions show curves."""
_OF_ULTRASOUND_VOLUMES = {
    "PlanePosition": "ImagePosition",
    "PlaneOrientation": "ImageOrientation",
}


def other_spacing(header: Any) -> Any:
    """Return the spacing of a scanned film, a portal image or an ultrasound frame."""
    if stated := next(filter(None, map(header.get, _SPACINGS)), None):
        return stated
    keywords = ("RegionSpatialFormat", "PhysicalUnitsXDirection", "PhysicalUnitsYDirection")
    sizes = [
        [10 * abs(region.get(f"PhysicalDelta{axis}") or 0) for axis in "YX"]
        for region in header.get("SequenceOfUltrasoundRegions", [])
        if tuple(map(region.get, keywords)) == _TISSUE_IN_CENTIMETRES
    ]
    # Two views at different zooms have no one spacing.
    return sizes[0] if sizes and np.allclose(sizes, sizes[0], rtol=1e-3) else []


def _item(**attributes: Any) -> Any:
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def _heights(header: Any, count: int) -> list[float]:
    """Return how far each frame lies from the first, or nothing if they are times or views."""
    if offsets := header.get("GridFrameOffsetVector"):
        return [offset - offsets[0] for offset in offsets]
    is_slices = "RECON" in str(header.get("ImageType", "RECON" * ("SliceVector" in header)))
    if header.get("Modality") == "NM" and is_slices:
        step = header.get("SpacingBetweenSlices") or header.get("SliceThickness") or 0
        return [step * (n - 1) for n in header.get("SliceVector") or range(1, count + 1)]
    is_film = header.get("Modality") == "NM" or "FrameTime" in header or "FrameTimeVector" in header
    step = None if is_film else header.get("SpacingBetweenSlices")
    return [step * index for index in range(count)] if step else []


def place_frames(header: Any, count: int) -> None:
    """Give the frames of a SPECT, a dose or an ultrasound volume the groups of an enhanced CT."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])
    for groups in (*header.get("SharedFunctionalGroupsSequence", []), *own):
        for group, name in _OF_ULTRASOUND_VOLUMES.items():
            if (found := groups.get(f"{group}VolumeSequence")) and f"{group}Sequence" not in groups:
                in_patient = {f"{name}Patient": list(found[0].get(f"{name}Volume"))}
                setattr(groups, f"{group}Sequence", [_item(**in_patient)])
    holders = (header, *header.get("DetectorInformationSequence", []))
    first = next((each for each in holders if each.get("ImageOrientationPatient")), None)
    if own or count == 1 or first is None or len(heights := _heights(header, count)) != count:
        return
    cosines = np.array(first.ImageOrientationPatient, dtype=np.float64)
    start = np.array(first.get("ImagePositionPatient") or [0, 0, 0], dtype=np.float64)
    places = (start + np.outer(heights, np.cross(cosines[:3], cosines[3:]))).round(6).tolist()
    header.PerFrameFunctionalGroupsSequence = [
        _item(PlanePositionSequence=[_item(ImagePositionPatient=place)]) for place in places
    ]
    thickness = header.get("SliceThickness") or abs(heights[1])
    sizes = _item(PixelSpacing=header.get("PixelSpacing"), SliceThickness=thickness)
    turn = _item(ImageOrientationPatient=first.ImageOrientationPatient)
    shared = _item(PixelMeasuresSequence=[sizes], PlaneOrientationSequence=[turn])
    header.SharedFunctionalGroupsSequence = [shared]
