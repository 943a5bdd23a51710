import json

import numpy as np
import pytest

from secure_fl.config.study import SiteConfig
from secure_fl.data.measure import survey_of
from secure_fl.data.site import load_site
from secure_fl.errors import DataError
from secure_fl.planning.bins import POINTS, UNIT
from secure_fl.planning.complete import completed
from secure_fl.planning.plan import plan_from
from secure_fl.planning.scales import split
from tests.data.files import manifest, paired, save, scene, series
from tests.data.test_views import SAGITTAL, affine_of
from tests.studies import open_study

DP = {"epsilon": 3, "each_image_is_a_patient": True}


def vectors(study, home=None):
    return [survey_of(study, site, home) for site in study.sites]


def loaded(data, **settings):
    """Survey, plan and load one site, as a run does."""
    study = open_study(data=[data], **settings)
    full = completed(study, plan_from(*vectors(study), study))
    assert load_site(full, full.sites[0]).train.patients
    return full


def test_the_total_is_the_same_however_the_patients_are_spread(tmp_path):
    for number in range(24):
        shape = (12 + number, 16 + number % 5, 4 + number % 3)
        pixels, mask = scene(number, shape)
        hounsfield = np.where(pixels < 20, -1000, pixels.astype(np.int16) + number)
        affine = np.diag([0.5 + number / 20, 0.8, 2 + number % 4, 1])
        save(tmp_path / f"images/c{number}.nii", hounsfield.astype(np.int16), affine)
        save(tmp_path / f"labels/c{number}.nii", mask * np.uint8(number % 7 > 0), affine)
    totals = []
    for seed, count in enumerate((1, 2, 4)):
        rng, paths = np.random.default_rng(seed), []
        for index, patients in enumerate(np.array_split(rng.permutation(12), count)):
            cases = rng.permutation([*patients, *(patients + 12)])
            rows = [f"images/c{n}.nii,labels/c{n}.nii,{seed}-{n % 12}\n" for n in cases]
            paths.append(tmp_path / f"{seed}-{index}.csv")
            paths[-1].write_text("image,label,patient\n" + "".join(rows))
        study = open_study(data=paths)
        totals.append(sum(vectors(study)))
    assert all(np.array_equal(totals[0], total) for total in totals)
    tables = split(totals[0], study)
    assert (tables["kind"].tolist(), tables["hounsfield"].sum()) == ([[0, 12]], 12 * 200)
    assert 0 == totals[0].min() < totals[0].max() <= 12 * POINTS


def test_test_patients_and_sites_that_only_test_have_no_say(tmp_path):
    rows = [(n, f"p{n}", side) for n, side in enumerate(["train"] * 3 + ["val"] + ["test"] * 2)]
    data = str(manifest(paired(tmp_path), rows))
    sites = [{"name": "a", "data": data}, {"name": "b", "data": "absent", "role": "test_only"}]
    study = open_study().model_copy(update={"sites": tuple(SiteConfig(**s) for s in sites)})
    trainer, tester = vectors(study)
    assert (split(trainer, study)["kind"].sum(), tester.any()) == (4, False)


def test_under_dp_it_counts_the_patients_that_the_run_trains_on_even_if_more_arrive(tmp_path):
    data, home = paired(tmp_path / "data", 10), tmp_path / "home"
    study = open_study(data=[data], dp=DP)
    (vector,) = vectors(study, home)
    before = json.loads((home / "split.json").read_text())["patients"]
    trained = {key for key, side in before.items() if side == "train"}
    assert split(vector, study)["side"].sum() == UNIT * len(trained) == UNIT * 7
    paired(data, 9, first=10)
    full = completed(study, plan_from(vector, study))
    origins = load_site(full, full.sites[0], home).train.origins
    assert trained <= {origin.name for origin in origins}


def test_no_copy_of_any_pixel_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_CACHE", str(tmp_path / "cache"))
    data = paired(tmp_path / "data")
    before = set(tmp_path.rglob("*"))
    assert vectors(open_study(data=[data]), tmp_path / "home")[0].any()
    assert set(tmp_path.rglob("*")) == before


def test_slices_are_measured_as_they_were_acquired(tmp_path):
    for number in range(3):
        for name, array in zip(("images", "labels"), scene(number, (32, 48, 6)), strict=True):
            save(tmp_path / name / f"c{number}.nii", array, affine_of(SAGITTAL))
    assert loaded(tmp_path, planning={"dims": 3}).image_size == (32, 48, 6)
    assert loaded(tmp_path, planning={"dims": 2}).image_size == (48, 32)


def test_a_ct_series_is_one_volume_and_gets_a_window_around_its_labels(tmp_path):
    for number in range(3):
        pixels, mask = scene(number, (30, 34, 4))
        series(tmp_path / f"images/{number}", pixels, Modality="CT")
        save(tmp_path / f"labels/{number}.nii", mask)
    preprocessing = loaded(tmp_path).preprocessing
    assert (preprocessing.spacing, preprocessing.windows) == ((0.9, 0.7), ((160, 260),))


def test_a_site_may_hold_pictures_beside_volumes(tmp_path):
    paired(paired(tmp_path, 3, (12, 16, 12), ".nii"), 3, first=3)
    assert len(loaded(tmp_path).image_size) == 2


@pytest.mark.parametrize(("shape", "suffix"), [((12, 16), ".png"), ((12, 16, 8), ".nii")])
def test_classes_in_folders_are_surveyed_in_their_own_number_of_axes(tmp_path, shape, suffix):
    for number in range(8):
        save(tmp_path / "ab"[number % 2] / f"{number}{suffix}", scene(number, shape)[0])
    assert len(loaded(tmp_path, task="classification", classes=["a", "b"]).image_size) == len(shape)


@pytest.mark.parametrize("settings", [{}, {"task": "multilabel"}])
def test_phantoms_and_rehearsals_are_surveyed(settings):
    assert (
        loaded("phantom:1:3", **settings).image_size
        == loaded("absent", rehearsal=True, **settings).image_size
    )


def test_bad_data_stops_a_site_before_the_sum(tmp_path):
    data = paired(tmp_path)
    (data / "images/c2.png").write_bytes(b"junk")
    with pytest.raises(DataError, match=r"site site-0(.|\n)*c2\.png"):
        vectors(open_study(data=[data]))


def test_under_dp_channels_must_be_named_before_any_budget_is_spent(tmp_path):
    for number in range(4):
        pixels, mask = scene(number, (8, 8, 4))
        save(tmp_path / f"images/{number}.nii", np.stack([pixels, pixels[::-1]], -1))
        save(tmp_path / f"labels/{number}.nii", mask)
    assert loaded(tmp_path).channels == 2
    with pytest.raises(DataError, match="channel_names"):
        vectors(open_study(data=[tmp_path], dp=DP))


def test_under_dp_volumes_without_masks_need_the_study_to_say_so(tmp_path):
    for number in range(8):
        save(tmp_path / "ab"[number % 2] / f"{number}.nii", scene(number, (8, 8, 8))[0])
    settings = {"task": "classification", "classes": ["a", "b"], "dp": DP}
    with pytest.raises(DataError, match=r"planning\.dims"):
        vectors(open_study(data=[tmp_path], **settings))
    assert len(loaded(tmp_path, planning={"dims": 3}, **settings).image_size) == 3
