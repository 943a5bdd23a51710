import json

import numpy as np
import pytest

from tests.data.files import by_name, concerns, dicom, load, paired, save, scene, series, sides

VOLUMES = {"image_size": [6, 8, 4]}
CLASSES = {"task": "classification", "classes": ["cat", "dog"]}


def test_images_pair_with_masks_by_name_and_never_by_order(tmp_path):
    names = {"a": "A_mask.tif", "a1": "a1.png", "a10": "a10-seg.png", "b_mask": "b_mask.png"}
    for number, (image, mask) in enumerate(names.items()):
        save(tmp_path / "Images" / f"{image}.png", scene(number)[0])
        save(tmp_path / "masks" / mask, scene(number)[1])
    samples = by_name(load(tmp_path))
    assert len(samples) == 4
    for sample in samples.values():
        assert np.array_equal(sample.image[0] > 0.5, sample.label)


def test_hidden_and_system_files_change_nothing(tmp_path):
    clean = sides(load(paired(tmp_path)))
    for folder in (tmp_path, tmp_path / "images", tmp_path / "labels"):
        for name in (".DS_Store", "._c0.png", "Thumbs.db", "desktop.ini"):
            (folder / name).write_bytes(b"junk")
        save(folder / "__MACOSX" / "c9.png", scene(9)[0])
    assert sides(load(tmp_path)) == clean
    assert len(concerns(tmp_path).warnings) == 1  # That there are no patient ids.


def test_files_without_a_partner_or_with_two_are_all_named(tmp_path):
    paired(tmp_path, 7)
    (tmp_path / "labels/c0.png").unlink()
    (tmp_path / "images/c1.png").unlink()
    save(tmp_path / "images/c2.tif", scene(20)[0])
    (tmp_path / "images/c3.heic").touch()
    found = concerns(tmp_path)
    assert [problem.split(":")[0] for problem in found.problems] == [
        "images/c0.png",
        "labels/c1.png",
        "images/c2.png, images/c2.tif, labels/c2.png",
    ]
    assert "c3.heic" in found.warnings[0]


def test_train_val_and_test_folders_set_the_split(tmp_path):
    for first, name in ((0, "train"), (2, "Validation"), (4, "test")):
        paired(tmp_path / name, 2, first=first)
    assert sides(load(tmp_path))["Validation/images/c3.png"] == "val"
    assert {name[:4] for name, side in sides(load(tmp_path)).items() if side == "test"} == {"test"}


def test_a_subfolder_is_one_patient_but_not_an_id_that_dp_can_trust(tmp_path):
    for number in range(12):
        for kind, array in zip(("images", "labels"), scene(number), strict=True):
            save(tmp_path / kind / f"p{number // 3}" / f"{number % 3}.png", array)
    data = load(tmp_path)
    assert [len(own) for own in data.train.patients] == [3, 3]
    assert not data.identified


def test_a_folder_for_each_class(tmp_path):
    for number in range(8):
        save(tmp_path / ("Dog" if number % 2 else "cat") / f"{number}.png", scene(number)[0])
    labels = {name: int(s.label) for name, s in by_name(load(tmp_path, **CLASSES)).items()}
    assert labels == {f"{'Dog' if n % 2 else 'cat'}/{n}.png": n % 2 for n in range(8)}
    save(tmp_path / "stray.png", scene(9)[0])
    assert "in no class's folder" in concerns(tmp_path, **CLASSES).problems[0]


def decathlon(folder, labels):
    training = []
    for number in range(4):
        image, mask = scene(number, (6, 8, 4))
        mask[0, 0, 0] = 2
        save(folder / f"imagesTr/img{number}.nii.gz", image)
        save(folder / f"labelsTr/label{number}.nii.gz", mask)
        training.append(
            {"image": f"./imagesTr/img{number}.nii.gz", "label": f"./labelsTr/label{number}.nii.gz"}
        )
    description = {"labels": labels, "training": training, "test": ["./imagesTs/x.nii.gz"]}
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


@pytest.mark.parametrize(
    ("classes", "corner"),
    [
        (["bg", "liver", "cancer"], 2),
        (["bg", "Cancer", "Liver"], 1),
        (["bg", "class-1", "class-2"], 2),
    ],
)
def test_a_decathlon_folder_follows_its_list_and_its_label_names(tmp_path, classes, corner):
    decathlon(tmp_path, {"0": "background", "1": "liver", "2": "cancer"})
    samples = by_name(load(tmp_path, classes=classes, **VOLUMES))
    assert len(samples) == 4
    assert samples["imagesTr/img0.nii.gz"].label[-1, -1, 0] == corner


@pytest.mark.parametrize("classes", [["bg", "tumour", "liver"], ["bg", "one", "two"]])
def test_a_decathlon_name_that_is_not_its_class_is_not_passed_over(tmp_path, classes):
    decathlon(tmp_path, {"0": "background", "1": "liver", "2": "cancer"})
    assert "label_map" in concerns(tmp_path, classes=classes, **VOLUMES).problems[0]


def nnunet(folder):
    for number in range(6):
        image, mask = scene(number, (6, 8, 4))
        part = "Ts" if number == 5 else "Tr"
        save(folder / f"images{part}/case_{number:04}_0000.nii.gz", image)
        save(folder / f"images{part}/case_{number:04}_0001.nii.gz", 1000 - 3.0 * image)
        save(folder / f"labels{part}/case_{number:04}.nii.gz", mask)
    (folder / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1}}))
    return folder


def test_an_nnunet_folder_joins_channels_and_scales_each_by_itself(tmp_path):
    data = load(nnunet(tmp_path), channels=2, **VOLUMES)
    image = data.test.samples[0].image
    assert np.allclose(image[0], 1 - image[1], atol=1e-5)
    assert [origin.name for origin in data.test.origins] == ["imagesTs/case_0005_0000.nii.gz"]
    assert "Set `channels: 2`" in concerns(tmp_path, **VOLUMES).problems[0]
    (tmp_path / "imagesTr/case_0001_0000.nii.gz").unlink()
    assert "from _0000" in concerns(tmp_path, channels=2, **VOLUMES).problems[0]


def test_dicom_series_pair_with_nifti_masks_and_bring_their_patient_ids(tmp_path):
    for number in range(6):
        image, mask = scene(number, (6, 8, 4))
        series(tmp_path / f"images/1.2.{number}", image, PatientID=f"p{number // 2}")
        save(tmp_path / f"labels/1.2.{number}.nii.gz", mask)
    data = load(tmp_path, **VOLUMES)
    assert data.identified
    assert sorted(sides(data)) == ["p0", "p1", "p2"]
    assert np.array_equal(data.val.samples[0].image[0] > 0.5, data.val.samples[0].label)


def test_dicom_files_with_one_anonymous_id_are_refused(tmp_path):
    for number in range(6):
        dicom(tmp_path / "cat" / f"{number}.dcm", scene(number)[0], PatientID="ANON")
    assert "correct the patient ids" in concerns(tmp_path, **CLASSES).problems[0]


def test_a_place_that_holds_no_data_says_what_was_expected(tmp_path):
    (tmp_path / "sheet.xlsx").write_bytes(b"PK\x03\x04")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/dataset.json").write_text("{")
    for name, message in {
        "absent": "does not exist",
        ".": "images and labels",
        "sheet.xlsx": "Save it as CSV",
        "broken": "dataset.json cannot be read",
    }.items():
        (problem,) = concerns(tmp_path / name).problems
        assert message in problem
