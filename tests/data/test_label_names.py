"""What a mask's values mean, where its file or its data set names them."""

import json

import nrrd
import numpy as np
import pytest

import secure_fl
from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import IGNORED
from tests.data.files import by_name, concerns, load, paired, save, scene, study

THREE = {"classes": ["background", "liver", "tumour"], "image_size": [6, 8, 4]}
SHAPE = (6, 8, 4)


def blocks(*values, shape=SHAPE):
    """Rows 0 and 1 take the first value, rows 2 and 3 the second, and so on."""
    mask = np.zeros(shape, np.uint8)
    for position, value in enumerate(values):
        mask[2 * position : 2 * position + 2, 2:] = value
    return mask


def slicer(folder, *masks):
    """Each mask is its pixels, then a (name, value, layer) for each segment."""
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    for n, (pixels, *segments) in enumerate(masks):
        layers = pixels.ndim - 3
        place = {"space": "right-anterior-superior", "space origin": np.zeros(3)}
        header = place | {
            "space directions": np.vstack([[np.nan] * 3] * layers + [*np.eye(3)]),
            "kinds": ["list"] * layers + ["domain"] * 3,
        }
        for i, segment in enumerate(segments):
            for key, value in zip(("Name", "LabelValue", "Layer"), segment, strict=True):
                header[f"Segment{i}_{key}"] = str(value)
        nrrd.write(
            str(folder / f"images/{n}.nrrd"),
            scene(n, SHAPE)[0],
            place | {"space directions": np.eye(3)},
        )
        nrrd.write(str(folder / f"labels/{n}.seg.nrrd"), pixels, header)
    return folder


def masks(data):
    return [sample.label for _, sample in sorted(by_name(data).items())]


def numbered_per_file(folder, liver="Liver", tumour="tumour"):
    return slicer(
        folder,
        (blocks(1, 2), (liver, 1, 0), (tumour, 2, 0)),
        (blocks(2, 1), (tumour, 1, 0), (liver, 2, 0)),
        (blocks(0, 1), (tumour, 1, 0)),
    )


def test_segment_names_decide_the_class_however_each_file_numbers_them(tmp_path):
    found = masks(load(numbered_per_file(tmp_path), **THREE))
    assert np.array_equal(found, [blocks(1, 2), blocks(1, 2), blocks(0, 2)])


def test_foreign_names_that_are_numbered_differently_need_a_map_by_name(tmp_path):
    numbered_per_file(tmp_path, "Leber", "Herd")
    for site in (None, {"label_map": {1: "liver", 2: "tumour"}}):
        assert "segments and values disagree" in concerns(tmp_path, site, **THREE).problems[0]
    data = load(tmp_path, {"label_map": {"leber": "liver", "Herd": "tumour"}}, **THREE)
    assert np.array_equal(masks(data), [blocks(1, 2), blocks(1, 2), blocks(0, 2)])


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        (("Segment_1", "Segment_2"), None),
        (("liver", "tumor"), "warning"),
        (("Leber", "Herd"), "problem"),
        (("liver", "spleen"), "problem"),
        (("tumour", "cyst"), "problem"),
    ],
)
def test_names_that_differ_from_the_classes_are_never_passed_over(tmp_path, names, outcome):
    slicer(tmp_path, *[(blocks(1, 2), (names[0], 1, 0), (names[1], 2, 0))] * 3)
    found = concerns(tmp_path, **THREE)
    said = {"problem": found.problems, "warning": found.warnings}
    assert [kind for kind, texts in said.items() if any(names[1] in t for t in texts)] == [
        outcome
    ] * bool(outcome)


def test_layers_are_merged_with_the_tumour_on_its_organ(tmp_path):
    layers = np.stack([blocks(0, 1), blocks(1, 1, 1)])
    slicer(tmp_path, *[(layers, ("tumour", 1, 0), ("liver", 1, 1))] * 3)
    assert np.array_equal(masks(load(tmp_path, **THREE))[0], blocks(1, 2, 1))
    (problem,) = concerns(tmp_path, **THREE | {"classes": ["bg", "liver", "cyst"]}).problems
    assert "'tumour' in 0.seg.nrrd" in problem


def nnunet(folder, labels, mask, first=0):
    for n in range(first, first + 3):
        save(folder / f"imagesTr/c{n}_0000.png", scene(n)[0])
        save(folder / f"labelsTr/c{n}.png", mask)
    (folder / "dataset.json").write_text(json.dumps({"labels": labels}))
    return folder


FLAT = blocks(1, 2, 3, shape=(12, 16))
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}


def test_a_region_is_never_learnt_as_one_of_its_values(tmp_path):
    nnunet(tmp_path, REGIONS, FLAT)
    problems = concerns(tmp_path, classes=list(REGIONS)).problems
    assert ["region 'whole'" in problems[0], "region 'core'" in problems[1]] == [True, True]
    classes = ["background", "oedema", "necrosis", "enhancing"]
    assert not concerns(tmp_path, classes=classes, regions={"whole": classes[1:]}).problems
    assert (
        "'whole'" in concerns(tmp_path, classes=classes, regions={"whole": classes[2:]}).problems[0]
    )


def test_what_nobody_annotated_is_ignored_and_never_a_class(tmp_path):
    nnunet(tmp_path, {"background": 0, "a": 1, "b": 2, "ignore": 3}, FLAT)
    expected = blocks(1, 2, IGNORED, shape=(12, 16))
    assert np.array_equal(masks(load(tmp_path, classes=["bg", "a", "b"]))[0], expected)
    assert "`ignore`" in concerns(tmp_path, classes=["bg", "a", "b", "ignore"]).problems[0]
    (tmp_path / "dataset.json").unlink()
    data = load(tmp_path, {"ignore_values": [3]}, classes=["bg", "a", "b"])
    assert np.array_equal(masks(data)[0], expected)


def test_any_other_value_can_be_one_class(tmp_path):
    data = load(nnunet(tmp_path, {}, 7 * FLAT), {"label_map": {"*": "organ"}})
    assert np.array_equal(masks(data)[0], FLAT > 0)


@pytest.mark.parametrize(
    ("labels", "values", "message"),
    [
        (({"liver": 1}, {"spleen": 1}), (1, 1), "would be 'liver' at a, but 'spleen' at b"),
        (({}, {}), (1, 2), "only a's masks hold 1 and only b's hold 2"),
    ],
)
def test_sites_that_number_their_masks_differently_are_named(tmp_path, labels, values, message):
    sites = [
        {
            "name": name,
            "data": str(nnunet(tmp_path / name, own, blocks(value, shape=(12, 16)), 3 * i)),
        }
        for i, (name, own, value) in enumerate(zip("ab", labels, values, strict=True))
    ]
    settings = study(".", classes=["bg", "class-1", "class-2"]).model_dump(exclude_unset=True)
    config = StudyConfig.model_validate(settings | {"sites": sites, "allow_peer_visibility": True})
    (problem,) = secure_fl.check(config, out=tmp_path / "sheets", data_only=True).problems
    assert message in problem


def disc(shift=0):
    rows, columns = np.mgrid[:48, :48]
    return np.hypot(rows - 22, columns - 20 - shift) < 11


def jpeg_masks(folder, paint, quality=90):
    paired(folder, 3, (48, 48))
    for n in range(3):
        (folder / f"labels/c{n}.png").unlink()
        save(folder / f"labels/c{n}.jpg", paint(disc(n)).astype(np.uint8), quality=quality)
    return folder


@pytest.mark.parametrize("quality", [60, 95])
@pytest.mark.parametrize("colour", [[255], [255, 255, 255], [255, 0, 0]])
def test_a_jpeg_mask_of_one_paint_is_read_without_its_noise(tmp_path, colour, quality):
    jpeg_masks(tmp_path, lambda m: np.multiply.outer(m, colour).squeeze(), quality)
    wrong = masks(load(tmp_path, image_size=[48, 48]))[0] != disc()
    assert wrong.sum() <= (0 if colour[-1] else 25)


@pytest.mark.parametrize("paint", [lambda m: m, lambda m: 127 * (1 * m + np.roll(m, 9))])
def test_a_jpeg_mask_whose_classes_drown_in_noise_is_refused(tmp_path, paint):
    found = concerns(jpeg_masks(tmp_path, paint), classes=THREE["classes"])
    assert "is a JPEG of" in found.problems[0]
