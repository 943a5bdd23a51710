"""Exporting a model, and predicting with it."""

import csv
import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import monai
import nibabel
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

from secure_fl.cli.main import main
from secure_fl.config.exported import read_exported
from secure_fl.data.formats.files import read_scan
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError, DataError, InputError
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.export.predict import load_model
from secure_fl.jobs.finish import export_tested
from secure_fl.models.build import build_network
from secure_fl.tasks.table import task_of
from tests.data.files import LPS, manifest, paired, save, scene, series, study


def trained(config, folder, steps=40):
    """Fit a tiny network, and export it into `folder`."""
    network, data = build_network(config), load_site(config, config.sites[0])
    corners = (
        [slice(size) for size in config.image_size],
        [slice(-n, None) for n in config.image_size],
    )
    crops = [(sample, corner) for sample in data.train.samples for corner in corners]
    images = torch.tensor(np.stack([s.image[:, *corner] for s, corner in crops]))
    labels = torch.tensor(np.stack([s.label[*corner[: s.label.ndim]] for s, corner in crops]))
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(steps):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels.long()).backward()
        optimiser.step()
    export_tested(network, config, config.sites[0], data, folder)
    return network, data


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A site of 60 x 90 pictures under a simulated shift."""
    folder = tmp_path_factory.mktemp("flat")
    rows = [(n, f"secret-{n}", ("test", "val", "train")[min(n // 3, 2)]) for n in range(12)]
    config = study(manifest(paired(folder, 12, (60, 90)), rows), {"shift": "invert"})
    return folder, config, *trained(config, folder)


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """A site that trains on patches, at another spacing than its files have."""
    folder = paired(tmp_path_factory.mktemp("volumes"), 4, (37, 51, 9), ".nii.gz")
    preprocessing = {"fit": "patches", "spacing": [1.4, 1.8, 3]}
    trained(study(folder, image_size=[16, 16, 12], preprocessing=preprocessing), folder, 60)
    return folder


def test_a_new_process_without_ray_or_tenseal_reproduces_the_reported_dice(flat, tmp_path):
    folder, names = flat[0], [f"c{n}.png" for n in range(3)]
    moved = shutil.copytree(folder / "model", tmp_path / "elsewhere")
    code = (
        "import sys; sys.modules.update(ray=None, tenseal=None, opacus=None); import secure_fl; "
        "secure_fl.load_model; from secure_fl.cli.main import main; sys.exit(main())"
    )
    images = [folder / "images" / name for name in names]
    command = [sys.executable, "-c", code, "predict", moved, *images, "--out", tmp_path / "out"]
    subprocess.run(command, check=True, capture_output=True)
    masks = [np.asarray(Image.open(tmp_path / "out" / name)) for name in names]
    assert {(mask.shape, str(mask.dtype), mask.max()) for mask in masks} == {((60, 90), "uint8", 1)}
    scores = [dice(mask, scene(n, (60, 90))[1]) for n, mask in enumerate(masks)]
    reported = json.loads((folder / "evaluation.json").read_text())["summary"]["dice"]
    assert 0.8 < reported == pytest.approx(np.mean(scores), abs=1e-3)


def test_an_anisotropic_lps_volume_comes_back_in_its_own_geometry(volumes, tmp_path):
    (patient,) = (report := json.loads((volumes / "evaluation.json").read_text()))["patients"]
    source = volumes / patient["images"][0]
    (written,) = load_model(volumes / "model").predict_files([source], tmp_path)
    result, truth = nibabel.load(written), nibabel.load(volumes / "labels" / source.name)
    assert (written.name, result.shape, result.get_data_dtype()) == (source.name, (37, 51, 9), "u1")
    assert np.allclose(result.affine, LPS)
    assert nibabel.aff2axcodes(result.affine) == ("L", "P", "S")
    score = dice(np.asarray(result.dataobj), np.asarray(truth.dataobj))
    assert 0.7 < score == pytest.approx(report["summary"]["dice"])
    assert report["summary"]["hd95_unit"] == "mm"


def test_a_dicom_series_gets_a_dicom_series_with_the_same_result(volumes, tmp_path):
    model = load_model(volumes / "model")
    source = series(tmp_path / "scan", scene(0, (37, 51, 9))[0], StudyInstanceUID="1.9")
    (written,) = model.predict_files([source], tmp_path / "out", dicom="capture")
    expected = model.predict(volumes / "images/c0.nii.gz")
    assert np.array_equal(read_scan(written, 3, mask=True).array[0], expected)
    ours, theirs = pydicom.dcmread(written / "IM3"), pydicom.dcmread(source / "IM3")
    assert (ours.ImagePositionPatient, ours.StudyInstanceUID) == (
        theirs.ImagePositionPatient,
        "1.9",
    )
    assert ours.SeriesInstanceUID != theirs.SeriesInstanceUID


def test_monais_own_loader_builds_and_runs_the_bundle(flat, tmp_path):
    folder, model = flat[0], load_model(flat[0] / "model")
    monai.bundle.run(
        config_file=str(folder / "model/configs/inference.json"),
        meta_file=str(folder / "model/configs/metadata.json"),
        bundle_root=str(folder / "model"),
        dataset_dir=str(folder / "images"),
        output_dir=str(tmp_path),
    )
    assert len(list(tmp_path.iterdir())) == 12
    assert np.array_equal(Image.open(tmp_path / "c0.png"), model.predict(folder / "images/c0.png"))
    # It would download a bundle that it did not find, so make sure of the file first.
    assert (folder / "model/models/model.pt").is_file()
    network = monai.bundle.load("model", bundle_dir=folder, workflow_type="inference")
    image = torch.from_numpy(model.preprocess(folder / "images/c0.png"))[None]
    assert torch.allclose(network(image), flat[2].eval()(image), atol=1e-5)


def test_the_model_folder_holds_a_card_and_no_path_or_patient(flat):
    folder = flat[0]
    for path in filter(lambda path: path.is_file(), (folder / "model").rglob("*")):
        assert not any(text in path.read_bytes() for text in (b"secret", b"c0.png", bytes(folder)))
    card = (folder / "model/README.md").read_text()
    report = json.loads((folder / "evaluation.json").read_text())
    assert f"| organ | {report['summary']['dice']:.3f} [" in card
    assert "without differential privacy" in card
    assert "the shift `invert`" in card
    assert "secret" not in json.dumps(report["summary"])
    assert Image.open(folder / "examples.png").width > 1000


def test_a_failed_export_leaves_the_earlier_model_whole(flat, tmp_path, monkeypatch):
    _, config, network, data = flat
    export_tested(network, config, config.sites[0], data, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda *_: open(tmp_path / "no" / "room", "w"))  # noqa: SIM115, PTH123
        with pytest.raises(OSError):
            export_tested(network, config, config.sites[0], data, tmp_path)
    assert load_model(tmp_path / "model").classes == config.classes
    export_tested(network, config, config.sites[0], data, tmp_path)
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "evaluation.json",
        "examples.png",
        "model",
    ]


def test_a_failed_test_leaves_a_model_that_says_so_and_no_earlier_scores(
    flat, tmp_path, monkeypatch, capsys
):
    _, config, network, data = flat
    (tmp_path / "evaluation.json").write_text("of an earlier model")
    monkeypatch.setattr("secure_fl.jobs.finish.evaluate", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        export_tested(network, config, config.sites[0], data, tmp_path)
    assert load_model(tmp_path / "model").classes == config.classes
    assert "has not been tested: its test failed" in (tmp_path / "model/README.md").read_text()
    assert f"exported to {tmp_path / 'model'}, but testing it failed" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_start_from_an_exported_model_tells_a_newer_from_a_damaged_or_foreign_one(tmp_path):
    for text, cause in [('{"version": 99, "written_by": "9"}', "format 99"), ("{", "damaged")]:
        (tmp_path / "model.json").write_text(text)
        with pytest.raises(ConfigError, match=rf"model\.weights: .*{cause}"):
            read_exported(str(tmp_path))
    (tmp_path / "model.json").write_text('{"format": "layers-model"}')
    assert read_exported(str(tmp_path)) is None


def test_a_diverged_model_scores_zero_and_still_reports(flat):
    _, config, _, data = flat
    network = build_network(config)
    torch.nn.init.constant_(next(network.head.parameters()), float("nan"))
    assert (
        json.loads(evaluate(network, task_of(config), data, "val").to_json())["summary"]["dice"]
        == 0
    )


def test_predict_replaces_neither_its_inputs_nor_other_files_unasked(flat, tmp_path):
    model = load_model(flat[0] / "model")
    image = save(tmp_path / "a.png", scene()[0])
    with pytest.raises(InputError, match="would replace its input"):
        model.predict_files([image], tmp_path, overwrite=True)
    earlier = save(tmp_path / "out/a.png", scene()[0])
    with pytest.raises(InputError, match="--overwrite"):
        model.predict_files([image], tmp_path / "out")
    assert earlier.read_bytes() == image.read_bytes()
    assert model.predict_files([image], tmp_path / "out", overwrite=True) == [earlier]
    assert earlier.read_bytes() != image.read_bytes()


def test_inputs_of_one_name_are_kept_apart_and_a_bad_one_stops_no_other(flat, tmp_path):
    model = load_model(flat[0] / "model")
    images = [save(tmp_path / name, scene()[0]) for name in ("x/1.png", "y/1.jpg", "y/bad.png")]
    images[2].write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match=r"1 of 3 images(.|\n)*bad.png: is damaged"):
        model.predict_files(images[::-1], out := tmp_path / "out")
    assert sorted(out.glob("*/*")) == [out / "x/1.png", out / "y/1.png"]
    with pytest.raises(DataError, match="differ only in extension"):
        model.predict_files([images[1], save(tmp_path / "y/1.png", scene()[0])], tmp_path / "new")


def test_files_passed_over_in_a_folder_and_an_unwritable_target_are_named(flat, tmp_path, caplog):
    model, image = load_model(flat[0] / "model"), save(tmp_path / "in/a.png", scene()[0])
    (tmp_path / "in/b.heic").touch()
    assert model.predict_files([tmp_path / "in"], tmp_path / "out") == [tmp_path / "out/a.png"]
    assert "b.heic" in caplog.text
    with pytest.raises(InputError, match="cannot be written"):
        model.predict_files([image], image / "out")


def test_a_model_folder_that_is_wrong_damaged_or_newer_exits_2(flat, tmp_path, capsys):
    def message(folder):
        assert main(["predict", str(folder), "a.png", "--out", str(tmp_path / "out")]) == 2
        return capsys.readouterr().err

    model = shutil.copytree(flat[0] / "model", tmp_path / "model")
    assert f"such as {model}" in message(tmp_path)
    assert "does not exist" in message(model)
    (model / "weights.safetensors").write_bytes(b"cut")
    assert "weights.safetensors: is missing, damaged" in message(model)
    (model / "model.json").write_text('{"version": 1}')
    assert "model.json is damaged" in message(model)
    (model / "model.json").write_text('{"version": 99}')
    assert "newer" in message(model)


def test_a_classifier_writes_the_probabilities_that_were_evaluated(tmp_path):
    for number in range(12):
        image = scene(number)[0]
        save(
            tmp_path / "data" / "ab"[number % 2] / f"{number}.png",
            image[::-1] if number % 2 else image,
        )
    trained(study(tmp_path / "data", task="classification", classes=["a", "b"]), tmp_path, 3)
    load_model(tmp_path / "model").predict_files([tmp_path / "data"], out := tmp_path / "out")
    with (out / "predictions.csv").open() as file:
        table = {row["image"]: row for row in csv.DictReader(file)}
    assert len(table) == 12
    for image in json.loads((tmp_path / "evaluation.json").read_text())["images"]:
        result = json.loads((out / image["image"]).with_suffix(".json").read_text())
        row = table[str(tmp_path / "data" / image["image"])]
        assert list(result["probabilities"].values()) == pytest.approx(
            image["probabilities"], abs=1e-5
        )
        assert row["class"] == result["class"] == "ab"[np.argmax(image["probabilities"])]


def test_a_model_trained_on_a_file_for_each_channel_takes_them_so(tmp_path):
    for number in range(3):
        image, mask = scene(number)
        save(tmp_path / f"labels/c{number}.png", mask)
        for channel in range(2):
            save(tmp_path / f"images/c{number}_000{channel}.png", image // (1 + channel))
    trained(study(tmp_path, channels=2), tmp_path, 0)
    model = load_model(tmp_path / "model")
    written = model.predict_files([tmp_path / "images"], tmp_path / "out")
    assert [path.name for path in written] == ["c0.png", "c1.png", "c2.png"]
    with pytest.raises(DataError, match="takes 2 files an image"):
        model.predict_files(sorted((tmp_path / "images").iterdir())[1:3], tmp_path / "other")
