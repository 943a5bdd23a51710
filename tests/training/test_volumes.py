"""Z-scores, neighbouring slices, and augmentation that follows the spacing."""

import json

import numpy as np
import pytest
import torch

from secure_fl.config.learning import AugmentationConfig
from secure_fl.errors import DataError
from secure_fl.export.predict import load_model
from secure_fl.training.augment import draw_change
from secure_fl.training.crops import Cropper
from tests.data.files import load, paired, save, scene, study
from tests.export.test_export import dice, trained

SHAPE, CPU = (16, 16, 6), torch.device("cpu")


def one_site(folder, change):
    """A site whose volumes are those of `paired`, changed."""
    paired(folder, 3, SHAPE, ".nii.gz")
    for n in range(3):
        save(folder / "images" / f"c{n}.nii.gz", change(scene(n, SHAPE)[0].astype(np.float32)))
    return folder


def slices(folder, **preprocessing):
    data = load(folder, image_size=[16, 16], preprocessing=preprocessing)
    return np.stack([data.train.samples[i].image for i in data.train.patients[0]])


def test_a_z_score_is_over_the_whole_volume_and_has_no_unit(tmp_path):
    found = slices(one_site(tmp_path / "a", lambda x: x), intensity="zscore")
    assert (found.mean(), found.std()) == pytest.approx((0.5, 0.1), abs=1e-4)
    assert np.ptp(found.mean(axis=(1, 2, 3))) > 0.02
    other = slices(one_site(tmp_path / "b", lambda x: 7 * x - 900), intensity="zscore")
    assert np.allclose(np.sort(found.ravel()), np.sort(other.ravel()), atol=1e-5)


def test_a_z_score_pads_with_the_mean_and_leaves_windows_alone(tmp_path):
    preprocessing = {"intensity": "zscore", "window": [[0, 255], None], "fit": "patches"}
    data = load(
        one_site(tmp_path, lambda x: x), image_size=[16, 16, 8], preprocessing=preprocessing
    )
    windowed, standard = data.train.samples[0].image
    assert np.allclose(standard[..., [0, -1]], 0.5, atol=1e-4)
    assert standard[..., 1:-1].std() == pytest.approx(0.1, abs=1e-3)
    assert windowed[..., 1:-1].min() < 0.02 < 0.9 < windowed.max()


def test_a_z_score_names_a_volume_that_is_not_finite(tmp_path):
    with pytest.raises(DataError, match="NaN or infinite"):
        slices(one_site(tmp_path, lambda x: np.where(x > 230, np.inf, x)), intensity="zscore")


def test_neighbours_fill_the_outer_channels_and_the_ends_repeat(tmp_path):
    folder = one_site(tmp_path, lambda x: x)
    plain, stacked = slices(folder)[:, 0], slices(folder, neighbours=True)
    for channel, order in enumerate([[0, 0, 1, 2, 3, 4], range(6), [1, 2, 3, 4, 5, 5]]):
        assert np.array_equal(stacked[:, channel], plain[list(order)])


def test_neighbours_need_slices_of_one_channel(tmp_path):
    for settings in {"image_size": SHAPE, "channels": 3}, {"channels": 1}:
        with pytest.raises(ValueError, match="neighbours: needs 2D"):
            study(".", preprocessing={"neighbours": True}, **settings)
    with pytest.raises(DataError, match="no room for other slices"):
        slices(one_site(tmp_path, lambda x: np.stack([x, -x, 2 * x], -1)), neighbours=True)


@pytest.mark.parametrize("size", [(16, 16), SHAPE])
def test_an_exported_model_predicts_what_was_scored(tmp_path, size):
    preprocessing = {"intensity": "zscore", "neighbours": len(size) == 2, "fit": "patches"}
    model = {"backbone": "dynunet", "width": 2}
    folder = paired(tmp_path, 4, (19, 16, 6), ".nii.gz")
    trained(study(folder, image_size=size, model=model, preprocessing=preprocessing), folder, 60)
    (patient,) = (report := json.loads((folder / "evaluation.json").read_text()))["patients"]
    name = patient["images"][0].split(",")[0]
    truth = scene(int(name.split("/c")[1][0]), (19, 16, 6))[1][::-1, ::-1]
    score = dice(load_model(folder / "model").predict(folder / name), truth)
    assert 0.8 < score == pytest.approx(report["summary"]["dice"])


def matrices(shape, spacing, **settings):
    """Random changes as (3, 4) matrices on the grid from -1 to 1, with the axes in their order."""
    rng, strong = np.random.default_rng(0), AugmentationConfig(rotation=40, **settings)
    rows = torch.stack([draw_change(shape, strong, rng, spacing)[:12] for _ in range(20)])
    return rows.view(-1, 3, 4).numpy()[:, ::-1][..., [2, 1, 0, 3]]


def test_a_volume_turns_without_shear_in_millimetres():
    shape, spacing = (8, 12, 10), np.array([1, 1, 1.8])
    extent = spacing * shape
    for follows in (True, False):
        found = matrices(shape, tuple(spacing), zoom=0, follow_spacing=follows)[..., :3]
        turns = found * extent[:, None] / extent
        assert np.allclose(turns @ turns.transpose(0, 2, 1), np.eye(3), atol=1e-5) == follows


@pytest.mark.parametrize("axis", range(3))
def test_thick_slices_never_mix(axis):
    found = matrices((8, 12, 10), tuple(np.roll([5, 1, 1], axis)))
    assert (found[:, axis] == np.eye(4)[axis]).all()
    assert (found[:, axis - 1, axis - 2] != 0).all()


def test_a_resized_volume_is_augmented_by_its_own_spacing(tmp_path):
    folder = one_site(tmp_path, lambda x: x)
    for depth, mixed in (6, False), (24, True):
        config = study(folder, image_size=[16, 16, depth])
        cropper = Cropper(load(folder, image_size=config.image_size).train, config, CPU, 0)
        assert bool(cropper.read([(0, 1)]).changes[0, 0] != 1) == mixed
