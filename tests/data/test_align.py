"""Which masks line up with their image."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from nibabel.affines import from_matvec
from nibabel.processing import resample_to_output
from scipy.spatial.transform import Rotation

from secure_fl.data.formats import align
from secure_fl.data.formats.files import read_scan
from secure_fl.data.formats.masks import read_mask
from secure_fl.data.formats.scan import Segment, Unusable
from tests.data.files import LPS, save
from tests.data.scanner import GRIDS, OBLIQUE, flattened, organs, scanned
from tests.data.test_formats import NRRD_LPS, ORIENTATIONS

LABELS = np.zeros((20, 18, 12), np.uint8)
LABELS[3:9, 5:15, 4:8] = 1
LABELS[4:6, 6:9, 5] = 2
AFFINES = {"plain": np.eye(4), "oblique": from_matvec(OBLIQUE) @ LPS}


def moved(by=(0, 0, 0), scale=1.0, degrees=0):
    """A change of the mask's indices."""
    return from_matvec(Rotation.from_euler("z", degrees, degrees=True).as_matrix() * scale, by)


def lined_up(folder, mask, affine, change):
    image = read_scan(save(folder / "image.nii", LABELS, affine), 3)
    return image, read_mask(save(folder / "mask.nii", mask, affine @ change), image.geometry)


@pytest.mark.parametrize("grid", AFFINES)
@pytest.mark.parametrize(
    ("mask", "change", "notes"),
    [
        (LABELS[3:9, 5:15, 4:8], moved((3, 5, 4)), (align.CROPPED,)),
        (LABELS[:, :, 4:8], moved((0, 0, 4)), (align.CROPPED,)),
        (LABELS[:, :, :9], moved(), (align.CROPPED,)),
        (LABELS[:10, :15, :8], moved(), (align.CROPPED,)),
        (np.pad(LABELS, 2), moved((-2, -2, -2)), ()),
        (np.pad(LABELS, 1)[:12, 3:, 4:11], moved((-1, 2, 3)), (align.CROPPED,)),
        (LABELS, moved((0.1, -0.1, 0.1), 1.002, 0.05), ()),
        (
            np.kron(LABELS, np.ones((2, 2, 2), np.uint8)),
            moved([-0.25] * 3, 0.5),
            (align.RESAMPLED,),
        ),
    ],
    ids=["box", "slab", "first slices", "corner", "padded", "margin", "rounded", "finer"],
)
def test_a_mask_that_lines_up_gives_the_same_labels(tmp_path, grid, mask, change, notes):
    image, read = lined_up(tmp_path, mask, AFFINES[grid], change)
    assert np.array_equal(read.array, image.array)
    assert read.notes == notes


@pytest.mark.parametrize("grid", AFFINES)
@pytest.mark.parametrize(
    ("mask", "change"),
    [
        (LABELS, moved((0.5, 0, 0))),
        (LABELS, moved((0, 0, 1))),
        (LABELS, moved((200, 0, 0))),
        (LABELS, moved(scale=1.05)),
        (LABELS, moved(scale=(1, 1, 2))),
        (LABELS, moved(degrees=3)),
        (LABELS, np.diag([-1, -1, 1, 1])),
        (LABELS[3:9, 5:15, 4:8], moved((3.5, 5, 4))),
        (LABELS[3:9, 5:15, 4:8], moved((17, 5, 4))),
        (LABELS[::2, ::2, ::2], moved()),
        (np.kron(LABELS, np.ones((2, 2, 1), np.uint8)), moved()),
        (LABELS.transpose(1, 0, 2), moved()),
        (LABELS[:, :, 5:6], moved()),
    ],
    ids=[
        *("half a pixel", "one slice", "far", "spacing", "thickness", "rotated", "LPS for RAS"),
        *("crop off the grid", "crop outside", "shrunk", "enlarged", "transposed", "flat"),
    ],
)
def test_a_real_mismatch_is_refused(tmp_path, grid, mask, change):
    with pytest.raises(Unusable, match="Save the mask on the grid of its image"):
        lined_up(tmp_path, mask, AFFINES[grid], change)


def test_a_crop_lines_up_in_every_orientation_and_as_a_single_slice(tmp_path):
    image = read_scan(save(tmp_path / "image.nii", LABELS, AFFINES["oblique"]), 3)
    whole = nibabel.Nifti1Image(LABELS, AFFINES["oblique"])
    for turn in ORIENTATIONS:
        nibabel.save(whole.slicer[2:9, 5:16, 4:8].as_reoriented(turn), tmp_path / "m.nii")
        assert np.array_equal(read_mask(tmp_path / "m.nii", image.geometry).array, image.array)
    nibabel.save(whole.slicer[4:6, 6:9, 5:6], tmp_path / "m.nii")
    assert np.array_equal(read_mask(tmp_path / "m.nii", image.geometry).array > 0, image.array == 2)


def test_a_mask_on_the_straightened_grid_of_an_oblique_image_is_resampled(tmp_path):
    image = read_scan(save(tmp_path / "image.nii", LABELS, AFFINES["oblique"]), 3)
    straight = resample_to_output(nibabel.load(tmp_path / "image.nii"), 0.35, order=0)
    nibabel.save(straight, tmp_path / "m.nii")
    mask = read_mask(tmp_path / "m.nii", image.geometry)
    assert np.array_equal(mask.array, image.array)
    assert mask.notes == (align.RESAMPLED,)


@pytest.mark.parametrize("grid", GRIDS)
def test_a_mask_that_itk_made_from_the_series_lines_up(tmp_path, grid):
    series = scanned(tmp_path / "ct", **GRIDS[grid])
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series.folder))
    image = read_scan(series.folder, 3)
    for name in ("m.nii.gz", "m.nrrd", "m.mha"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(files), tmp_path / name)
        mask = read_mask(tmp_path / name, image.geometry)
        assert np.array_equal(mask.array, image.array)
        assert (align.SLICE_FOR_SLICE in mask.notes) == ("tilted" in grid or "uneven" in grid)
    SimpleITK.WriteImage(SimpleITK.ReadImage(files)[1:, 2:, 1:8], tmp_path / "crop.nrrd")
    assert np.array_equal(read_mask(tmp_path / "crop.nrrd", image.geometry).array, image.array)


@pytest.mark.parametrize("grid", ["tilted", "uneven"])
def test_tilt_and_uneven_slices_excuse_no_other_difference(tmp_path, grid):
    series = scanned(tmp_path / "ct", **GRIDS[grid])
    image, right = read_scan(series.folder, 3), series.positions
    for wrong in (right + 2, right[0] + 3 * (right - right[0])):
        series.positions = wrong
        with pytest.raises(Unusable, match="another affine"):
            read_mask(series.nifti(tmp_path / "m.nii", organs(), square=True), image.geometry)


def test_a_flat_mask_lines_up_with_a_dicom_slice_that_is_stored_another_way(tmp_path):
    series = scanned(tmp_path / "ct", **GRIDS["feet first"])
    whole = nibabel.load(series.nifti(tmp_path / "all.nii", organs()))
    nibabel.save(whole.slicer[:, :, 3:4], tmp_path / "m.nii")
    image = read_scan(series.folder / "IM3", 2)
    assert np.array_equal(read_mask(tmp_path / "m.nii", image.geometry).array, image.array // 100)
    with pytest.raises(Unusable):
        read_mask(tmp_path / "m.nii", read_scan(series.folder / "IM4", 2).geometry)


@pytest.mark.parametrize("old", [False, True])
def test_slicers_cropped_layers_are_read_with_their_names(tmp_path, old):
    image = read_scan(save(tmp_path / "image.nii", LABELS), 3)
    header = {
        **NRRD_LPS,
        "space directions": np.vstack([[np.nan] * 3, NRRD_LPS["space directions"]]),
        "space origin": np.array([-10, -20, -5]) + np.array([3, 5, 4]) * [0.7, 0.9, 3.0],
        "kinds": ["list", *["domain"] * 3],
    }
    for number, name in enumerate(("liver", "L..sion")):
        header[f"Segment{number}_Name"] = name
        if not old:
            header |= {f"Segment{number}_LabelValue": "1", f"Segment{number}_Layer": str(number)}
    layers, path = np.stack([LABELS > 0, LABELS > 1]).astype(np.uint8), tmp_path / "m.seg.nrrd"
    nrrd.write(str(path), layers[:, 3:9, 5:15, 4:8], header)
    path.write_bytes(path.read_bytes().replace(b"L..sion", "Läsion".encode()))
    mask = read_mask(path, image.geometry)
    assert mask.segments == (Segment("liver", 1, 0, 1), Segment("Läsion", 1, 1, 1))
    assert np.array_equal(flattened(mask), image.array[0])
