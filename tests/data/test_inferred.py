"""Layouts that are worked out from the files, or stated with patterns."""

import numpy as np
import pytest

from secure_fl.config.load import load_config
from secure_fl.errors import ConfigError
from tests.data.files import by_name, concerns, load, save, scene, series, sides
from tests.data.scanner import organs, scanned

N = 5
NAMES = ["Adler", "Berg", "Costa", "Diaz", "Endo"]


def build(folder, image, *masks, count=N, slices=1, shape=(12, 16)):
    """Write scene `10 n + k` to each path, in which {n} is the patient and {k} the slice."""
    for n in range(count):
        for k in range(slices):
            pixels, mask = scene(10 * n + k, shape)
            fields = {"n": n + 1, "k": k + 1, "name": NAMES[n], "side": ("train", "test")[n > 3]}
            for channel, path in enumerate([image] if isinstance(image, str) else image):
                save(folder / path.format(**fields), pixels // (channel + 1))
            for path in masks:
                save(folder / path.format(**fields), mask)
    return folder


def assert_paired(data, count):
    samples = by_name(data)
    assert len(samples) == count
    for sample in samples.values():
        assert np.array_equal(sample.image[0] > 0.5, sample.label)


PAIRS = {
    "beside, in a folder a patient": (
        "TCGA_{n}00/TCGA_{n}00_{k}.tif",
        "TCGA_{n}00/TCGA_{n}00_{k}_mask.tif",
    ),
    "folders named for people": ("{name}/{k}.png", "{name}/{k}-seg.png"),
    "in a subfolder": ("p{n}/slice{k}.png", "p{n}/masks/slice{k}.png"),
    "two subfolders": ("p{n}/images/{k}.png", "p{n}/labels/{k}.png"),
    "numbered alike": ("{n}/image_{k}.png", "{n}/mask_{k}.png"),
    "under centres": ("centre{k}/p{n}/img.png", "centre{k}/p{n}/gt.png"),
    "unknown words": ("Bilder/{name}/{k}.png", "Umrisse/{name}/{k}.png"),
    "a structure's name": ("case{n}/us_{k}.png", "case{n}/thyroid_{k}.png"),
    "BIDS": (
        "sub-0{n}/ses-{k}/sub-0{n}_ses-{k}_T1w.png",
        "derivatives/labels/sub-0{n}/ses-{k}/sub-0{n}_ses-{k}_T1w_seg.png",
    ),
    "flat, with the patient in the name": ("patient{n}_{k}.png", "patient{n}_{k}_gt.png"),
    "glued prefixes": ("img/img{n}_slice{k}.png", "label/label{n}_slice{k}.png"),
    "splits in folder names": ("{side}_images/p{n}/{k}.png", "{side}_masks/p{n}/{k}.png"),
}


@pytest.mark.parametrize("layout", PAIRS)
def test_each_image_finds_its_own_mask_and_its_patient(tmp_path, layout):
    data = load(build(tmp_path, *PAIRS[layout], slices=2))
    assert_paired(data, 2 * N)
    assert len(sides(data)) == N
    assert not data.identified


FLAT = {
    "VOC": ("JPEGImages/{n}.bmp", "SegmentationClass/{n}.png", "SegmentationObject/{n}.png"),
    "LiTS": ("volume-{n}.png", "segmentation-{n}.png"),
    "ISIC": ("Task1-2_Input/ISIC_000{n}.png", "Task1_GroundTruth/ISIC_000{n}_segmentation.png"),
    "mmseg": ("img_dir/{side}/{n}.png", "ann_dir/{side}/{n}.png"),
    "wrapped": ("Lung Segmentation/CXR_png/C_{n}.png", "Lung Segmentation/ManualMask/C_{n}.png"),
    "BUSI": (
        "benign/benign ({n}).png",
        "benign/benign ({n})_mask.png",
        "benign/benign ({n})_mask_1.png",
    ),
    "a file an object": (
        "a{n}f/images/a{n}f.png",
        "a{n}f/masks/x{n}1.png",
        "a{n}f/masks/x{n}2.png",
    ),
    "zeros": ("A/scan{n}.png", "B/00{n}.png"),
}


@pytest.mark.parametrize("layout", FLAT)
def test_parallel_folders_pair_under_any_names(tmp_path, layout):
    assert_paired(load(build(tmp_path, *FLAT[layout])), N)


def test_a_lone_image_never_takes_a_lone_mask(tmp_path):
    build(tmp_path, "p{n}/s_{k}.png", "p{n}/s_{k}_mask.png", slices=2)
    save(tmp_path / "p1/s_8.png", scene(98)[0])
    save(tmp_path / "p1/s_9_mask.png", scene(99)[1])
    assert_paired(load(tmp_path), 2 * N)
    found = concerns(tmp_path)
    assert sum("s_8.png" in text or "s_9_mask.png" in text for text in found.warnings) == 2
    assert "left_out" in found.caveats


def test_a_patients_sequences_are_named_channels_in_the_studys_order(tmp_path):
    sequences = [f"C_{{n}}/C_{{n}}_{name}.nii.gz" for name in ("t2", "t1", "flair")]
    build(tmp_path, sequences, "C_{n}/C_{n}_seg.nii.gz", shape=(6, 8, 4))
    settings = {"image_size": [6, 8, 4], "preprocessing": {"window": [0, 255]}}
    image = load(tmp_path, channel_names=["t1", "t2", "flair"], **settings).val.samples[0].image
    assert np.argsort(image.max(axis=(1, 2, 3))).tolist() == [2, 0, 1]
    (tmp_path / "C_2/C_2_t1.nii.gz").unlink()
    (problem,) = concerns(tmp_path, channels=3, **settings).problems
    assert "C_2_flair" in problem
    assert "the channels flair, t1, t2" in problem


def structures(folder, **more):
    organ, spot = np.zeros((2, 12, 16), np.uint8)
    organ[2:10, 2:12], spot[4:6, 4:7] = 1, 1
    for n in range(N):
        save(folder / f"s{n}/ct.png", scene(n)[0])
        for name, mask in {"liver": organ, "lesion_1": spot, **more}.items():
            save(folder / f"s{n}/outlines/{name}.png", 255 * mask)
    return organ, spot


@pytest.mark.parametrize("order", [["liver", "Lesion 1"], ["Lesion 1", "liver"]])
def test_a_file_for_each_structure_is_merged_by_name_with_the_smaller_on_top(tmp_path, order):
    organ, spot = structures(tmp_path)
    label = load(tmp_path, classes=["bg", *order]).val.samples[0].label
    assert np.array_equal(label == 1 + order.index("Lesion 1"), spot)
    assert np.array_equal(label > 0, organ)


def test_a_structure_that_is_no_class_is_named(tmp_path):
    structures(tmp_path, spleen=np.eye(12, 16, dtype=np.uint8))
    found = concerns(tmp_path, classes=["bg", "liver", "lesion_1"])
    assert not found.problems
    assert any("'spleen' are not in `classes`" in text for text in found.warnings)
    assert "'lesion_1' in" in concerns(tmp_path, classes=["bg", "liver", "tumour"]).problems[0]
    site = {"label_map": {"lesion_1": "tumour", "*": "bg"}}
    assert load(tmp_path, site, classes=["bg", "liver", "tumour"]).val.samples[0].label.max() == 2


def test_a_site_with_one_structures_file_gives_it_that_class(tmp_path):
    build(tmp_path, "p{n}/ct.png", "p{n}/spleen.png")
    assert set(load(tmp_path, classes=["bg", "liver", "spleen"]).val.samples[0].label.flat) == {
        0,
        2,
    }


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (("p{n}/seg_rater1.png", "p{n}/seg_rater2.png"), "several kinds"),
        (("p{n}/mask.png", "p{n}/mask_old.png"), "several kinds"),
        (("masks/{name}.png",), "match no image"),
    ],
)
def test_masks_that_leave_a_choice_ask_for_a_manifest_or_patterns(tmp_path, masks, message):
    (problem,) = concerns(build(tmp_path, "p{n}/ct.png", *masks)).problems
    assert message in problem
    assert "manifest" in problem


def test_masks_beside_dicom_slices_are_found_and_the_ids_come_from_the_headers(tmp_path):
    for n in range(6):
        image, mask = scene(n, (6, 8, 4))
        series(tmp_path / f"exam{n}", image, PatientID=f"p{n // 2}")
        save(tmp_path / f"exam{n}/mask.nii.gz", mask)
    data = load(tmp_path, image_size=[6, 8, 4])
    assert_paired(data, 6)
    assert (sorted(sides(data)), data.identified) == (["p0", "p1", "p2"], True)


def test_masks_in_class_folders_are_not_images_of_the_class(tmp_path):
    for first, name in enumerate(("with_mask", "without_mask")):
        for n in range(3):
            image, mask = scene(3 * first + n)
            save(tmp_path / f"{name}/{n}.png", image)
            save(tmp_path / f"{name}/{n}_mask.png", 255 * mask)
    settings = {"task": "classification", "classes": ["with_mask", "without_mask"]}
    assert len(by_name(load(tmp_path, **settings))) == 6
    assert "6 file(s) are left out, as they are masks" in concerns(tmp_path, **settings).warnings[0]


@pytest.mark.parametrize(
    "layout",
    [
        {"image": "{patient}/a/{slice}.png", "label": "{patient}/b_new/{slice}.png"},
        {"image": "{patient}/a/*", "label": "{patient}/b_new/*"},
        {"image": ["**/{patient}/A/{k}"], "label": "{patient}\\b_new\\{k}.PNG"},
    ],
)
def test_patterns_choose_among_masks_and_name_the_patients(tmp_path, layout):
    build(tmp_path, "{name}/a/{k}.png", "{name}/b_new/{k}.png", slices=2)
    for name in NAMES:
        save(tmp_path / name / "b_old/1.png", np.ones((12, 16), np.uint8))
    data = load(tmp_path, {"layout": layout})
    assert_paired(data, 2 * N)
    assert (sorted(sides(data)), data.identified) == (NAMES, True)


def test_patterns_give_splits_classes_and_structures(tmp_path):
    build(tmp_path / "c", "{side}/p{n}-c{k}.png", slices=2)
    layout = {"image": "{split}/{patient}-{class}.png"}
    data = load(tmp_path / "c", {"layout": layout}, task="classification", classes=["c1", "c2"])
    assert [int(sample.label) for sample in data.test.samples] == [0, 1]
    assert sides(data)["p5"] == "test"
    build(tmp_path / "s", "p_{n}.png", "out/p_{n}_left_kidney.png")
    layout = {"image": "p_{patient}.png", "label": "out/p_{patient}_{class}.png"}
    data = load(tmp_path / "s", {"layout": layout}, classes=["bg", "liver", "Left kidney"])
    assert data.val.samples[0].label.max() == 2


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"image": "{patient}/x.png", "label": "{patient}/b/{k}.png"}, "such as Adler/a/1.png"),
        ({"image": "{patient}/a/{k}.png", "label": "{patient}/b/{j}.png"}, "not told apart"),
        ({"image": "{patient}/a/{k}.png"}, "an `image` and a `label` pattern"),
        ({"image": "{patient/a/*", "label": "*/b/*"}, "stray brace"),
        ({"image": "{subject}/a/*", "label": "{subject}/b/*"}, "is `{subject}` the patient?"),
        ({"image": "*/a/*", "label": "*/b/*", "patient": "x"}, "write `{patient}`"),
        ({"patient": "x"}, "has no table"),
    ],
)
def test_a_pattern_that_cannot_be_right_says_why(tmp_path, layout, message):
    build(tmp_path, "{name}/a/{k}.png", "{name}/b/{k}.png", slices=2)
    assert message in concerns(tmp_path, {"layout": layout}).problems[0]


def test_a_layout_is_the_sites_own_and_cannot_leave_the_sites_data(tmp_path):
    def config(layout):
        site = f"{{name: a, data: a, layout: {layout}}}"
        (tmp_path / "s.yaml").write_text(f"classes: [a, b]\nimage_size: [16, 16]\nsites: [{site}]")
        return load_config(tmp_path / "s.yaml")

    assert config('{image: "{a}.png"}').digest() == config('{image: ["{b}.png", x]}').digest()
    for outside in ("../{id}.png", "/etc/{id}", "C:/{id}"):
        with pytest.raises(ConfigError, match="inside the site's `data`"):
            config(f'{{image: "{outside}"}}')


def test_a_structures_number_is_not_taken_for_a_patients(tmp_path):
    for n in range(1, 4):
        save(tmp_path / f"{n}/ct.png", scene(n)[0])
        for k in (1, 2):
            save(tmp_path / f"{n}/seg/rib_{k}.png", np.eye(12, 16, 3 * k, dtype=np.uint8))
    label = load(tmp_path, classes=["bg", "rib_1", "rib_2"]).val.samples[0].label
    assert np.array_equal(label, np.eye(12, 16, 3) + 2 * np.eye(12, 16, 6))


@pytest.mark.parametrize(
    ("slices", "outline"),
    [
        ("{p}/study/CT {n}", "{p}/study/300.0-outlines {n}/1-1.dcm"),
        ("export{n}", "export{n}/RS.1.2.dcm"),
        ("images/a{n}", "labels/z{m}.dcm"),
    ],
)
def test_dicom_outlines_find_their_series_by_its_uid(tmp_path, slices, outline):
    for n in range(4):
        fields = {"n": n, "m": 3 - n, "p": f"P{min(n, 2)}"}
        labels = np.roll(organs(), n, 2)
        made = scanned(
            tmp_path / slices.format(**fields), 100 * labels.astype(np.int16), PatientID=fields["p"]
        )
        (path := tmp_path / outline.format(**fields)).parent.mkdir(exist_ok=True)
        (made.seg if n % 2 else made.rtstruct)(path, labels)
    settings = {
        "preprocessing": {"window": [0, 200]},
        "image_size": list(organs().swapaxes(0, 1).shape),
    }
    data = load(tmp_path, classes=["bg", "liver", "tumour"], **settings)
    assert (len(by_name(data)), sorted(sides(data))) == (4, ["P0", "P1", "P2"])
    for sample in by_name(data).values():
        assert np.array_equal(np.rint(2 * sample.image[0]), sample.label)
