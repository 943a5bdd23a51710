import re
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.dp import STARTER_CAP
from secure_fl.config.load import load_config
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError, DataError, InputError
from secure_fl.privacy.budget import cap_share
from secure_fl.privacy.plan import make_plan
from tests.data.files import manifest, paired, save, scene, series
from tests.data.scanner import organs, scanned
from tests.data.test_inferred import NAMES, build
from tests.data.test_label_names import REGIONS, blocks, jpeg_masks, nnunet, numbered_per_file
from tests.data.test_tables import table
from tests.data.test_views import SAGITTAL, affine_of


def init(target, *data):
    assert main(["init", *map(str, data), "--out", str(target)]) == 0
    config = load_config(target)
    for site in config.sites:
        assert load_site(config, site).train.patients
    return config


def test_folders_and_manifests_become_sites_with_safe_distinct_names(tmp_path):
    listed = manifest(paired(tmp_path / "c"), [(n,) for n in range(6)], "image,label")
    data = paired(tmp_path / "St. Mary's #1"), paired(tmp_path / "x/list"), listed
    config = init(tmp_path / "studies/study.yaml", *data, paired(tmp_path / "Köln Straße"))
    assert config.site_names == ("st-mary-s-1", "list", "list-2", "koln-strasse")
    assert (config.task, len(config.classes), config.image_size) == ("segmentation", 2, (16, 16))
    assert "*.dcm" in (tmp_path / "studies/.rayignore").read_text()


def test_class_folders_give_the_classes(tmp_path):
    for number in range(6):
        save(tmp_path / "a" / ("no", "yes, severe")[number % 2] / f"{number}.jpg", scene(number)[0])
    config = init(tmp_path / "study.yaml", tmp_path / "a")
    assert (config.task, config.classes) == ("classification", ("no", "yes, severe"))


def test_thick_ct_series_give_a_2d_study_with_a_window_and_a_label_map(tmp_path):
    for number in range(3):
        image, mask = scene(number, (30, 34, 4))
        mask[0, 0, 0] = 2
        series(tmp_path / f"a/images/{number}", image, Modality="CT")
        save(tmp_path / f"a/labels/{number}.nii", mask * np.uint8(100))
    config = init(tmp_path / "study.yaml", tmp_path / "a")
    assert (config.image_size, config.model.backbone) == ((32, 32), "dynunet")
    assert config.preprocessing.window == (160, 260)
    assert config.sites[0].label_map == {0: "background", 100: "class-1", 200: "class-2"}


def test_large_volumes_are_trained_in_patches(tmp_path):
    paired(tmp_path / "a", 3, (200, 200, 48), ".nii")
    preprocessing = init(tmp_path / "study.yaml", tmp_path / "a", "--dims=3").preprocessing
    assert (preprocessing.fit, preprocessing.spacing) == ("patches", (0.7, 0.9, 3.0))


def test_two_sites_are_not_made_visible_to_each_other_unasked(tmp_path):
    with pytest.raises(ConfigError, match="allow_peer_visibility"):
        init(tmp_path / "study.yaml", paired(tmp_path / "a"), paired(tmp_path / "b"))


def test_nothing_is_overwritten_and_unusable_data_exits_2(tmp_path, capsys):
    def run(*data):
        return main(["init", *map(str, data), "--out", str(tmp_path / "study.yaml")])

    assert run(tmp_path / "absent") == 2
    assert run(paired(tmp_path / "a"), paired(tmp_path / "b", 3, (4, 4, 4), ".nii")) == 2
    assert "a is 2D segmentation, b is 3D segmentation" in capsys.readouterr().err
    (tmp_path / ".rayignore").write_text("mine")
    assert run(tmp_path / "a") == 0
    (tmp_path / "study.yaml").write_text("edited")
    assert run(tmp_path / "a") == 2
    assert [(tmp_path / n).read_text() for n in ("study.yaml", ".rayignore")] == ["edited", "mine"]


def started(tmp_path, *data, **options):
    """`init` and then `check`, which must find no problem. Gives the study and its text."""
    path = secure_fl.init(*data, out=tmp_path / "out/study.yaml", **options)
    overrides = {"allow_peer_visibility": True}
    check = secure_fl.check(path, out=tmp_path / "sheets", data_only=True, overrides=overrides)
    assert check.problems == ()
    return load_config(path, ["allow_peer_visibility=true"]), path.read_text(), check.sites[0]


def test_patients_folders_give_a_private_manifest_and_a_study_that_names_nobody(tmp_path):
    build(tmp_path / "a", "{name}/{name}_{k}.tif", "{name}/{name}_{k}_mask.tif", slices=2)
    config, text, site = started(tmp_path, tmp_path / "a")
    assert (config.task, sum(site.patients.values())) == ("segmentation", 5)
    assert not any(name in text for name in NAMES)
    listed = Path(config.sites[0].data)
    assert listed.stat().st_mode & 0o777 == 0o600
    assert listed.read_text().splitlines()[:2] == [
        "image,label,patient",
        "../../a/Adler/Adler_1.tif,../../a/Adler/Adler_1_mask.tif,Adler",
    ]


def test_channels_and_structures_take_their_names_from_the_files(tmp_path):
    build(tmp_path / "a", ["p{n}/p{n}_t2.png", "p{n}/p{n}_flair.png"], "p{n}/gt/left_lung.png")
    for n in range(5):
        save(tmp_path / f"a/p{n + 1}/gt/spot.png", np.eye(12, 16, dtype=np.uint8))
    save(tmp_path / "a/p1/gt/Mueller.png", np.eye(12, 16, 3, dtype=np.uint8))
    config, text, site = started(tmp_path, tmp_path / "a")
    assert config.channel_names == ("flair", "t2")
    assert site.classes == {"background": 5, "left_lung": 5, "spot": 5}
    assert "mueller" not in text.lower()


def folders(top, names, each=3):
    for first, name in enumerate(names):
        for n in range(each):
            save(top / name / f"{n}.png", scene(first * each + n)[0])
    return top


@pytest.mark.parametrize(
    "names",
    [
        ["cat", "dog"],
        ["HER2+", "HER2-"],
        ["G1", "G2", "G3"],
        ["mask", "no_mask"],
        ["0", "1", "2", "3", "4"],
        ["glioma", "meningioma", "notumor", "pituitary"],
        [f"{side}/{name}" for side in ("train", "test") for name in "abcd"],
        ["archive/NORMAL", "archive/PNEUMONIA"],
    ],
)
def test_folders_are_classes_on_evidence(tmp_path, names):
    config = started(tmp_path, folders(tmp_path / "a", names))[0]
    assert config.classes == tuple(sorted({name.split("/")[-1] for name in names}))


@pytest.mark.parametrize(
    ("names", "asks"),
    [
        (NAMES, True),
        (["Jane_Doe", "John_Roe", "Ann_Poe"], True),
        (["1", "2", "3", "4", "5", "6"], True),
        (["scans", "photos"], True),
        (["P01", "P02", "P03"], False),
        (["TCGA_CS_4941", "TCGA_CS_4942", "TCGA_DU_5849"], False),
    ],
)
def test_without_evidence_init_asks_and_ids_never_become_classes(tmp_path, names, asks):
    data = folders(tmp_path / "a", names)
    with pytest.raises(DataError, match="manifest") as refusal:
        started(tmp_path, data)
    assert ("--task classification" in str(refusal.value)) == asks
    assert not (tmp_path / "out").exists()
    with nullcontext() if asks else pytest.raises(DataError, match="must not enter"):
        assert set(started(tmp_path, data, task="classification")[0].classes) == set(names)


def test_a_patients_folder_is_not_a_site(tmp_path):
    build(tmp_path, "Case_00{n}/{k}.png", "Case_00{n}/{k}_mask.png", slices=3)
    with pytest.raises(DataError, match="one patient's folder"):
        started(tmp_path, *sorted(tmp_path.iterdir()))


def test_on_a_terminal_the_questions_are_asked(tmp_path, monkeypatch):
    typed = iter(["l", "y"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    config = init(tmp_path / "study.yaml", folders(tmp_path / "a", NAMES))
    assert (config.classes, config.training.augmentation.flip_axes) == (tuple(NAMES), (1,))


@pytest.mark.parametrize(("flips", "axes"), [(None, ()), ("left-right", (0,)), ("all", (0, 1, 2))])
def test_flips_are_off_unless_asked_for(tmp_path, flips, axes):
    data = paired(tmp_path / "a", 3, (6, 8, 4), ".nii")
    assert started(tmp_path, data, flips=flips, dims=3)[0].training.augmentation.flip_axes == axes


def test_left_and_right_follow_the_slices_when_the_plan_is_2d(tmp_path):
    config = started(tmp_path, paired(tmp_path / "a", 3, (6, 8, 4), ".nii"), flips="left-right")[0]
    assert (len(config.image_size), config.training.augmentation.flip_axes) == (2, (1,))


def test_sizes_and_flips_follow_the_acquired_slices(tmp_path):
    for number in range(3):
        for name, array in zip(("images", "labels"), scene(number, (32, 48, 6)), strict=True):
            save(tmp_path / "a" / name / f"c{number}.nii", array, affine_of(SAGITTAL))
    config = started(tmp_path, tmp_path / "a", flips="left-right", dims=3)[0]
    assert (config.image_size, config.training.augmentation.flip_axes) == ((32, 48, 6), (2,))


def test_a_column_that_may_hold_ids_is_asked_about(tmp_path):
    path = table(tmp_path, "image,label,Kennung", ["im{n},{c},K00{p}"] * 8)
    with pytest.raises(DataError, match="--patient 'Kennung' if so, or --patient none"):
        started(tmp_path, path)
    with pytest.raises(InputError, match="fits no site"):
        started(tmp_path, path, patient="Nummer")
    assert sum(started(tmp_path, path, patient="Kennung")[2].patients.values()) == 4
    assert sum(started(tmp_path / "again", path, patient="none")[2].patients.values()) == 8


def test_patterns_become_a_manifest(tmp_path):
    build(tmp_path / "a", "p{n}/ct.png", "p{n}/seg_rater1.png", "p{n}/seg_rater2.png")
    with pytest.raises(DataError, match="--image and --label"):
        started(tmp_path, tmp_path / "a")
    config = started(tmp_path, tmp_path / "a", image="{patient}/ct", label="{patient}/*2.png")[0]
    assert "p1/seg_rater2.png,p1" in Path(config.sites[0].data).read_text()


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("image,Finding Labels", ["No Finding", "Mass|Effusion", "Mass"]),
        ("image,Effusion,Mass,No Finding", ["0,0,1", "1,1,0", "0,1,0"]),
    ],
)
def test_several_findings_give_a_multilabel_study(tmp_path, header, cells):
    path = table(tmp_path, header, [f"im{{n}}.png,{cell}" for cell in cells])
    with pytest.raises(DataError, match="--task multilabel"):
        started(tmp_path, path, task="classification")
    config, _, site = started(tmp_path, path)
    assert (config.task, site.classes) == ("multilabel", {"Effusion": 1, "Mass": 2})


def test_regions_and_the_ignore_label_become_settings(tmp_path):
    data = nnunet(tmp_path / "a", {**REGIONS, "ignore": 4}, blocks(1, 2, 3, 4, shape=(12, 16)))
    config = started(tmp_path, data)[0]
    assert config.classes == ("background", "whole only", "core only", "enhancing")
    assert config.regions == {
        "whole": config.classes[1:],
        "core": config.classes[2:],
        "enhancing": ("enhancing",),
    }
    assert config.sites[0].ignore_values == (4,)


def test_sites_that_number_named_values_differently_share_their_classes(tmp_path):
    mask = blocks(1, 2, 2, shape=(12, 16))
    a = nnunet(tmp_path / "a", {"liver": 1, "tumour": 2}, mask)
    b = nnunet(tmp_path / "b", {"Tumour": 1, "liver": 2}, mask, first=3)
    config = started(tmp_path, a, b)[0]
    assert [name.lower() for name in config.classes] == ["background", "liver", "tumour"]
    labels = [load_site(config, site).val.samples[0].label for site in config.sites]
    assert np.array_equal(labels[0] == 1, labels[1] == 2)


def test_segment_names_become_classes(tmp_path):
    site = started(tmp_path, numbered_per_file(tmp_path / "a"))[2]
    assert site.classes == {"background": 3, "Liver": 2, "tumour": 3}


def test_compression_noise_is_never_a_class(tmp_path):
    data = jpeg_masks(tmp_path / "a", lambda mask: 255 * mask)
    assert len(started(tmp_path, data)[0].classes) == 2
    for path in list(data.glob("labels/*")):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    with pytest.raises(DataError, match="JPEG"):
        started(tmp_path / "again", data)


def test_a_cvat_export_keeps_the_names_of_its_colours(tmp_path):
    colours = np.array([(0, 0, 0), (250, 50, 83), (61, 245, 61)], np.uint8)
    for n in range(3):
        save(tmp_path / f"a/JPEGImages/{n}.jpg", scene(n)[0])
        save(
            tmp_path / f"a/SegmentationClass/{n}.png",
            colours[blocks(1, 2 * (n > 0), shape=(12, 16))],
        )
    lines = (
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\npolyp:250,50,83::\ntool:61,245,61::\n"
    )
    (tmp_path / "a/labelmap.txt").write_text(lines)
    assert started(tmp_path, tmp_path / "a")[2].classes == {"background": 3, "polyp": 3, "tool": 2}


def test_volumes_can_start_a_2d_study(tmp_path):
    config, _, site = started(tmp_path, paired(tmp_path / "a", 3, (6, 8, 4), ".nii"), dims=2)
    assert (len(config.image_size), sum(site.images.values())) == (2, 12)


def test_classes_that_are_also_the_names_of_files_are_not_masks(tmp_path):
    for n in range(6):
        save(tmp_path / f"a/{n}.png", scene(n)[0])
    rows = "".join(f"{n}.png,{n % 2}\n" for n in range(6))
    (tmp_path / "a/manifest.csv").write_text("image,label\n" + rows)
    assert started(tmp_path, tmp_path / "a")[0].classes == ("0", "1")


@pytest.mark.parametrize(("dims", "images"), [(3, 3), (2, 27)])
def test_a_planning_export_gives_its_organs_as_classes(tmp_path, dims, images):
    for n in range(3):
        made = scanned(
            tmp_path / f"a/p{n}/ct", (n + 100) * organs().astype(np.int16), PatientID=f"p{n}"
        )
        made.rtstruct(tmp_path / f"a/p{n}/RS.dcm", organs(), ("Liver", "BODY"))
    config, _, site = started(tmp_path, tmp_path / "a", dims=dims)
    assert (config.classes, sum(site.images.values())) == (("background", "Liver"), images)
    assert config.sites[0].label_map == {"BODY": "background"}


@pytest.mark.parametrize(("start", "name"), [("north", "."), ("north/images", "..")])
def test_a_dot_names_the_folder_itself_and_not_the_one_above(tmp_path, monkeypatch, start, name):
    data = paired(tmp_path / "north")
    monkeypatch.chdir(tmp_path / start)
    (site,) = init(tmp_path / "study.yaml", name).sites
    assert (site.name, Path(site.data)) == ("north", data)


def test_sites_with_different_mask_values_are_told_that_these_became_classes(tmp_path):
    for first, value in ((0, 128), (3, 255)):
        for mask in paired(tmp_path / f"s{first}", 3, first=first).glob("labels/*"):
            save(mask, np.asarray(Image.open(mask)) * np.uint8(value))
    notes = []
    secure_fl.init(tmp_path / "s0", tmp_path / "s3", out=tmp_path, progress=notes.append)
    assert "If some mark the same structure" in notes[-1]


def test_images_without_labels_and_an_unwritable_target_are_bad_input(tmp_path):
    data = paired(tmp_path / "a")
    with pytest.raises(DataError, match="holds images, but no labels"):
        secure_fl.init(data / "images", out=tmp_path)
    with pytest.raises(InputError, match="cannot be written"):
        secure_fl.init(data, out=data / "images/c0.png/study.yaml")


def test_a_study_can_be_written_from_names_alone(tmp_path, capsys):
    names = ["--classes", "liver", "no", "--sites", "north", "south", "007"]
    target = tmp_path / "study.yaml"
    assert main(["init", *names, "--device", "gpu", "--epsilon", "3", "--out", str(target)]) == 0
    config = load_config(target)
    assert (config.classes, config.site_names[2]) == (("background", "liver", "no"), "007")
    assert (config.needs_survey, config.planning.device, config.dp.epsilon) == (True, "gpu", 3)
    assert "Next: secure-fl plan" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ()}, "both --classes and --sites"),
        ({"sites": ["St. Mary"]}, "--sites: 'St. Mary' is not a name"),
        ({"sites": ["a", "a"]}, "listed twice"),
        ({"classes": ["a", "A"]}, "listed twice"),
        ({"task": "classification"}, "--classes"),
        ({"epsilon": 0}, "--epsilon"),
        ({"flips": "all"}, "--dims"),
    ],
)
def test_bad_names_are_refused_and_nothing_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        secure_fl.init(out=tmp_path, **{"classes": ["liver"], "sites": ["a"]} | options)
    assert not list(tmp_path.iterdir())


def test_under_dp_nothing_is_planned_from_the_patients_without_noise(tmp_path):
    config = load_config(secure_fl.init(paired(tmp_path / "a"), out=tmp_path, epsilon=8))
    assert (config.needs_survey, config.planning.dims) == (True, 2)


def test_every_suggested_line_can_be_turned_on(tmp_path):
    for name, size in ("flat", (12, 16)), ("thick", (12, 16, 4)):
        data = paired(tmp_path / name, 3, size, ".nii" if size[2:] else ".png")
        path = secure_fl.init(data, out=tmp_path / f"{name}.yaml")
        path.write_text(re.sub(r"(?m)^# (?=training:|  augmentation:|dp:)", "", path.read_text()))
        config = load_config(path)
        assert (config.training.augmentation.flip_axes, config.dp.epsilon) == ((1,), 3)


def test_check_shows_what_the_data_at_hand_would_plan(tmp_path, capsys):
    for first, name in enumerate("abc"):
        paired(tmp_path / "data" / name, 12, first=12 * first)
    for mask in tmp_path.glob("data/c/labels/*"):
        save(mask, np.zeros((12, 16), np.uint8))
    study = str(secure_fl.init(classes="organ", sites=list("abc"), out=tmp_path, no_dp=True))
    assert main(["check", study, "--data-only", "--out", str(tmp_path / "sheets")]) == 0
    shown = capsys.readouterr().out
    assert "image_size: [16, 16]" in shown
    assert shown.count("None of this site's 12 patients shows 'organ'") == 1
    (tmp_path / "data/a/images/c0.png").write_bytes(b"junk")
    assert len(secure_fl.check(study, sites="a", data_only=True, out=tmp_path).problems) == 1


def test_a_study_between_hospitals_has_dp_and_leaves_room_for_another(tmp_path):
    config = load_config(secure_fl.init(classes="organ", sites=list("abc"), out=tmp_path))
    spent = make_plan(config, "a").releases_from(1)
    assert config.joint_steps
    assert cap_share(config, "a", STARTER_CAP, spent * 4).affordable
