"""`predict` with named channels, volumes through a 2D model, and DICOM SEG."""

import json
import shutil

import nibabel
import numpy as np
import pydicom
import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.data.formats.files import read_scan
from secure_fl.data.formats.masks import read_mask
from secure_fl.errors import DataError
from secure_fl.export.predict import load_model
from tests.data.files import (
    by_name,
    concerns,
    dicom,
    load,
    prepare_image,
    recipe,
    save,
    scene,
    study,
)
from tests.data.scanner import GRIDS, flattened, organs, scanned
from tests.data.test_channels import SHAPE, VOLUMES, described
from tests.export.test_export import trained
from tests.export.test_migration import as_format_1


def sequences(folder, number, names=("t2", "flair")):
    image, mask = scene(number, SHAPE)
    arrays = dict(zip((*names, "seg"), (image, ~image, mask), strict=True))
    return [save(folder / f"p{number}/p{number}_{n}.nii", array) for n, array in arrays.items()]


@pytest.fixture(
    scope="module", params=[{"channels": 2}, {"channel_names": ["T2", "FLAIR"]}], ids=str
)
def two(request, tmp_path_factory):
    """A site whose manifest lists t2 before flair, against the alphabet."""
    folder = tmp_path_factory.mktemp("two")
    rows = (",".join(map(str, sequences(folder / "data", number))) for number in range(3))
    (folder / "list.csv").write_text("\n".join(["image,image_2,label", *rows]))
    trained(study(folder / "list.csv", **request.param, **VOLUMES), folder, 15)
    return folder


def test_channels_are_found_by_name_in_a_folder_or_in_any_order(two, tmp_path, caplog):
    model, (t2, flair, _) = load_model(two / "model"), sequences(tmp_path / "in", 5)
    sequences(tmp_path / "in", 6)
    expected = model.predict(t2, flair)
    assert expected.any() and not expected.all()
    assert np.array_equal(model.preprocess(flair, t2), model.preprocess(t2, flair))
    for number, inputs in enumerate(([tmp_path / "in"], [t2.parent], [flair, t2])):
        written = model.predict_files(inputs, tmp_path / f"out{number}")
        assert len(written) == 1 + (number == 0)
        assert np.array_equal(read_scan(written[0], 3).array[0], expected)
    assert "p5_seg.nii" in caplog.text


def test_a_folder_with_unknown_or_missing_channels_is_refused(two, tmp_path):
    model, (early, late, mask) = load_model(two / "model"), sequences(tmp_path, 5, ("y", "x"))
    mask.unlink()
    with pytest.raises(DataError, match="which channel is which"):
        model.predict_files([early.parent], tmp_path / "out")
    assert len(model.predict_files([early, late], tmp_path / "out")) == 1
    sequences(tmp_path / "in", 6)
    sequences(tmp_path / "in", 7)[1].unlink()
    with pytest.raises(DataError, match=r"p7_t2\.nii: the model takes one file for each"):
        model.predict_files([tmp_path / "in"], tmp_path / "other")


def test_a_model_of_the_first_release_reads_as_it_did_then(two, tmp_path, caplog):
    folder = shutil.copytree(two / "model", tmp_path / "model")
    as_format_1(folder, "0.1.0")
    model, (t2, flair, mask) = load_model(folder), sequences(tmp_path, 5)
    mask.unlink()
    (written,) = model.predict_files([t2.parent], tmp_path / "out")
    assert np.array_equal(read_scan(written, 3).array[0], model.predict(flair, t2))
    assert "p5_flair.nii, p5_t2.nii" in caplog.text
    volume = organs().astype(np.int16) - 2000 * (organs() == 2)
    plain = scanned(tmp_path / "a", volume.astype(np.int16), Modality="MR").folder
    padded = scanned(
        tmp_path / "b", volume.astype(np.int16), Modality="MR", PixelPaddingValue=-1998
    ).folder
    assert np.array_equal(model.preprocess(padded, padded), model.preprocess(plain, plain))
    new = load_model(two / "model")
    assert not np.array_equal(new.preprocess(padded, padded), new.preprocess(plain, plain))


def test_evaluate_reads_padding_as_the_models_own_release_did(tmp_path):
    for number in range(6):
        image = scene(number)[0].astype(np.int16)
        image[:, :4] = -2000
        folder = tmp_path / "data" / "ab"[number % 2]
        dicom(folder / f"{number}.dcm", image, PixelPaddingValue=-2000, PatientID=f"p{number}")
    trained(study(tmp_path / "data", task="classification", classes=["a", "b"]), tmp_path, 1)
    model, seen = tmp_path / "model", []
    for release in ("0.2.0", "0.1.0"):
        as_format_1(model, release)
        secure_fl.evaluate(model, tmp_path / "data", out=tmp_path / release)
        first = json.loads((tmp_path / release / "evaluation.json").read_text())["images"][0]
        seen.append(load_model(model).predict(tmp_path / "data" / first["image"]))
        assert first["probabilities"] == pytest.approx(seen[-1], abs=1e-5)
    assert seen[0] != pytest.approx(seen[1], abs=1e-4)


def test_numbered_files_follow_their_description_where_the_site_has_its_own_order(tmp_path):
    def images(number):
        return scene(number, SHAPE)[0], ~scene(number, SHAPE)[0]

    data = described(tmp_path / "d", ("late", "early"), images)
    trained(study(data, channel_names=["early", "late"], **VOLUMES), tmp_path, 0)
    model, files = load_model(tmp_path / "model"), sorted(data.glob("imagesTr/c0_*"))
    seen = by_name(load(data, channel_names=["early", "late"], **VOLUMES))["imagesTr/c0_0000.nii"]
    assert np.array_equal(model.preprocess(*files), seen.image)
    assert "2 channel(s): early, late" in (tmp_path / "model/README.md").read_text()
    (data / "dataset.json").unlink()
    with pytest.raises(DataError, match="site numbers them late, early"):
        model.preprocess(*files)


@pytest.fixture(scope="module")
def sliced(tmp_path_factory):
    """A 2D study on CT series, outlined in three formats."""
    folder, rows = tmp_path_factory.mktemp("sliced"), ["image,label"]
    for number, writer in enumerate(("seg", "rtstruct", "nifti")):
        volume = 100 * organs().astype(np.int16) + number
        series = scanned(folder / f"ct{number}", volume, PatientID=f"p{number}")
        mask = getattr(series, writer)(
            folder / (f"{writer}.dcm" if number < 2 else "m.nii"), organs()
        )
        rows.append(f"{series.folder},{mask}")
    (folder / "list.csv").write_text("\n".join(rows))
    settings = {
        "classes": ["background", "liver", "tumour"],
        "image_size": [15, 13],
        "preprocessing": {"window": [0, 200]},
    }
    _, data = trained(study(folder / "list.csv", **settings), folder, 60)
    return folder, data, settings


def test_a_volumes_slices_are_those_of_its_files_and_stay_with_their_patient(sliced):
    folder, data, settings = sliced
    for split in (data.train, data.val, data.test):
        assert split.patients == (tuple(range(9)),)
        for depth, (origin, sample) in enumerate(zip(split.origins, split.samples, strict=True)):
            file = read_scan(folder / origin.slice_of[0] / f"IM{depth}", 2)
            assert np.array_equal(sample.image, prepare_image(file, recipe(**settings))[0])
            assert np.array_equal(sample.label, organs()[..., depth])
            assert np.array_equal(origin.mask(), sample.label)
            assert origin.grid.spacing == pytest.approx((0.9, 0.7))
    assert "each axial slice" in str(concerns(folder / "list.csv", **settings).warnings)


@pytest.mark.parametrize(("plane", "count"), [("auto", 8), ("coronal", 10), ("axial", 6)])
def test_volumes_are_cut_as_acquired_or_as_the_study_says(tmp_path, plane, count):
    for number in range(3):
        for name, array in zip(("images", "labels"), scene(number, SHAPE), strict=True):
            save(tmp_path / f"{name}/c{number}.nii", array, np.diag([4.0, 1, 1, 1]))
    _, data = trained(study(tmp_path, preprocessing={"slices": plane}), tmp_path, 40)
    assert len(data.train.samples) == count
    (written,) = load_model(tmp_path / "model").predict_files(
        [tmp_path / "images/c0.nii"], tmp_path / "out"
    )
    assert (np.asarray(nibabel.load(written).dataobj) == scene(0, SHAPE)[1]).mean() > 0.97


def test_a_volume_has_no_class_for_each_slice(tmp_path):
    for number in range(4):
        save(tmp_path / f"{'ab'[number % 2]}/{number}.nii", scene(number, SHAPE)[0])
    problems = concerns(tmp_path, task="classification", classes=["a", "b"]).problems
    assert "is a volume" in problems[0]


@pytest.mark.parametrize("grid", ["oblique and reversed", "tilted and uneven"])
def test_predict_writes_one_seg_for_a_series(sliced, tmp_path, grid):
    series = scanned(tmp_path / "in/ct", **GRIDS[grid])
    series.seg(series.folder / "old.dcm", organs())
    for inputs, out in ((series.folder, tmp_path / "a"), (tmp_path / "in", tmp_path / "b")):
        assert main(["predict", str(sliced[0] / "model"), str(inputs), "--out", str(out)]) == 0
        assert [path.name for path in out.iterdir()] == ["ct.seg.dcm"]
    image = read_scan(series.folder, 3)
    mask = read_mask(out / "ct.seg.dcm", image.geometry)
    assert [segment.name for segment in mask.segments] == ["liver", "tumour"]
    assert np.array_equal(flattened(mask), load_model(sliced[0] / "model").predict(series.folder))
    assert (flattened(mask) == image.array[0] // 100).mean() > 0.97


def test_captures_can_be_asked_for_and_radiographs_get_a_seg_each(sliced, tmp_path):
    model = load_model(sliced[0] / "model")
    written = model.predict_files([sliced[0] / "ct0"], tmp_path / "a", dicom="capture")
    assert [pydicom.dcmread(path).Modality for path in written] == ["OT"] * 9
    for name in ("x.dcm", "y.dcm"):
        dicom(tmp_path / "films" / name, organs()[..., 3], SOPClassUID="1.2.840.10008.5.1.4.1.1.1")
    save(tmp_path / "films/z.png", organs()[..., 3])
    written = model.predict_files([tmp_path / "films"], tmp_path / "b")
    assert [path.name for path in written] == ["x.seg.dcm", "y.seg.dcm", "z.png"]
