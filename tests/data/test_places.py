"""Masks that ITK or nibabel made from an image, and where each modality says that it lies."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import tifffile
from nibabel.affines import from_matvec
from pydicom import uid

from secure_fl.data.formats.align import OTHER_AFFINE
from secure_fl.data.formats.dicom import patient_id
from secure_fl.data.formats.dicom_seg_writer import write_seg
from secure_fl.data.formats.files import read_scan, write_labels
from secure_fl.data.formats.masks import read_mask
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.labels.mask_values import numbers_of
from tests.data.files import LPS, dicom, save
from tests.data.scanner import OBLIQUE, flattened, item, organs, scanned

IMAGE = 100 * organs().astype(np.uint16)
FRAMES = np.moveaxis(IMAGE, 2, 0)
MOVED = from_matvec(OBLIQUE * [0.7, 0.9, 3], [12, -7, 4])
MIRRORED = LPS @ from_matvec(np.diag([-1, 1, 1]), [len(IMAGE) - 1, 0, 0])
SHEARED = LPS @ from_matvec(np.array([[1, 0, 0], [0, 1, 1], [0, 0, 1]]))


def nifti(path, qform=0, sform=0, affine=LPS, unit="mm", array=IMAGE):
    header = nibabel.Nifti1Image(array, None).header
    header.set_qform(LPS, qform)
    header.set_sform(affine, sform)
    header.set_xyzt_units(unit)
    nibabel.save(nibabel.Nifti1Image(array, None, header), path)
    return path


def assert_lines_up(image, mask, dims=3):
    scan = read_scan(image, dims)
    placed = read_mask(mask, scan.geometry)
    assert np.array_equal(placed.array, scan.array // 100)
    return placed.notes


def itk_mask(image, suffix=".nii.gz"):
    path = image.with_name(f"mask{suffix}")
    SimpleITK.WriteImage(SimpleITK.ReadImage(str(image)) // 100, str(path))
    return path


HEADERS = {
    "registered": (1, 2, MOVED),
    "registered in the scanner's space": (1, 1, MOVED),
    "mirrored": (1, 2, MIRRORED),
    "sheared": (1, 1, SHEARED),
    "scaled": (0, 2, LPS @ np.diag([2, 2, 2, 1])),
    "no transform": (0, 0),
    "microns": (1, 1, LPS, "micron"),
    "metres, registered": (1, 2, MOVED, "meter"),
}


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_a_mask_made_from_a_nifti_file_lines_up_whatever_was_kept(header, tmp_path):
    image = nifti(tmp_path / "image.nii", *header)
    for suffix in (".nii.gz", ".nrrd", ".mha"):
        assert_lines_up(image, itk_mask(image, suffix))
    loaded = nibabel.load(image)
    for each in (loaded, nibabel.as_closest_canonical(loaded), loaded.slicer[::-1]):
        labels = np.asarray(each.dataobj) // 100
        assert_lines_up(image, save(tmp_path / "mask.nii", labels, each.affine))


def test_a_mask_on_the_qform_is_named_and_one_on_neither_is_refused(tmp_path):
    image = nifti(tmp_path / "image.nii", 1, 2, MOVED)
    assert assert_lines_up(image, itk_mask(image)) == (OTHER_AFFINE,)
    astray = save(tmp_path / "mask.nii", organs(), from_matvec(np.eye(3), [0, 5, 0]) @ LPS)
    with pytest.raises(Unusable, match="another affine"):
        read_mask(astray, read_scan(image, 3).geometry)


@pytest.mark.parametrize(("affine", "suffix"), [(LPS, ".nii"), (MOVED, ".mha")])
def test_itks_mask_of_a_plane_lines_up_without_its_third_coordinate(affine, suffix, tmp_path):
    image = nifti(tmp_path / "image.nii", 0, 2, affine, array=IMAGE[..., 3])
    assert_lines_up(image, itk_mask(image, suffix), dims=2)


def test_itks_mask_lines_up_though_it_drops_an_nrrds_unit(tmp_path):
    space = {"space": "RAS", "space directions": MOVED[:3, :3].T, "space units": ["um"] * 3}
    nrrd.write(str(image := tmp_path / "image.nrrd"), IMAGE, space | {"space origin": [1, 2, 3]})
    assert_lines_up(image, itk_mask(image))


OME = {"PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 3, "PhysicalSizeZUnit": "mm"}


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        (
            {
                "imagej": True,
                "resolution": (2, 4),
                "metadata": {"axes": "ZYX", "unit": "mm", "spacing": 3},
            },
            (0.5, 0.25, 3),
        ),
        ({"ome": True, "metadata": {"axes": "ZYX", **OME}}, (0.5, 0.25, 3)),
        ({"ome": True, "metadata": {"axes": "ZYX"}}, None),
        ({"resolution": (300, 150)}, None),
    ],
)
def test_a_tiff_stack_gives_its_spacing_and_takes_itks_mask(options, spacing, tmp_path):
    tifffile.imwrite(image := tmp_path / "image.tif", FRAMES, **options)
    assert read_scan(image, 3).spacing == pytest.approx(spacing)
    for suffix in (".nii.gz", ".tif"):
        assert_lines_up(image, itk_mask(image, suffix))


@pytest.mark.parametrize("kind", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("top", [2, 13, 104])
def test_class_numbers_that_nibabel_scaled_are_whole_again(kind, top, tmp_path):
    labels = np.resize(np.arange(top + 1.0), IMAGE.shape)
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4), dtype=kind), tmp_path / "a.nii")
    assert np.array_equal(numbers_of(read_scan(tmp_path / "a.nii", 3, mask=True)), labels)
    labels[0, 0, 1] = 0.5
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4), dtype=kind), tmp_path / "a.nii")
    with pytest.raises(Unusable, match="fractions"):
        numbers_of(read_scan(tmp_path / "a.nii", 3, mask=True))


def region(across, down, kind=1, unit=3):
    units = {"PhysicalUnitsXDirection": unit, "PhysicalUnitsYDirection": 3}
    return item(RegionSpatialFormat=kind, PhysicalDeltaX=across, PhysicalDeltaY=down, **units)


@pytest.mark.parametrize(
    ("tags", "spacing"),
    [
        ({"SequenceOfUltrasoundRegions": [region(0.02, 0.03)]}, (0.3, 0.2)),
        ({"SequenceOfUltrasoundRegions": [region(1, 1, 2, 4), region(0.02, -0.03)]}, (0.3, 0.2)),
        ({"SequenceOfUltrasoundRegions": [region(0.02, 0.03)] * 2}, (0.3, 0.2)),
        ({"SequenceOfUltrasoundRegions": [region(0.02, 0.02), region(0.04, 0.04)]}, None),
        ({"SequenceOfUltrasoundRegions": [region(0.02, 0.02, unit=0)]}, None),
        ({"NominalScannedPixelSpacing": [0.3, 0.2]}, (0.3, 0.2)),
        ({"ImagePlanePixelSpacing": [0.3, 0.2]}, (0.3, 0.2)),
    ],
)
def test_a_flat_images_spacing_is_found_where_its_modality_keeps_it(tags, spacing, tmp_path):
    path = dicom(tmp_path / "a.dcm", FRAMES[3], **tags)
    assert read_scan(path, 2).spacing == pytest.approx(spacing)


AXIAL = [1, 0, 0, 0, 1, 0]
FIRST = {"ImagePositionPatient": [1, 2, 3], "ImageOrientationPatient": AXIAL}
SPECT = {
    "SOPClassUID": uid.NuclearMedicineImageStorage,
    "Modality": "NM",
    "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
    "PixelSpacing": [0.9, 0.7],
    "SpacingBetweenSlices": 3,
    "DetectorInformationSequence": [item(**FIRST)],
}


def enhanced(kind, suffix="", system="Patient"):
    def group(name, attribute, value):
        return {f"Plane{name}{suffix}Sequence": [item(**{f"Image{attribute}{system}": value})]}

    sizes = [item(PixelSpacing=[0.9, 0.7], SliceThickness=3)]
    shared = item(PixelMeasuresSequence=sizes, **group("Orientation", "Orientation", AXIAL))
    own = [item(**group("Position", "Position", [1, 2, 3 * k])) for k in range(len(FRAMES))]
    return {
        "SOPClassUID": kind,
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": own,
    }


VOLUMES = {
    "SPECT": SPECT,
    "SPECT from the head down": SPECT | {"SpacingBetweenSlices": -3},
    "dose": {
        **{"SOPClassUID": uid.RTDoseStorage, "PixelSpacing": [0.9, 0.7], **FIRST},
        **{"GridFrameOffsetVector": list(range(0, 27, 3)), "FrameIncrementPointer": 0x3004000C},
    },
    "capture": {
        "SOPClassUID": uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
        **{"PixelSpacing": [0.9, 0.7], "SpacingBetweenSlices": 3, **FIRST},
    },
    "ultrasound": enhanced(uid.EnhancedUSVolumeStorage, "Volume", "Volume"),
    "parametric map": enhanced(uid.ParametricMapStorage),
}


@pytest.mark.parametrize("kind", VOLUMES)
def test_a_volume_in_one_file_is_read_with_its_id_and_takes_masks(kind, tmp_path):
    image = dicom(tmp_path / "in/a.dcm", FRAMES, PatientID="p7", **VOLUMES[kind])
    for path in (image, image.parent):
        scan = read_scan(path, 3)
        assert scan.spacing == pytest.approx((0.7, 0.9, 3)) and patient_id(path) == "p7"
    labels = (scan.array[0] // 100).astype(np.uint8)
    write_labels(image, labels, tmp_path / "capture.dcm")
    assert_lines_up(image, tmp_path / "capture.dcm")
    write_seg(image, labels, ["liver", "tumour"], tmp_path / "seg.dcm")
    assert np.array_equal(flattened(read_mask(tmp_path / "seg.dcm", scan.geometry)), labels)
    if kind != "parametric map":  # ITK cannot read one.
        assert_lines_up(image, itk_mask(image))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (SPECT | {"ImageType": ["ORIGINAL", "PRIMARY", "TOMO", "EMISSION"]}, "position in space"),
        (SPECT | {"SliceVector": [1, 2, 3] * 3}, "several slices at one position"),
        (VOLUMES["capture"] | {"FrameTime": 40}, "position in space"),
    ],
)
def test_projections_gates_and_films_are_no_volume(tags, cause, tmp_path):
    with pytest.raises(Unusable, match=cause):
        read_scan(dicom(tmp_path / "a.dcm", FRAMES, **tags), 3)


def test_a_map_beside_a_series_is_passed_over(tmp_path):
    alone = read_scan(scanned(tmp_path).folder, 3)
    dicom(tmp_path / "A.dcm", FRAMES, PatientID="other", **VOLUMES["parametric map"])
    assert np.array_equal(read_scan(tmp_path, 3).array, alone.array)
    assert patient_id(tmp_path) == "p1"
