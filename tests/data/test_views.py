"""The acquired slices stay the slices, however a patient lies and however a file is stored."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from scipy.spatial.transform import Rotation

from secure_fl.config.data import PreprocessingConfig
from secure_fl.data.formats.files import read_scan
from secure_fl.data.formats.geometry import place
from secure_fl.data.formats.masks import read_mask
from secure_fl.data.prepare.views import Turn, view_of
from secure_fl.export.model_files import write_model
from secure_fl.export.predict import Model
from secure_fl.jobs.check import check_study
from secure_fl.models.build import build_network
from tests.data.files import load, save, scene, study
from tests.data.scanner import GRIDS, flattened, organs, scanned
from tests.data.test_formats import ORIENTATIONS

THICK = (0.8, 0.8, 4.0)
SHAPE = (12, 10, 5)
AXIAL = np.eye(3)
CORONAL = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
SAGITTAL = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])


def rotation(axes, *degrees):
    return Rotation.from_euler(axes, degrees[0] if len(axes) == 1 else degrees, True).as_matrix()


def short_axis(azimuth, tilt=20, in_plane=0):
    return rotation("ZX", azimuth, -tilt) @ CORONAL @ rotation("z", in_plane)


def affine_of(directions, spacing=THICK):
    return nibabel.affines.from_matvec(directions * spacing, [7, -20, 31])


def seen(array, affine, **settings):
    scan = place(array[..., None], affine, 3)
    turn = Turn.of(scan, PreprocessingConfig(**settings))
    turned = turn.scan(scan)
    assert np.array_equal(turn.undo(turned.array), scan.array)
    return turned


NUMBERED = np.arange(np.prod(SHAPE), dtype=np.int16).reshape(SHAPE)
TIES = [rotation("xyz", *each) for each in itertools.product((0, 45, 90), repeat=3)]


@pytest.mark.parametrize("spacing", [THICK, (1, 1, 1.5), (1, 1, 1.2), (1, 1, 1), (0.5, 0.9, 3)])
def test_any_rotation_in_any_storage_order_gives_one_unmirrored_array(spacing):
    rng = np.random.default_rng(0)
    for directions in (*Rotation.random(30, rng).as_matrix(), *TIES):
        image = nibabel.Nifti1Image(NUMBERED, affine_of(directions, spacing))
        first = seen(NUMBERED, image.affine)
        assert np.linalg.det(first.affine[:, :3]) > 0
        if spacing[2] >= 1.5:
            assert (first.shape[2], first.spacing[2]) == (5, pytest.approx(spacing[2]))
        at = np.argwhere(first.array[0] == NUMBERED[3, 2, 1])[0]
        assert np.allclose(first.affine @ [*at, 1], (image.affine @ [3, 2, 1, 1])[:3])
        for index in rng.choice(len(ORIENTATIONS), 4):
            stored = image.as_reoriented(ORIENTATIONS[index])
            rounded = stored.affine + rng.normal(0, 1e-6, (4, 4)) * [[1], [1], [1], [0]]
            assert np.array_equal(seen(np.asarray(stored.dataobj), rounded).array, first.array)


@pytest.mark.parametrize("plane", [AXIAL, CORONAL, SAGITTAL])
def test_patients_who_lie_a_little_differently_are_seen_alike(plane):
    for angles in np.random.default_rng(1).uniform(-20, 20, (40, 3)):
        affine = affine_of(rotation("xyz", *angles) @ plane)
        assert np.array_equal(seen(NUMBERED, affine).array[0], NUMBERED)


@pytest.mark.parametrize("spacing", [THICK, (1, 1, 1.2), (1, 1, 0.8)])
def test_short_axis_slices_are_seen_alike_on_both_sides_of_the_diagonal(spacing):
    for angles in itertools.product((35, 44, 46, 55), (-30, 15, 35), (10, 0, -45, -55)):
        affine = affine_of(short_axis(*angles), spacing)
        assert np.array_equal(seen(NUMBERED, affine).array[0], NUMBERED)


@pytest.mark.parametrize(
    "spacing, settings",
    [
        ((1, 1, 1), {}),
        ((1, 1, 1.2), {}),
        (THICK, {"volume_axes": "patient"}),
        (THICK, {"slices": "axial"}),
    ],
)
def test_near_cubes_and_a_study_that_asks_keep_the_patients_axes(spacing, settings):
    scan = seen(NUMBERED, affine_of(SAGITTAL, spacing), **settings)
    assert np.allclose(view_of(scan), np.eye(3).ravel())


def site(folder, planes, first=0):
    """Each patient's files are stored in another order, and each mask in another than its image."""
    for number, plane in enumerate(planes, first):
        for shift, name in enumerate(("images", "labels")):
            image = nibabel.Nifti1Image(scene(number, SHAPE)[shift], affine_of(plane))
            image = image.as_reoriented(ORIENTATIONS[(7 * number + 19 * shift) % 48])
            save(folder / name / f"c{number}.nii", np.asarray(image.dataobj), image.affine)
    return folder


def samples(data):
    for split in (data.train, data.val, data.test):
        yield from zip(split.samples, split.origins, strict=True)


HEARTS = [short_axis(azimuth) for azimuth in (36, 40, 43, 47, 50, 54)]


@pytest.mark.parametrize("size", [[16, 16, 16], [16, 16]])
def test_an_oblique_site_is_prepared_and_scored_like_an_axial_one(tmp_path, size):
    oblique = load(site(tmp_path / "a", HEARTS), image_size=size)
    axial = load(site(tmp_path / "b", [AXIAL] * 6), image_size=size)
    assert not any("different views" in text for text in oblique.warnings)
    for (sample, origin), (expected, twin) in zip(samples(oblique), samples(axial), strict=True):
        assert np.allclose(sample.image, expected.image, atol=2e-5)
        assert np.array_equal(sample.label, expected.label)
        assert np.array_equal(origin.mask(), twin.mask())
        spacing = (*origin.grid.spacing, *(origin.slice_of or ())[2:])
        assert spacing == pytest.approx(THICK)


def test_channels_in_different_storage_orders_are_turned_together(tmp_path):
    for number, plane in enumerate(HEARTS):
        image, mask = scene(number, SHAPE)
        files = {f"images/c{number}_000{c}": each for c, each in enumerate((image, 200 * mask))}
        for shift, (name, array) in enumerate({**files, f"labels/c{number}": mask}.items()):
            stored = nibabel.Nifti1Image(array, affine_of(plane))
            stored = stored.as_reoriented(ORIENTATIONS[number + 17 * shift])
            save(tmp_path / f"{name}.nii", np.asarray(stored.dataobj), stored.affine)
    data = load(tmp_path, image_size=[16] * 3, channels=2, preprocessing={"fit": "patches"})
    for sample, origin in samples(data):
        assert origin.grid.shape == SHAPE
        assert np.array_equal(sample.image[1], sample.label)
        assert np.array_equal(sample.image[0] > 0.5, sample.label)


def test_check_names_the_patients_and_sites_that_show_another_view(tmp_path):
    def warnings(**preprocessing):
        sites = [{"name": name, "data": str(tmp_path / name)} for name in "abc"]
        config = study(tmp_path, image_size=[16] * 3, preprocessing=preprocessing, sites=sites)
        found = check_study(config, lambda name: tmp_path / "homes" / name, model=False)
        texts = (*(text for each in found.sites for text in each.warnings), *found.study_warnings)
        return [text.partition(" have")[0] for text in texts if "different views" in text]

    site(tmp_path / "a", [AXIAL] * 5 + [SAGITTAL])
    site(tmp_path / "b", [CORONAL] * 6, 6)
    site(tmp_path / "c", [AXIAL] * 6, 12)
    assert warnings() == ["1 of the images (images/c5.nii)", "1 of the sites (b)"]
    assert warnings(volume_axes="patient") == []


class Threshold(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, images):
        return torch.cat([self.level - images, images - self.level], dim=1)


def thresholding(folder, dims, **preprocessing):
    """A model that marks the bright voxels, so that its result shows where each one went."""
    settings = {"fit": "patches", "window": [0, 200], **preprocessing}
    config = study(folder, image_size=[16] * dims, channels=1, preprocessing=settings)
    return Model(Threshold(), write_model(build_network(config), config, folder))


@pytest.mark.parametrize("dims", [2, 3])
def test_every_format_is_seen_alike_and_gets_its_result_on_its_own_grid(tmp_path, dims):
    model, (image, _) = thresholding(tmp_path, dims), scene(0, SHAPE)
    expected = model.preprocess(save(tmp_path / "axial.nii", image, affine_of(AXIAL)))
    cases = itertools.product((CORONAL, SAGITTAL, HEARTS[0], HEARTS[-1]), ("nii", "nrrd", "mha"))
    for number, (plane, suffix) in enumerate(cases):
        stored = nibabel.Nifti1Image(image, affine_of(plane)).as_reoriented(
            ORIENTATIONS[4 * number]
        )
        nifti = save(tmp_path / "in.nii", np.asarray(stored.dataobj), stored.affine)
        source = SimpleITK.ReadImage(nifti)
        SimpleITK.WriteImage(source, path := tmp_path / f"{number}.{suffix}")
        assert np.array_equal(model.preprocess(path), expected)
        result = SimpleITK.ReadImage(model.predict_files([path], tmp_path / "out")[0])
        assert np.allclose(result.GetDirection(), source.GetDirection(), atol=1e-5)
        pixels = SimpleITK.GetArrayFromImage(source)
        assert np.array_equal(SimpleITK.GetArrayFromImage(result), pixels > 100)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize(
    "grid", [{"turn": HEARTS[1]}, GRIDS["sagittal"], GRIDS["sagittal"] | GRIDS["uneven"]]
)
def test_a_series_keeps_its_slices_and_gets_its_seg_on_them(tmp_path, dims, grid):
    series = scanned(tmp_path / "series", 200 * (organs() > 0).astype(np.int16), **grid)
    model, scan = thresholding(tmp_path, dims), read_scan(series.folder, 3)
    turned = Turn.of(scan, PreprocessingConfig()).scan(scan)
    assert turned.shape[2] == 9
    assert not turned.uneven or turned.uneven.axis == 2
    (result,) = model.predict_files([series.folder], tmp_path / "out")
    marked = flattened(read_mask(result, scan.geometry))
    assert np.array_equal(marked, model.predict(series.folder))
    if dims == 2 or not scan.uneven:  # Else it is resampled on the way.
        assert np.array_equal(marked, scan.array[0] > 0)


def test_a_model_in_the_patients_axes_reads_a_sagittal_volume_as_ras(tmp_path):
    path = save(tmp_path / "in.nii", scene(0, (16, 18, 20))[0], affine_of(SAGITTAL))
    image = thresholding(tmp_path, 3, volume_axes="patient", bits=32).preprocess(path)
    ras = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata()
    assert np.allclose(image[0], np.clip(ras / 200, 0, 1))
