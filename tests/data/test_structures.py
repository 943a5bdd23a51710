"""Structures that are missing, empty, misspelt, renumbered or drawn twice."""

import json

import numpy as np
import pytest

import secure_fl
from secure_fl.errors import DataError
from tests.data.files import by_name, concerns, load, save, study
from tests.data.scanner import item, organs, scanned
from tests.data.test_inferred import structures
from tests.data.test_label_names import THREE, blocks, slicer
from tests.data.test_labels import palette, with_masks
from tests.data.test_outlines import WRITERS, editing, square
from tests.export.test_export import trained

LABELS = organs()
STUDY = {
    "classes": ["background", "liver", "tumour"],
    "image_size": [13, 15, 9],
    "preprocessing": {"window": [0, 200]},
}
WILDCARD = {"label_map": {"*": "background"}}


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Three series, each of which shows `LABELS`."""
    folder = tmp_path_factory.mktemp("patients")
    volumes = ((100 + n) * LABELS.astype(np.int16) for n in range(3))
    return [scanned(folder / f"p{n}", v, PatientID=f"p{n}") for n, v in enumerate(volumes)]


@pytest.fixture
def site(patients, tmp_path):
    def outlined(first, others=None, columns=("label",)):
        """`first(series, folder)` outlines p0, and `others` the rest. Returns the manifest."""
        rows = [",".join(["image", "patient", *columns])]
        for n, series in enumerate(patients):
            write = first if n == 0 else others or (lambda s, f: s.seg(f / "1.dcm", LABELS))
            write(series, tmp_path / f"m{n}")
            rows.append(",".join([str(series.folder), f"p{n}", *[f"./m{n}"] * len(columns)]))
        (tmp_path / "list.csv").write_text("\n".join(rows))
        return tmp_path / "list.csv"

    return outlined


def said(data, site=None, **settings):
    """The warnings about masks, as one text."""
    found = concerns(data, site, **STUDY | settings)
    assert not found.problems
    return " / ".join(text for text in found.warnings if not text.startswith("no usable"))


def first(data, site=None):
    """The mask of p0, and what its image shows."""
    sample = min(by_name(load(data, site, **STUDY)).items())[1]
    return sample.label, np.rint(2 * sample.image[0])


def only_the_tumour(writer, name, number, code="Tissue"):
    def write(series, folder):
        with editing(getattr(series, writer)(folder / "1.dcm", LABELS // 2, [name])) as file:
            for element in file.iterall():
                if element.keyword.endswith(("SegmentNumber", "ROINumber")):
                    element.value = number
                elif element.keyword == "CodeMeaning":
                    element.value = code

    return write


@pytest.mark.parametrize(
    ("outline", "settings"),
    [
        (("seg", "Segment 2", 2), None),
        (("rtstruct", "ROI_2", 2), None),
        (("rtstruct", "Herd", 7), {"label_map": {7: "tumour"}}),
        (("seg", "tumour", 0), None),
        (("seg", "Segment 1", 1, "Tumour"), None),
    ],
)
def test_a_segment_is_not_numbered_by_its_place_in_the_file(site, outline, settings):
    write = only_the_tumour(*outline)
    label, shown = first(site(write, write), settings)
    assert np.array_equal(label, shown * (shown == 2))


def test_a_default_name_that_contradicts_its_number_is_named(site, tmp_path):
    text = said(site(only_the_tumour("seg", "Segment_2", 1)))
    assert "'Segment_2'" in text and "their name has another" in text
    slicer(tmp_path / "s", *[(blocks(1), ("Segment_2", 1, 0))] * 3)
    assert "their name has another" in said(tmp_path / "s", **THREE)


def test_a_structure_numbered_0_is_not_background(site):
    write = only_the_tumour("rtstruct", "ROI 0", 0)
    assert "'ROI 0' in" in concerns(site(write), **STUDY).problems[0]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("names", [["liver"], ["liver", "tumour"]])
def test_a_class_that_is_missing_or_empty_is_named_with_its_image(site, writer, names):
    data = site(lambda s, f: getattr(s, writer)(f / "1.dcm", LABELS % 2, names))
    assert "p0) are missing or empty" in said(data) and "'liver'" not in said(data)
    assert not said(data, {"annotates": ["liver"]})


def test_a_slice_without_a_structure_of_its_series_lacks_nothing(patients, tmp_path):
    rows = ["image,label,patient"]
    for n, (series, writer) in enumerate(zip(patients, (*WRITERS, "seg"), strict=True)):
        path = getattr(series, writer)(tmp_path / f"{n}.dcm", LABELS)
        rows += [f"{series.folder}/IM{depth},{path},p{n}" for depth in (2, 4)]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    assert not said(tmp_path / "list.csv", image_size=[15, 13], preprocessing={"window": [-1, 999]})


@pytest.mark.parametrize("name", ["Liver_1", "Leber"])
def test_the_wildcard_hides_no_misspelt_structure(site, tmp_path, name):
    def drawn(liver):
        labels = np.where(LABELS, LABELS, np.uint8(3))
        return lambda s, f: s.rtstruct(f / "1.dcm", labels, (liver, "tumour", "BODY"))

    assert not said(site(drawn("liver"), drawn("liver")), WILDCARD)
    text = said(data := site(drawn(name), drawn("liver")), WILDCARD)
    assert f"{name!r} in" in text and "BODY" not in text
    assert not said(data, {"label_map": {"*": "background", name: "liver"}})
    masks = [(blocks(1, 2), (liver, 1, 0), ("tumour", 2, 0)) for liver in (name, "liver", "liver")]
    assert f"{name!r} in 0.seg.nrrd" in said(slicer(tmp_path / "s", *masks), WILDCARD, **THREE)


def test_a_structures_file_that_is_missing_empty_or_misspelt_is_named(tmp_path):
    organ, _ = structures(tmp_path)
    flat = {"classes": ["background", "liver", "lesion_1"], "image_size": [12, 16]}
    save(tmp_path / "s0/outlines/lesion_1.png", 0 * organ)
    (tmp_path / "s1/outlines/lesion_1.png").unlink()
    (tmp_path / "s2/outlines/liver.png").rename(tmp_path / "s2/outlines/lever.png")
    text = said(tmp_path, WILDCARD, **flat)
    assert "'liver' (s2/ct.png), 'lesion_1' (s0/ct.png, s1/ct.png) are missing" in text
    assert "'lever' in lever.png" in text


def two_files(names, shift, authors=("", ""), writer="seg"):
    def write(series, folder):
        series.seg(folder / "0.dcm", LABELS == 1, ["liver"])
        for n, (name, author) in enumerate(zip(names, authors, strict=True)):
            moved = np.roll(LABELS // 2, -shift * n, 0)
            with editing(getattr(series, writer)(folder / f"{n + 1}.dcm", moved, [name])) as file:
                file.ContentCreatorName = author
                file.RTROIObservationsSequence = [
                    item(ReferencedROINumber=10, ROIInterpreter=author)
                ]

    return write


@pytest.mark.parametrize("writer", WRITERS)
def test_two_readers_outlines_are_refused(site, writer):
    data = site(two_files(("tumour", "Tumour"), 1, ("A^A", "B^B"), writer))
    assert "as drawn by two readers" in concerns(data, **STUDY).problems[0]


@pytest.mark.parametrize(
    ("names", "shift", "twice"),
    [
        (("tumour", "tumour"), 1, True),
        (("tumour", "tumour"), 8, True),
        (("tumour", "GTV"), 1, True),
        (("tumour", "GTV"), 8, False),
    ],
)
def test_a_second_version_is_named_and_a_second_part_is_not(site, names, shift, twice):
    text = said(site(two_files(names, shift)), {"label_map": {"GTV": "tumour"}})
    assert ("'tumour'" in text and "more than once" in text) if twice else not text


def test_a_reader_who_found_nothing_is_not_overruled_unnoticed(site):
    def write(series, folder):
        series.seg(folder / "1.dcm", LABELS)
        series.rtstruct(folder / "2.dcm", 0 * LABELS, ["tumour"])

    assert "more than once" in said(site(write))


def test_two_files_that_refer_to_one_series_are_not_merged_unnoticed(tmp_path):
    for n in range(3):
        series = scanned(tmp_path / f"p{n}/ct", (100 + n) * LABELS.astype("i2"), PatientID=f"p{n}")
        series.seg(tmp_path / f"p{n}/a/1.dcm", LABELS)
        series.rtstruct(tmp_path / f"p{n}/b/1.dcm", np.roll(LABELS, 1, 0))
    assert "more than once" in said(tmp_path)


@pytest.mark.parametrize(("name", "classes"), [("tumor", "tumour"), ("GTV", "foreground")])
def test_a_lone_segment_may_be_another_spelling_or_fill_an_unnamed_class(site, name, classes):
    write = only_the_tumour("seg", name, 1)
    data = load(site(write, write), **STUDY | {"classes": ["background", classes]})
    assert data.train.samples[0].label.sum() == (LABELS == 2).sum()
    assert any(name in text for text in data.warnings) == (name == "tumor")


@pytest.mark.parametrize("shift", [1, 8])
def test_namesakes_in_one_file_are_lesions_unless_they_overlap(site, shift):
    stacked = np.stack([LABELS == 1, LABELS == 2, np.roll(LABELS == 2, -shift, 0)], axis=-1)
    text = said(site(lambda s, f: s.seg(f / "1.dcm", stacked, ("liver", "tumour", "tumour"))))
    assert ("more than once" in text) == (shift == 1)


@pytest.mark.parametrize("second", [0, 1])
def test_unnamed_masks_of_one_image_are_merged_with_a_warning(tmp_path, second):
    with_masks(tmp_path / "a", lambda mask: mask)
    save(tmp_path / "a/labels/c1_2.png", second * np.eye(12, 16, dtype=np.uint8))
    rows = [f"images/c{n}.png,labels/c{n}.png" for n in range(3)]
    entries = [dict(zip(("image", "label"), row.split(","), strict=True)) for row in rows]
    entries[1]["label"] = ["labels/c1.png", "labels/c1_2.png"]
    (tmp_path / "a/list.json").write_text(json.dumps({"training": entries}))
    assert any("more than once" in text for text in concerns(tmp_path / "a/list.json").warnings)


def test_a_file_given_for_one_class_is_not_the_union_of_its_segments(site):
    def write(series, folder):
        series.rtstruct(folder / "1.dcm", LABELS)

    data = site(write, write, ("label_liver", "label_tumour"))
    assert np.array_equal(*first(data)) and not said(data)
    data = site(only_the_tumour("rtstruct", "tumour", 1), write, ("label_liver", "label_tumour"))
    assert "is given as 'liver', but names another" in concerns(data, **STUDY).problems[0]
    columns = ("label_liver", "label_tumour")
    data = site(lambda s, f: s.rtstruct(f / "1.dcm", LABELS, ("a", "b")), write, columns)
    assert "merged from all the segments" in said(data)


@pytest.mark.parametrize("place", ["beyond", "between", "across", "aside", "seg"])
def test_a_structure_off_the_series_matters_only_if_it_is_a_class(site, place):
    def write(series, folder):
        if place == "seg":
            couch = np.where(np.arange(9) == 8, np.uint8(3), LABELS)
            with editing(series.seg(folder / "1.dcm", couch, ("liver", "tumour", "Couch"))) as file:
                last = file.PerFrameFunctionalGroupsSequence[-1].PlanePositionSequence[0]
                last.ImagePositionPatient[2] += 30
            return
        contour = series.contour(square(0, 0, 3, 3) + 40 * (place == "aside"), 8)
        rise = {"beyond": 30, "between": -1.5, "across": [0, 0, -9, -9], "aside": 0}[place]
        points = np.reshape(contour.ContourData, (4, 3))
        points[:, 2] += rise
        contour.ContourData = points.ravel().tolist()
        with editing(
            series.rtstruct(folder / "1.dcm", LABELS, ("liver", "tumour", "Couch"))
        ) as file:
            file.ROIContourSequence[0].ContourSequence = [contour]

    data = site(write)
    assert np.array_equal(*first(data, {"label_map": {"Couch": "background"}}))
    assert "'Couch' are not in `classes`" in said(data)
    (problem,) = concerns(data, {"label_map": {"Couch": "liver"}}, **STUDY).problems[:1]
    assert "outlines 'Couch', which" in problem


def test_remarks_are_made_only_on_structures_that_are_used(site):
    striped = np.where(LABELS, LABELS, 3 * (np.arange(9) % 2)).astype(np.uint8)
    data = site(lambda s, f: s.rtstruct(f / "1.dcm", striped, ("liver", "tumour", "fat")))
    assert not said(data, {"label_map": {"fat": "background"}})
    assert "p0) skip slices" in said(data, {"label_map": {"fat": "liver"}})


def test_one_mask_of_255_among_masks_of_1_is_named(tmp_path):
    with_masks(tmp_path, lambda mask: mask)
    void = palette(255 * np.eye(12, 16, dtype=np.uint8), [(0, 0, 0)] * 255 + [(224, 224, 192)])
    save(tmp_path / "labels/c1.png", void)

    def clashes(site):
        return [text for text in concerns(tmp_path, site).warnings if "255 in c1.png" in text]

    assert "`ignore_values`" in clashes(None)[0]
    assert not clashes({"ignore_values": [255]})
    assert not clashes({"label_map": {1: "organ", 255: "organ"}})


def test_evaluate_refuses_the_segment_names_that_a_study_refuses(site, tmp_path):
    def named(*names):
        return [(blocks(1, 2), (names[0], 1, 0), (names[1], 2, 0))] * 3

    settings = THREE | {"image_size": [8, 8, 8]}
    trained(study(slicer(tmp_path / "own", *named("liver", "tumour")), **settings), tmp_path, 0)
    seg = site(lambda s, f: s.seg(f / "1.dcm", LABELS, ("spleen", "kidney")))
    for data in (slicer(tmp_path / "other", *named("spleen", "kidney")), seg):
        with pytest.raises(DataError, match="'spleen'"):
            secure_fl.evaluate(tmp_path / "model", data, out=tmp_path / "scores")
