"""Tables as public data sets and hospitals write them, and the patient ids in them."""

import json

import numpy as np
import pytest

from secure_fl.data.samples import IGNORED
from tests.data.files import by_name, concerns, dicom, load, paired, save, scene, series, sides

CLASSES = {"task": "classification", "classes": ["benign", "malignant"]}
FINDINGS = {"task": "multilabel", "classes": ["Effusion", "Mass", "Pleural Thickening"]}


def table(folder, header, rows, name="table.csv", images="images"):
    """Each row's {n} is its number, and its image is `im{n}.png`."""
    for n in range(len(rows)):
        save(folder / images / f"im{n}.png", scene(n)[0])
    lines = [
        row.format(n=n, p=n // 2, c=CLASSES["classes"][n % 2], b=n % 2, a=1 - n % 2)
        for n, row in enumerate(rows)
    ]
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("\n".join([header, *lines]) + "\n")
    return folder / name


def labels(data):
    return [sample.label.tolist() for _, sample in sorted(by_name(data).items())]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Image Index,Finding Labels,Follow-up #", "im{n}.png,{c},0"),
        ("image_id,dx,age", "im{n},{c},5{n}"),
        ("id_code;diagnosis", "im{n};{b}"),
        ("ID,Grade", "IM{n},{b}"),
        ("image,benign,malignant", "im{n},{a}.0,{b}.0"),
        ("Path,target", "set-v1/images/im{n}.png,{b}"),
        ("file,class", "C:\\Users\\me\\export\\images\\im{n}.png,{c}"),
        ("Aufnahme,label", "images/im{n}.png,{c}"),
    ],
)
def test_public_tables_give_each_image_its_class(tmp_path, header, row):
    path = table(tmp_path / "set-v1", header, [row] * 6)
    assert labels(load(path, **CLASSES)) == [0, 1] * 3
    assert labels(load(path.parent, **CLASSES)) == [0, 1] * 3


def test_a_table_in_a_folder_of_its_own_finds_the_images_beside_it(tmp_path):
    path = table(tmp_path, "image,label", ["im{n},{c}"] * 6, name="metadata/all.csv")
    assert labels(load(path, **CLASSES)) == [0, 1] * 3


def test_a_missing_file_is_not_replaced_by_a_namesake_and_two_namesakes_are_named(tmp_path):
    path = table(tmp_path, "image,label", ["images/im{n}.png,{c}"] * 6)
    (tmp_path / "old").mkdir()
    (tmp_path / "images/im0.png").rename(tmp_path / "old/im0.png")
    assert "images/im0.png: does not exist" in concerns(path, **CLASSES).problems[0]
    path = table(tmp_path, "image,label", ["im{n},{c}"] * 6)
    assert "could be" in concerns(path, **CLASSES).problems[0]
    assert len(labels(load(path, {"layout": {"image": "images/{image}.png"}}, **CLASSES))) == 6


def test_bare_names_find_the_image_and_the_mask_in_their_own_folders(tmp_path):
    rows = "".join(f"c{n}.png,c{n}.png\n" for n in range(4))
    (paired(tmp_path, 4) / "t.csv").write_text("image,mask\n" + rows)
    for sample in by_name(load(tmp_path / "t.csv")).values():
        assert np.array_equal(sample.image[0] > 0.5, sample.label)


def test_tables_for_train_and_test_set_the_split(tmp_path):
    table(tmp_path, "image,label", ["im{n},{c}"] * 6, name="train.csv")
    lines = (tmp_path / "train.csv").read_text().splitlines()
    (tmp_path / "train.csv").write_text("\n".join(lines[:5]))
    (tmp_path / "test.csv").write_text("\n".join([lines[0], *lines[5:]]))
    assert [o.name for o in load(tmp_path, **CLASSES).test.origins] == [
        "images/im4.png",
        "images/im5.png",
    ]


def test_an_image_listed_once_for_each_box_counts_once(tmp_path):
    path = table(tmp_path, "patientId,x,y,Target", ["im{n},1,2,{b}"] * 6)
    path.write_text(path.read_text() + "im1,7,7,1\n")
    data = load(path, **CLASSES)
    assert (labels(data), data.identified) == ([0, 1] * 3, True)


@pytest.mark.parametrize(
    "cells",
    [
        ["No Finding", "Effusion|Pleural_Thickening", "mass"],
        ["", "Effusion; Pleural Thickening", "Mass"],
        ["[]", "\"['Effusion', 'Pleural Thickening']\"", "['Mass']"],
        ["normal", "0 2", "1"],
    ],
)
def test_several_findings_in_a_cell(tmp_path, cells):
    path = table(tmp_path, "image,label", [f"im{{n}},{cell}" for cell in cells])
    assert labels(load(path, **FINDINGS)) == [[0, 0, 0], [1, 0, 1], [0, 1, 0]]


def test_a_row_for_each_finding_and_a_column_for_each(tmp_path):
    path = table(tmp_path, "image,class_name", ["im{n},Mass"] * 3)
    path.write_text(path.read_text() + "im1,Effusion\n")
    assert labels(load(path, **FINDINGS)) == [[0, 1, 0], [1, 1, 0], [0, 1, 0]]
    rows = ["im{n},1,1.0,0.0,", "im{n},0,\u22121.0,1.0E+00,yes", "im{n},1,9,,0"]
    path = table(tmp_path, "Path,Sex,Mass,Effusion,Pleural Thickening", rows)
    assert "has '9' under 'Mass'" in concerns(path, **FINDINGS).problems[0]
    expected = [[0, 1, 0], [1, IGNORED, 1], [0, IGNORED, 0]]
    assert labels(load(path, {"ignore_values": [9]}, **FINDINGS)) == expected


def test_a_finding_without_a_column_is_unknown_only_where_the_site_says_so(tmp_path):
    path = table(tmp_path, "image,Effusion,Mass", ["im{n},{a},{b}"] * 3)
    assert "no column for Pleural Thickening" in concerns(path, **FINDINGS).problems[0]
    data = load(path, {"annotates": ["Effusion", "Mass"]}, **FINDINGS)
    assert labels(data)[0] == [1, 0, IGNORED]


def test_several_findings_are_never_one_class_unless_the_study_names_it(tmp_path):
    path = table(tmp_path, "image,label", ["im{n},a", "im{n},a|b", "im{n},a"])
    (problem,) = concerns(path, task="classification", classes=["a", "b"]).problems
    assert "task: multilabel" in problem
    assert labels(load(path, task="classification", classes=["a", "a|b"])) == [0, 1, 0]


@pytest.mark.parametrize("absent", [False, True])
def test_a_datalist_finds_its_data_in_a_folder_beside_its_own(tmp_path, absent):
    paired(tmp_path / "dataset", 6)
    entries = [
        {"image": f"images/c{n}.png", "label": f"labels/c{n}.png", "subject_id": f"s{n // 2}"}
        for n in range(6)
    ]
    (path := tmp_path / "datalist/site-1.json").parent.mkdir()
    path.write_text(json.dumps({"training": entries[:4], "validation": entries[4:]}))
    if absent:
        path.write_text(path.read_text().replace(".png", ".tif"))
        assert "images/c0.tif: does not exist" in concerns(path).problems[0]
    else:
        assert sides(load(path))["s2"] == "val"


def test_a_datalist_of_classes(tmp_path):
    entries = [{"image": f"images/c{n}.png", "label": n % 2} for n in range(4)]
    (paired(tmp_path, 4) / "list.json").write_text(json.dumps(entries))
    assert labels(load(tmp_path / "list.json", **CLASSES)) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("column", "trusted"),
    [
        ("PatientName", True),
        ("participant_id", True),
        ("Pat. Nr.", True),
        ("case_id", False),
        ("lesion_id", False),
    ],
)
def test_an_id_column_under_another_name_keeps_a_patient_on_one_side(tmp_path, column, trusted):
    path = table(tmp_path, f"image,label,{column}", ["im{n},{c},x{p}"] * 8)
    data = load(path, **CLASSES)
    assert (sorted(sides(data)), data.identified) == (["x0", "x1", "x2", "x3"], trusted)
    assert data.caveats == (() if trusted else ("no_patient_ids",))


def test_an_unknown_column_that_looks_like_ids_is_named_and_can_be_chosen(tmp_path):
    path = table(tmp_path, "image,label,Kennung,age", ["im{n},{c},K00{p},5{p}"] * 8)
    assert "`layout: {patient: 'Kennung'}`" in concerns(path, **CLASSES).warnings[-1]
    assert len(sides(load(path, {"layout": {"patient": "kennung"}}, **CLASSES))) == 4


@pytest.mark.parametrize("other", ["image", "none"])
def test_a_study_cannot_overrule_a_tables_own_patients(tmp_path, other):
    path = table(tmp_path, "image,label,patient", ["im{n},{c},x{p}"] * 8)
    assert (
        "may not overrule" in concerns(path, {"layout": {"patient": other}}, **CLASSES).problems[0]
    )


def test_a_split_kept_by_image_still_holds_when_its_id_column_is_recognised(tmp_path):
    path = table(tmp_path, "image,label,notes", ["im{n},{c},x{p}"] * 8)
    before = sides(load(path, folder=tmp_path / "home", **CLASSES))
    path.write_text(path.read_text().replace("notes", "participant_id"))
    data = load(path, folder=tmp_path / "home", **CLASSES)
    assert (sides(data), data.identified, data.caveats) == (before, False, ("no_patient_ids",))


@pytest.mark.parametrize("heading", ["patient_id", "MRN"])
def test_a_table_beside_the_folders_gives_their_ids(tmp_path, heading):
    rows = "".join(f"c{n},6{n},p{n // 2}\n" for n in range(8))
    (paired(tmp_path, 8) / "metadata.csv").write_text(f"name,age,{heading}\n" + rows)
    assert sorted(sides(load(tmp_path))) == ["p0", "p1", "p2", "p3"]


def test_a_datalist_may_number_its_patients_from_zero(tmp_path):
    entries = [
        {"image": f"images/c{n}.png", "label": f"labels/c{n}.png", "patient": n // 2}
        for n in range(6)
    ]
    (paired(tmp_path) / "list.json").write_text(json.dumps({"training": entries}))
    assert sorted(sides(load(tmp_path / "list.json"))) == ["0", "1", "2"]


def test_one_row_in_another_encoding_is_named_as_a_doubtful_patient(tmp_path):
    path = table(tmp_path, "image,label,patient", ["im{n},{c},p{n}"] * 5)
    content = path.read_bytes().replace(b"p0", "Müller".encode())
    path.write_bytes(content.replace(b"p1", "Müller".encode("cp1252")))
    (warning,) = [text for text in concerns(path, **CLASSES).warnings if "'Müller'" in text]
    assert "If they are one person" in warning


@pytest.mark.parametrize(
    ("one", "other", "named"),
    [
        ("Müller", "Muller", True),
        ("Jürgen 1", "Jørgen 1", True),
        ("P-07", "p07", True),
        ("1-11", "11-1", False),
        ("张三", "李四", False),
    ],
)
def test_ids_that_differ_only_by_accident_are_named(tmp_path, one, other, named):
    path = table(tmp_path, "image,label,patient", [f"im{{n}},{{c}},{p}" for p in (one, other, "z")])
    assert ("doubtful_patient_ids" in concerns(path, **CLASSES).caveats) == named


def test_a_row_that_begins_with_a_hash_is_read_or_counted(tmp_path):
    path = table(tmp_path, "image,label", ["#7\\im{n}.png,{c}"] * 4, images="#7")
    assert len(labels(load(path, **CLASSES))) == 4
    path = table(tmp_path, "patient,image,label", ["{n},#7/im{n}.png,{c}"] * 4, images="#7")
    path.write_text(path.read_text().replace("\n1,", "\n# a remark\n# 1,"))
    found = concerns(path, **CLASSES)
    assert "1 row(s) start with # and are left out as comments: line 4" in found.warnings[0]
    assert "left_out" in found.caveats


def test_a_stray_picture_costs_no_dicom_file_its_patient(tmp_path):
    for n in range(8):
        dicom(
            tmp_path / f"{CLASSES['classes'][n % 2]}/{n}.dcm", scene(n)[0], PatientID=f"p{n // 2}"
        )
    save(tmp_path / "benign/screenshot.png", scene(9)[0])
    assert len(sides(load(tmp_path, **CLASSES))) == 5
    assert (
        "1 image(s) have no patient id (benign/screenshot.png)"
        in concerns(tmp_path, **CLASSES).warnings[0]
    )


def test_a_stray_picture_among_slices_costs_no_series_its_patient(tmp_path):
    for n in range(6):
        folder = tmp_path / f"{CLASSES['classes'][n % 2]}/{n}"
        series(folder, scene(n, (6, 8, 4))[0], PatientID=f"p{n // 2}")
        save(folder / "preview.jpg", scene(n)[0])
    data = load(tmp_path, image_size=[6, 8, 4], **CLASSES)
    assert (len(sides(data)), data.identified, data.caveats) == (3, True, ("left_out",))


def test_two_patients_of_a_manifest_with_one_dicom_id_are_named(tmp_path):
    for n in range(4):
        dicom(tmp_path / f"{n}.dcm", scene(n)[0], PatientID=f"p{min(n, 2)}")
    rows = "".join(f"{n}.dcm,{n % 2},x{n}\n" for n in range(4))
    (tmp_path / "manifest.csv").write_text("image,label,patient\n" + rows)
    assert "x2 and x3 share a DICOM PatientID" in concerns(tmp_path, **CLASSES).warnings[0]
