"""Named channels, each with its own scaling."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
import yaml
from pydantic import ValidationError

import secure_fl
from secure_fl.config.load import load_config
from secure_fl.data.formats import channels
from secure_fl.data.formats.channel_names import channel_tags
from secure_fl.data.formats.channels import read_channels
from secure_fl.data.formats.scan import CT_NOTE, Scan, Unusable
from secure_fl.data.prepare import intensity
from tests.data.files import (
    by_name,
    concerns,
    load,
    prepare_image,
    recipe,
    save,
    scene,
    series,
    study,
)

SHAPE = (8, 10, 6)
VOLUMES = {"image_size": list(SHAPE)}


def level(value):
    return np.full(SHAPE, value, np.int16)


def levels(scan):
    return scan.array[:, 0, 0, 0].tolist()


def ct(number=0):
    volume = np.random.default_rng(number).integers(20, 60, SHAPE).astype(np.int16)
    volume[:1], volume[1:3], volume[-1:] = -3024, -1000, 700
    return volume


def described(folder, names, images):
    """An nnU-Net folder. `images(number)` gives a case's channels."""
    for number in range(3):
        save(folder / f"labelsTr/c{number}.nii", scene(number, SHAPE)[1])
        for channel, image in enumerate(images(number)):
            save(folder / f"imagesTr/c{number}_{channel:04}.nii", image)
    text = {"channel_names": dict(enumerate(names)), "labels": {"background": 0, "organ": 1}}
    (folder / "dataset.json").write_text(json.dumps(text))
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ("p1_flair", "p1_t1", "p1_t1ce"),
        ("P1-T2-FLAIR", "P1-T1w", "P1-T1_Gd"),
        ("BraTS-001-t2f", "BraTS-001-t1n", "BraTS-001-t1c"),
        ("flair/p1", "t1/p1", "t1ce/p1"),
        ("t1/FLAIR_reg", "t1/T1_reg", "t1/T1c_reg"),
    ],
)
def test_files_are_matched_to_channels_by_their_names(tmp_path, names):
    paths = [save(tmp_path / f"{name}.nii", level(i)) for i, name in enumerate(names)]
    scan = read_channels(paths, 3, wanted=("T1ce", "FLAIR", "T1"))
    assert levels(scan) == [2, 0, 1]
    assert not scan.notes
    assert levels(read_channels(paths, 3, wanted=("T1", "FLAIR"))) == [1, 0]


@pytest.mark.parametrize(
    ("names", "stated", "message"),
    [
        (("a_t2", "a_adc"), (), "named like the channel adc"),
        (("a_flair", "a_other"), (), "named like the channel flair"),
        (("a_0000", "a_0001"), ("T2", "DWI"), "has the channels T2, DWI"),
        (("a_t2",), (), "has 1 channel, but"),
    ],
)
def test_other_channels_than_the_studys_are_refused(tmp_path, names, stated, message):
    paths = [save(tmp_path / f"{name}.nii", level(0)) for name in names]
    with pytest.raises(Unusable, match=message):
        read_channels(paths, 3, stated, ("T2", "FLAIR"))


def test_a_description_orders_the_channels_of_one_file_and_without_one_check_says_so(tmp_path):
    path = save(tmp_path / "a.nii", np.stack([level(0), level(1), level(2)], axis=-1))
    assert levels(read_channels([path], 3, ("FLAIR", "T1w", "T2w"), ("t2", "flair"))) == [2, 0]
    for stated in ((), ("zscore",) * 3):
        assert read_channels([path], 3, stated, ("a", "b", "c")).notes == (channels.UNCONFIRMED,)


def test_dicoms_modality_orders_series_and_contradicts_a_wrong_name(tmp_path):
    pet, body, mr = (
        series(tmp_path / str(i), level(i), Modality=m) for i, m in enumerate(("PT", "CT", "MR"))
    )
    scan = read_channels([pet, body], 3, wanted=("CT", "PET"))
    assert (levels(scan), scan.ct) == ([1, 0], (True, False))
    for paths, wanted in (([body, mr], ("CT", "PET")), ([mr], ("CT",))):
        with pytest.raises(Unusable, match="modality MR"):
            read_channels(paths, 3, wanted=wanted)


def test_sites_that_number_their_channels_differently_train_on_the_same(tmp_path):
    def images(number):
        return ct(number), scene(number, SHAPE)[0]

    one = described(tmp_path / "one", ("CT", "PET"), images)
    other = described(tmp_path / "other", ("SUV", "CT"), lambda number: images(number)[::-1])
    first, second = (by_name(load(d, channel_names=["CT", "PET"], **VOLUMES)) for d in (one, other))
    assert all(np.array_equal(first[name].image, second[name].image) for name in first)
    (other / "dataset.json").write_text((one / "dataset.json").read_text())
    assert channels.MISPLACED_CT in str(
        concerns(other, channel_names=["CT", "PET"], **VOLUMES).warnings
    )


def test_without_names_check_finds_two_sites_in_different_orders(tmp_path):
    sites = [
        {"name": f"s{i}", "data": str(described(tmp_path / str(i), names, lambda n: (ct(n),) * 2))}
        for i, names in enumerate((("CT", "PET"), ("SUV", "CT"), ("CT", "PT")))
    ]
    config = study(".", channels=2, **VOLUMES).model_dump(exclude_defaults=True) | {"sites": sites}
    (path := tmp_path / "study.yaml").write_text(json.dumps(config))
    report = secure_fl.check(path, out=tmp_path / "sheets", data_only=True)
    assert [text[:40] for text in report.problems] == ["s1: has its channels as SUV, CT, but s0 "]


def test_without_names_a_row_in_another_order_is_a_problem(tmp_path):
    rows = ["image,image_2,label"]
    for number in range(3):
        image, mask = scene(number, SHAPE)
        names = [f"p{number}_{name}.nii" for name in ("t2", "flair", "seg")]
        for name, array in zip(names, (image, ~image, mask), strict=True):
            save(tmp_path / name, array)
        rows.append(",".join(names if number else [names[1], names[0], names[2]]))
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    found = concerns(tmp_path, channels=2, **VOLUMES)
    assert "as t2, flair, but p0_flair.nii as flair, t2" in found.problems[0]
    assert "Set `channel_names`" in str(found.warnings)
    assert not concerns(tmp_path, channel_names=["T2", "FLAIR"], **VOLUMES).problems


def test_tags_are_the_words_in_which_files_differ():
    assert channel_tags([Path("d/p7_t1.nii"), Path("d/p7_t1_ce.nii")]) == ("t1", "t1ce")
    assert channel_tags([Path("d/early/p7.nii"), Path("d/late/p7.nii")]) == ("early", "late")
    assert channel_tags([Path("d/p7_0000.nii"), Path("d/p7_0001.nii")]) == ()


def test_each_channel_has_its_own_window_or_none():
    values = np.array([[[-1000, 40, 240, 900]], [[0, 3, 15, 30]]], np.float32)
    settings = {"image_size": [1, 4], "channel_names": ["CT", "PET"]}

    def scaled(window, array=values, **other):
        plan = recipe(**settings | other, preprocessing={"window": window})
        return prepare_image(Scan(array), plan)[0][:, 0]

    assert np.allclose(scaled([[-160, 240], [0, 15]]), [[0, 0.5, 1, 1], [0, 0.2, 1, 1]])
    assert np.allclose(scaled([[-160, 240], None]), [[0, 0.5, 1, 1], [0, 0.1, 0.5, 1]], atol=0.01)
    twice = scaled([[-160, 240], [0, 1000]], values[:1], channel_names=["CT"])
    assert np.allclose(twice, [[0, 0.5, 1, 1], [0, 0.04, 0.24, 0.9]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channel_names": ["T1ce", "t1-gd"]}, "mean the same"),
        ({"channel_names": ["a", "b"], "channels": 3}, "lists 2, but `channels` is 3"),
        ({"channel_names": ["a", "b"], "preprocessing": {"window": [[0, 1]] * 3}}, "has 3 windows"),
        ({"preprocessing": {"window": [0, [1, 2]]}}, "one such pair for each"),
        ({"preprocessing": {"window": [0, 1, 2]}}, "one such pair for each"),
        ({"preprocessing": {"window": [None, None]}}, "one such pair for each"),
        ({"preprocessing": {"window": [[0, 1], [5, 2]]}}, "low end must come first"),
        ({"preprocessing": {"slices": "axial"}, **VOLUMES}, "only 2D segmentation"),
    ],
)
def test_channel_settings_that_disagree_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        study(".", **settings)


@pytest.mark.parametrize("name", ["v.nii.gz", "v.nrrd", "v.mha", "v.tif"])
def test_ct_is_recognised_in_every_format_and_other_signed_images_are_not(tmp_path, name):
    noise = np.random.default_rng(0).normal(0, 1, SHAPE).astype(np.float32)
    for volume, is_ct in ((ct(), True), (noise, False), (noise * 1500, False), (abs(ct()), False)):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), tmp_path / name)
        assert read_channels([tmp_path / name], 3).ct == (is_ct,)


def test_init_names_the_channels_and_gives_only_the_ct_a_window(tmp_path):
    data = described(tmp_path / "d", ("PET", "CT"), lambda n: (scene(n, SHAPE)[0], level(n)))
    text = yaml.safe_load(secure_fl.init(data, out=tmp_path / "study.yaml").read_text())
    assert text["channel_names"] == ["PET", "CT"]
    config = load_config(tmp_path / "study.yaml")
    assert config.preprocessing.windows == (None, (-50, 50))


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [CT_NOTE]),
        ([None, [0, 255]], [CT_NOTE]),
        ([-160, 240], [intensity.SHARED_WINDOW]),
        ([[-160, 240], [0, 15]], [intensity.OUTSIDE_WINDOW]),
        ([[-160, 240], None], []),
    ],
)
def test_check_doubts_a_window_that_is_missing_shared_or_in_other_units(tmp_path, window, expected):
    paths = save(tmp_path / "ct.nii", ct()), save(tmp_path / "pet.nii", abs(ct()))
    settings = recipe(channel_names=["CT", "PET"], preprocessing={"window": window}).preprocessing
    assert intensity.notes_on(read_channels(paths, 3), settings) == expected
