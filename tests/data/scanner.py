"""DICOM series as scanners write them, and outlines on them as other programs do."""

from dataclasses import dataclass
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
from pydicom import uid
from pydicom.sr.coding import Code
from scipy.spatial.transform import Rotation

from tests.data.files import dicom

SHAPE = (15, 13, 9)
"""Rows, columns and slices. A frame is no whole number of bytes in a binary SEG."""
OBLIQUE = Rotation.from_euler("xyz", (20, -25, 35), degrees=True).as_matrix()
SAGITTAL = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]], float)
TILTED = Rotation.from_euler("x", -15, degrees=True).as_matrix()
TWO_THICKNESSES = np.cumsum([0, 2, 2, 2, 2, 6, 6, 6, 6], dtype=float)
GRIDS = {
    "axial": {},
    "reversed": {"heights": -3.0 * np.arange(9)},
    "oblique": {"turn": OBLIQUE},
    "oblique and reversed": {"turn": OBLIQUE, "heights": -3.0 * np.arange(9)},
    "feet first": {"turn": np.diag([-1.0, 1, -1])},
    "sagittal": {"turn": SAGITTAL},
    "tilted": {"turn": TILTED, "table": (0, 0, 1)},
    "uneven": {"heights": TWO_THICKNESSES},
    "tilted and uneven": {"turn": TILTED, "table": (0, 0, 1), "heights": -TWO_THICKNESSES},
}


def organs():
    """1 is a block with a hole, and an island beyond empty slices. 2 touches the image's edge."""
    labels = np.zeros(SHAPE, np.uint8)
    labels[2:9, 1:8, 1:4] = labels[11, 3:5, 6] = 1
    labels[4:6, 3:6, 2] = 0
    labels[9:, 9:, 3:8] = labels[8, 11, 5] = 2
    return labels


def item(**tags):
    result = pydicom.Dataset()
    result.update(tags)
    return result


@dataclass
class Series:
    folder: Path
    headers: list
    in_plane: np.ndarray
    """LPS steps of a row and of a column."""
    positions: np.ndarray

    def nifti(self, path, array, square=False):
        """`square` drops a tilt's shear, as ITK does."""
        step = (self.positions[-1] - self.positions[0]) / (len(self.positions) - 1)
        if square:
            normal = np.cross(*self.in_plane.T)
            step = normal * np.sign(normal @ step) * np.linalg.norm(step) / np.linalg.norm(normal)
        affine = np.eye(4)
        affine[:3] = np.column_stack([self.in_plane, step, self.positions[0]])
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(array, np.diag([-1, -1, 1, 1]) @ affine), path)
        return path

    def seg(self, path, labels, names=("liver", "tumour"), kind="BINARY", **options):
        """`labels` may have a fourth axis, of segments that overlap."""
        code = Code("85756007", "SCT", "Tissue")
        described = [
            highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL")
            for number, name in enumerate(names, 1)
        ]
        ids = (uid.generate_uid(), 2, uid.generate_uid(), 1)
        frames = np.moveaxis(labels, 2, 0)
        made = highdicom.seg.Segmentation(
            self.headers, frames, kind, described, *ids, *"abcd", **options
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        made.save_as(path)
        return path

    def contour(self, points, depth):
        places = (np.array(points) @ self.in_plane.T + self.positions[depth]).round(3)
        return item(ContourGeometricType="CLOSED_PLANAR", ContourData=places.ravel().tolist())

    def rtstruct(self, path, labels, names=("liver", "tumour"), contours=None):
        """Contours run between pixels, as marching squares draws them; holes have their own."""
        import contourpy

        def traced(value):
            for depth in range(labels.shape[2]):
                plane = np.pad(labels[..., depth] == value, 1).astype(float)
                for line in contourpy.contour_generator(z=plane).lines(0.5):
                    yield self.contour(line[:-1, ::-1] - 1, depth)

        first, numbers = self.headers[0], range(1, len(names) + 1)
        contours = contours or [list(traced(value)) for value in numbers]
        series = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=first.SeriesInstanceUID)])
        space = item(
            FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[series]
        )
        file = item(
            SOPClassUID=uid.RTStructureSetStorage,
            SOPInstanceUID=uid.generate_uid(),
            PatientID=first.PatientID,
            ReferencedFrameOfReferenceSequence=[space],
            StructureSetROISequence=[
                item(ROINumber=10 * n, ROIName=name) for n, name in zip(numbers, names, strict=True)
            ],
            ROIContourSequence=[
                item(ReferencedROINumber=10 * n, ContourSequence=contours[n - 1])
                for n in reversed(numbers)
            ],
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        file.save_as(path, implicit_vr=True, enforce_file_format=True)
        return path


def scanned(folder, volume=None, turn=None, heights=None, table=None, pixel=(0.9, 0.7), **tags):
    """Write (rows, columns, slices). `turn` holds the directions across, down and through."""
    volume = 100 * organs().astype(np.int16) if volume is None else volume
    turn = np.eye(3) if turn is None else turn
    heights = 3.0 * np.arange(volume.shape[2]) if heights is None else heights
    positions = np.outer(heights, turn[:, 2] if table is None else table) + np.array([-10, 20, -5])
    shared = {
        **dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"), ""),
        **dict.fromkeys(("StudyID", "StudyDate", "StudyTime"), ""),
        **{
            f"{n}UID": uid.generate_uid()
            for n in ("StudyInstance", "SeriesInstance", "FrameOfReference")
        },
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "PatientID": "p1",
        "SliceThickness": 2,
        "PixelSpacing": list(pixel),
        "ImageOrientationPatient": turn[:, :2].T.ravel().round(8).tolist(),
    }
    files = [
        dicom(folder / f"IM{k}", volume[..., k], ImagePositionPatient=list(at), **shared | tags)
        for k, at in enumerate(positions.round(5).tolist())
    ]
    return Series(folder, list(map(pydicom.dcmread, files)), turn[:, [1, 0]] * pixel, positions)


def flattened(mask):
    """The segments' numbers in one label image; a later one wins."""
    labels = np.zeros(mask.shape, np.uint8)
    for number, segment in enumerate(mask.segments, 1):
        labels[mask.array[segment.layer] == segment.value] = number
    return labels
