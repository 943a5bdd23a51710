"""Nothing that carries information is dropped without a word."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import tifffile

from secure_fl.data.formats.channels import ALPHA, FURTHER, read_channels
from secure_fl.data.prepare.case_reader import LOST
from secure_fl.data.prepare.pipeline import GREYED, examined
from secure_fl.data.prepare.slices import read_image
from tests.data.files import concerns, dicom, recipe, save, scene

FOUR = np.stack([scene(number)[0] for number in range(4)], axis=-1)


def as_nifti(path, array):
    rgba = np.ascontiguousarray(array).view([(name, "u1") for name in "RGBA"])
    nibabel.save(nibabel.Nifti1Image(rgba, np.eye(4)), path)


def as_nrrd(path, array):
    nrrd.write(str(path), array, {"kinds": ["domain", "domain", "RGBA-color"]})


def as_metaimage(path, array):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array, isVector=True), str(path))


WRITERS = {
    "png": save,
    "tif": tifffile.imwrite,
    "nii": as_nifti,
    "nrrd": as_nrrd,
    "mha": as_metaimage,
}


def taken(path, **settings):
    return examined(read_image([path], plan := recipe(**settings)), plan)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_fourth_channel_is_kept_if_the_study_has_four_and_named_if_it_varies(suffix, tmp_path):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}", FOUR)
    three = taken(path, channels=3)
    assert (len(three.array), three.colour, three.notes) == (3, True, (ALPHA,))
    for settings in ({"channels": 4}, {"channel_names": list("abcd")}):
        four = taken(path, **settings)
        assert ALPHA not in four.notes and not four.colour
        assert np.array_equal(four.array.sum(axis=(1, 2)), FOUR.sum(axis=(0, 1)))
    WRITERS[suffix](path, FOUR | np.array([0, 0, 0, 255], np.uint8))
    assert taken(path, channels=3).notes == () and len(taken(path, channels=4).array) == 4


def test_a_second_channel_is_no_alpha_unless_two_windows_show_the_first(tmp_path):
    path = save(tmp_path / "a.png", FOUR[..., :2])
    assert len(taken(path, channels=2).array) == 2
    windows = {"window": [[0, 100], [0, 255]]}
    assert taken(path, channels=2, preprocessing=windows).notes == (ALPHA,)


def test_colour_that_becomes_grey_is_named(tmp_path):
    assert taken(save(tmp_path / "a.png", FOUR[..., :3]), channels=1).notes == (GREYED,)
    assert taken(save(tmp_path / "a.png", FOUR[..., [0, 0, 0]]), channels=1).notes == ()


def test_a_channel_that_the_study_does_not_name_is_named(tmp_path):
    paths = [save(tmp_path / f"p_{name}.png", scene()[0]) for name in ("t1", "t2", "flair")]
    assert read_channels(paths, 2, (), ["t2", "flair"]).notes == (FURTHER,)
    stack = save(tmp_path / "a.nii", FOUR[:, :, None])
    assert read_channels([stack], 2, list("abcd"), ["b", "d"]).notes == (FURTHER,)


@pytest.mark.parametrize(
    ("keyword", "word"),
    [("BurnedInAnnotation", "burnt-in"), ("RecognizableVisualFeatures", "face")],
)
def test_pixels_that_are_declared_to_identify_are_named_in_any_channel(keyword, word, tmp_path):
    clean, shown = (dicom(tmp_path / f"{v}.dcm", scene()[0], **{keyword: v}) for v in ("NO", "YES"))
    assert read_channels([clean], 2).notes == ()
    assert word in read_channels([clean, shown], 2).notes[0]


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((64, 64), {"image_size": [16, 16]}),
        ((64, 64, 32), {"image_size": [16, 16, 16]}),
        ((64, 64, 8), {"image_size": [16, 16]}),
        (
            (64, 64, 8),
            {"image_size": [16] * 3, "preprocessing": {"fit": "patches", "spacing": [3] * 3}},
        ),
    ],
)
def test_a_tiny_lesion_that_vanishes_beside_a_larger_one_is_named(shape, settings, tmp_path):
    suffix = ".png" if len(shape) == 2 else ".nii"
    for number in range(3):
        mask = np.zeros(shape, np.uint8)
        mask[8:30, 8:30] = mask[40:52, 8:20] = 1
        mask[(50, 50, 4)[: len(shape)]] = number == 1
        save(tmp_path / f"images/c{number}{suffix}", scene(number, shape)[0])
        save(tmp_path / f"labels/c{number}{suffix}", mask)
    (warning,) = [text for text in concerns(tmp_path, **settings).warnings if LOST in text]
    assert warning.startswith(f"1 of the images (images/c1{suffix})")
