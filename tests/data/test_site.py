import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.config.load import load_config
from secure_fl.data.cases import Concerns
from secure_fl.data.layouts import split
from secure_fl.data.layouts.split import KeptSplit, Patient, deal
from secure_fl.data.prepare import scratch
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError, DataError
from tests.data.files import LPS, by_name, concerns, load, manifest, paired, save, scene, sides


def test_patients_go_70_15_15_whatever_the_row_order_or_the_seed(tmp_path):
    rows = [(n, f"p{n % 20}") for n in range(30)]
    paired(tmp_path, 30)
    data = load(manifest(tmp_path, rows, "image,label,patient"))
    again = load(manifest(tmp_path, rows[::-1], "image,label,patient"), seed=7)
    assert [len(split.patients) for split in (data.train, data.val, data.test)] == [14, 3, 3]
    assert list(by_name(data)) == list(by_name(again))
    for own in data.train.patients:
        assert len({data.train.origins[position].patient for position in own}) == 1


@given(st.integers(3, 200), st.integers(0, 50))
def test_dealing_fills_every_side_and_newcomers_move_nobody(count, more):
    patients = [Patient(f"p{n}", n % 3, None) for n in range(count + more)]
    first = deal(patients[:count], KeptSplit(), Concerns())
    later = deal(patients, KeptSplit(patients=first), Concerns())
    assert set(first.values()) == {"train", "val", "test"}
    assert first.items() <= later.items()
    assert abs(Counter(later.values())["train"] - 0.7 * len(later)) < 2


def test_a_rare_class_reaches_every_side():
    patients = [Patient(f"p{n}", int(n < 7), None) for n in range(100)]
    dealt = deal(patients, KeptSplit(), Concerns())
    assert {dealt[f"p{n}"] for n in range(7)} == {"train", "val", "test"}


def test_parts_share_no_patient_and_leave_none_out(tmp_path):
    path = manifest(
        paired(tmp_path, 20), [(n, f"p{n % 10}") for n in range(20)], "image,label,patient"
    )
    parts = [sides(load(path, {"part": f"{index}/3"})) for index in (1, 2, 3)]
    assert sorted(name for part in parts for name in part) == [f"p{n}" for n in range(10)]


def test_a_kept_split_survives_new_patients_and_renamed_files(tmp_path):
    folder, home = paired(tmp_path / "data", 10), tmp_path / "home"
    before = sides(load(folder, folder=home))
    paired(folder, 10, first=10)
    for path in list(folder.glob("*/*.png")):
        path.rename(path.with_name("new-" + path.name))
    after = sides(load(folder, folder=home))
    assert all(after[name.replace("/c", "/new-c")] == side for name, side in before.items())
    assert after != sides(load(folder))


def test_a_manifest_cannot_move_a_patient_to_another_side(tmp_path):
    def listed(*names):
        return manifest(tmp_path, [(n, f"p{n}", name) for n, name in enumerate(names)])

    paired(tmp_path, 4)
    load(listed("train", "train", "val", "test"), folder=tmp_path)
    kept = (tmp_path / "split.json").read_text()
    with pytest.raises(DataError, match=r"'p1': was in train .* no patient may change sides"):
        load(listed("train", "val", "val", "test"), folder=tmp_path)
    assert (tmp_path / "split.json").read_text() == kept


@pytest.mark.parametrize(
    ("content", "message"), [("{", "backup"), ("{}", "backup"), ('{"version": 2}', "newer")]
)
def test_an_unreadable_kept_split_is_never_drawn_again(tmp_path, content, message):
    (tmp_path / "split.json").write_text(content)
    with pytest.raises(DataError, match=message):
        load("phantom:0:3", folder=tmp_path)


def test_a_side_that_the_manifest_lacks_is_drawn_from_training_and_kept(tmp_path):
    rows = [(n, f"p{n}", "test" if n < 2 else "train") for n in range(10)]
    path = manifest(paired(tmp_path, 10), rows)
    dealt = sides(load(path, folder=tmp_path))
    assert Counter(dealt.values()) == {"train": 7, "val": 1, "test": 2}
    assert sides(load(path, folder=tmp_path)) == dealt
    assert json.loads((tmp_path / "split.json").read_text())["patients"] == dealt


def test_dp_without_patient_ids_is_refused_unless_each_image_is_declared_a_patient(tmp_path):
    with pytest.raises(DataError, match="each_image_is_a_patient"):
        load(paired(tmp_path), dp={"epsilon": 8})
    assert (
        len(load(tmp_path, dp={"epsilon": 8, "each_image_is_a_patient": True}).train.patients) == 5
    )


def test_a_sample_depends_on_no_other_patient(tmp_path):
    before = by_name(load(paired(tmp_path, 4), {"shift": "noise"}))
    save(tmp_path / "images/c0.png", np.full((12, 16), 60000, np.uint16))
    after = by_name(load(tmp_path, {"shift": "noise"}))
    assert all(np.array_equal(before[n].image, after[n].image) for n in before if "c0" not in n)


@pytest.mark.parametrize(("offset", "named"), [(1e-6, False), (1.0, True)])
def test_a_mask_with_another_affine_is_named_unless_it_is_rounding(tmp_path, offset, named):
    paired(tmp_path, 3, (6, 8, 4), ".nii")
    save(tmp_path / "labels/c1.nii", scene(1, (6, 8, 4))[1], LPS + offset * np.eye(4, k=3))
    problems = concerns(tmp_path, image_size=[6, 8, 4]).problems
    assert ["c1.nii" in text and "another affine" in text for text in problems] == [True] * named


def test_a_mask_that_only_claims_another_direction_is_named(tmp_path):
    paired(tmp_path, 3, (6, 8, 4), ".nii")
    save(tmp_path / "labels/c1.nii", scene(1, (6, 8, 4))[1], LPS * [-1, 1, 1, 1])
    assert "another affine" in concerns(tmp_path, image_size=[6, 8, 4]).problems[0]


def test_images_with_nan_or_masks_of_another_size_are_named(tmp_path):
    paired(tmp_path, 3, suffix=".tif")
    save(tmp_path / "images/c0.tif", np.full((12, 16), np.nan, np.float32))
    save(tmp_path / "labels/c1.tif", scene(1)[1].T)
    first, second = concerns(tmp_path).problems
    assert "c0.tif: holds NaN" in first
    assert "is 16 x 12, but the image is 12 x 16" in second


def test_samples_past_the_memory_budget_come_back_the_same_from_a_nameless_file(
    tmp_path, monkeypatch
):
    in_memory = load("phantom:0:10")
    monkeypatch.setattr(scratch, "MEMORY_BYTES", 6000)
    monkeypatch.setattr(tempfile, "TemporaryFile", opened := Mock(wraps=tempfile.TemporaryFile))
    spilled = load("phantom:0:10", folder=tmp_path)
    assert opened.call_count == 1
    for ours, theirs in zip(spilled.train.samples, in_memory.train.samples, strict=True):
        assert np.array_equal(ours.image, theirs.image)
        assert np.array_equal(ours.label, theirs.label)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["split.json", "split.lock"]


def test_runs_that_add_to_the_split_at_once_lose_no_patient_and_move_none(tmp_path):
    def add(key, side="train", image=None):
        split.keep(tmp_path, [split.Patient(key, 0, None, (image or key,))], {key: side})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, "abcdefgh"))
    with pytest.raises(DataError, match="meanwhile"):
        add("renamed", "test", image="a")
    assert split.read_kept(tmp_path).patients == dict.fromkeys("abcdefgh", "train")


def test_shifts_change_the_prepared_image_as_stated():
    def image(shift):
        return load("phantom:0:3", {"shift": shift}, image_size=[48, 48]).train.samples[0].image

    plain = image(None)
    assert np.allclose(image("invert"), 1 - plain)
    assert np.allclose(image("low_contrast"), 0.5 + 0.3 * (plain - 0.5))
    assert np.abs(np.diff(image("blur"))).max() < 0.5 * np.abs(np.diff(plain)).max()
    assert 0.07 < (image("noise") - plain).std() < 0.11
    assert np.array_equal(image("noise"), image("noise"))


@pytest.mark.parametrize("size", [[32, 24], [16, 16, 8]])
def test_phantoms_show_every_class_and_differ_between_sites(size):
    one, same, other = (
        load(f"phantom:{n}:5", image_size=size, classes=["a", "b", "c"]).train.samples[0]
        for n in (0, 0, 3)
    )
    assert one.image.shape[1:] == one.label.shape == tuple(size)
    assert set(np.unique(one.label)) == {0, 1, 2}
    assert np.array_equal(one.image, same.image)
    assert other.image[0][other.label > 0].mean() < one.image[0][one.label > 0].mean() - 0.1


@pytest.mark.parametrize("data", ["phantom:", "phantom:x", "phantom:1:2"])
def test_a_malformed_phantom_is_a_configuration_error(data):
    with pytest.raises(ConfigError, match="Write `phantom:2`"):
        load(data)


@pytest.mark.parametrize(
    ("name", "patients", "shape"),
    [("lungs", 14, (3, 96, 96)), ("cells", 53, (3, 96, 96)), ("hippocampus", 14, (1, 32, 48, 32))],
)
def test_the_real_studies_load_as_they_are(shared, name, patients, shape):
    config = load_config(shared / "studies" / f"{name}.yaml")
    train = load_site(config, config.sites[0]).train
    assert len(train.patients) == patients
    assert {sample.image.shape for sample in train.samples} == {shape}
    assert all(0 <= s.image.min() < s.image.max() - 0.3 <= 0.7001 for s in train.samples)
