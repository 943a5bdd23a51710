"""The samples inside the installed pydicom and nibabel. Found by path: their helpers download."""

import re
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import pixels

from secure_fl.data.formats.files import is_dicom, is_image, read_scan, series_files, write_labels
from secure_fl.data.formats.scan import Unusable

DICOM = Path(pydicom.__file__).parent / "data" / "test_files"
NIFTI = Path(nibabel.__file__).parent / "tests" / "data"

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not (DICOM.is_dir() and NIFTI.is_dir()), reason="installed without samples"),
]


def samples():
    for root in (DICOM.parent, NIFTI.parents[1]):
        for path in sorted(root.rglob("*")):
            if is_image(path) or (path.is_dir() and series_files(path)):
                yield path


def expected_dicom(path):
    file = pydicom.dcmread(path, force=True)
    if "TransferSyntaxUID" not in file.file_meta:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    array = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        array = pixels.apply_color_lut(array, file)
    if "GridFrameOffsetVector" in file and array.ndim == 3:
        return array.T[None, ::-1, ::-1]
    if array.ndim == 3:
        return np.moveaxis(array, -1, 0)
    if file.PhotometricInterpretation == "MONOCHROME1":
        array = 2**file.BitsStored - 1 - array
    return pixels.apply_modality_lut(array, file)[None]


def check(path, scan):
    if path.is_dir() and len(scan.shape) == 2:
        check(*series_files(path), scan)
    elif path.is_dir():
        files = [pydicom.dcmread(file) for file in series_files(path)]
        files.sort(key=lambda file: file.ImagePositionPatient[2])
        slices = [pixels.apply_modality_lut(file.pixel_array, file) for file in files]
        assert np.allclose(scan.array[0], np.stack(slices).T[::-1, ::-1])
    elif is_dicom(path):
        assert np.allclose(scan.array, expected_dicom(path))
    else:
        image = nibabel.as_closest_canonical(nibabel.load(path))
        expected = np.moveaxis(image.get_fdata().reshape(*image.shape[:3], -1), -1, 0)
        assert np.allclose(scan.array, expected, equal_nan=True)
        assert np.allclose(scan.affine, image.affine[:3])


def test_each_sample_loads_correctly_and_takes_a_mask_or_is_refused_with_a_remedy(tmp_path):
    loaded = 0
    for number, path in enumerate(samples()):
        for dims in (2, 3):
            try:
                scan = read_scan(path, dims)
            except Unusable as error:
                remedies = "Add|Convert|Copy|Export|Give|Keep|Name|Remove|Run|Use"
                assert re.search(rf"\. ({remedies}) ", str(error)), (path, error)
                continue
            check(path, scan)
            labels = (scan.array[0] > np.nanmean(scan.array)).astype(np.uint8)
            write_labels(path, labels, target := tmp_path / f"{number}-{path.name}")
            assert np.array_equal(read_scan(target, dims, mask=True).array[0], labels), path
            loaded += 1
    assert loaded > 80


def test_one_image_reads_alike_in_each_transfer_syntax():
    plain = read_scan(DICOM / "MR_small.dcm", 2)
    for syntax in ("implicit", "bigendian", "expb", "RLE", "jp2klossless", "padded"):
        assert np.array_equal(read_scan(DICOM / f"MR_small_{syntax}.dcm", 2).array, plain.array)


@pytest.mark.parametrize(
    ("path", "dims", "message"),
    [
        (DICOM / "MR_truncated.dcm", 2, "cut short"),
        (DICOM / "rtstruct.dcm", 2, "not an image"),
        (DICOM / "liver_1frame.dcm", 2, "not an image"),
        (DICOM / "examples_ybr_color.dcm", 3, "Convert it to NIfTI"),
        (NIFTI / "0.dcm", 2, "mosaic"),
        (NIFTI / "row_major.dconn.nii", 3, "surface"),
    ],
)
def test_samples_that_would_be_misread_are_refused(path, dims, message):
    with pytest.raises(Unusable, match=message):
        read_scan(path, dims)
