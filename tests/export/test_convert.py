"""Models that leave: in ONNX, and as MONAI bundles that need no secure-fl."""

import ast
import json
import shutil
import stat
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest.mock import Mock

import monai
import nibabel
import numpy as np
import onnx
import pydicom
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.history import USUAL_WEIGHTS, History
from secure_fl.errors import InputError
from secure_fl.export import carried, in_house_card, licence
from secure_fl.export.bundle import write_bundle
from secure_fl.export.model_files import write_model
from secure_fl.export.onnx_predict import OnnxModel
from secure_fl.models.blend import Blend
from secure_fl.models.build import build_network
from secure_fl.models.probe_decoder import DecodedProbe
from secure_fl.models.resnet import _resnet
from tests.data.files import save, scene, series
from tests.models.studies import images, perturbed, study, tiny_models

CHECKOUT = Path(__file__).parents[2]
UNET = {"backbone": "dynunet", "width": 2}
VOLUME = (21, 26, 7)
PATCHES = {"fit": "patches", "spacing": [1.1, 1.3]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save_file(_resnet().state_dict(), folder / "resnet.safetensors")
    tiny = tiny_models(folder)
    return tiny | {
        "resnet18": {"weights": str(folder / "resnet.safetensors")},
        "probe": {"backbone": "probe", "weights": tiny["dinov2"]["weights"]},
        "dynunet": UNET,
    }


def exported(folder, config, network=None):
    """Write a random model. Its outputs are centred, or one class might win everywhere."""
    network = (network or perturbed(build_network(config))).eval()
    bias = getattr(network.head, "bias", None)
    if bias is not None and config.outputs.per_pixel and len(bias) == len(config.outputs):
        with torch.no_grad():
            gain = 4 if config.model.backbone == "probe" else 1
            bias -= network(images(config)).transpose(0, 1).flatten(1).mean(1) / gain
    folder.mkdir()
    write_bundle(network, write_model(network, config, folder, config.sites[0]), folder)
    (folder / "README.md").write_text("# Model card\n\nEpsilon is 3.\n")
    return folder


def both(folder, config, network=None):
    source = exported(folder / "model", config, network)
    out = secure_fl.export_model(source, out=folder / "onnx")
    return secure_fl.load_model(source, "cpu"), OnnxModel(out)


def scan_for(folder, shape):
    return save(folder / ("scan.png" if len(shape) == 2 else "scan.nii.gz"), scene(0, shape)[0])


def without(modules, code, *arguments):
    start = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); "
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


BACKBONES = ("resnet18", "unet", "segresnet-file", "dinov2-lora", "sam-med2d", "h_sam", "probe")
MASKS = [(name, {}, (30, 41)) for name in BACKBONES]
MASKS += [
    ("probe", {"image_size": (18, 26, 6)}, VOLUME),
    ("segresnet", {"image_size": (10, 8, 6)}, VOLUME),
    ("dynunet", {"regions": {"whole": ["b", "c"], "core": ["c"]}}, (30, 41)),
    ("dynunet", {"image_size": (12, 40), "preprocessing": PATCHES | {"neighbours": True}}, VOLUME),
    (
        "dynunet",
        {"image_size": (10, 12, 9), "preprocessing": {"fit": "patches", "intensity": "zscore"}},
        VOLUME,
    ),
]


@pytest.mark.parametrize(("name", "settings", "shape"), MASKS)
def test_onnx_runtime_gives_the_mask_of_predict(models, tmp_path, name, settings, shape):
    ours, theirs = both(tmp_path, study(models[name], **settings))
    scan = scan_for(tmp_path, shape)
    expected = ours.predict(scan)
    assert np.bincount(expected.ravel()).max() < 0.99 * expected.size
    assert np.mean(theirs.predict(scan) == expected) >= 0.999


@pytest.mark.parametrize(("name", "task"), [("probe", "classification"), ("unet", "multilabel")])
def test_onnx_runtime_gives_the_classes_of_predict(models, tmp_path, name, task):
    pair, scan = both(tmp_path, study(models[name], task=task)), scan_for(tmp_path, (30, 41))
    ours, theirs = (
        json.loads(model.predict_files([scan], tmp_path / str(index))[0].read_text())
        for index, model in enumerate(pair)
    )
    assert theirs.pop("probabilities") == pytest.approx(ours.pop("probabilities"), abs=1e-4)
    assert theirs == ours


def test_the_stated_steps_give_the_networks_input_and_the_mask(tmp_path):
    settings = {"channels": 1, "preprocessing": {"window": [20, 200]}}
    ours, theirs = both(tmp_path, study(UNET, **settings))
    manual, scan = (tmp_path / "onnx/README.md").read_text(), scan_for(tmp_path, (24, 20))
    for text in ("batch x 1 x 24 x 20", "They are 20 and 200.", "softmax", "0 a, 1 b, 2 c"):
        assert text in manual
    image = np.clip((np.float32(Image.open(scan)) - 20) / 180, 0, 1)
    (logits,) = theirs.session.run(["logits"], {"image": image[None, None]})
    assert np.array_equal(logits[0].argmax(0), ours.predict(scan))
    assert theirs.session.get_outputs()[0].shape == ["batch", 3, 24, 20]


def test_both_forms_read_dicom_and_nifti_without_secure_fl(tmp_path):
    ours, _ = both(tmp_path, study(UNET, preprocessing=PATCHES))
    scans = tmp_path / "scans"
    scan_for(scans, VOLUME)
    series(scans / "series", scene(1, VOLUME)[0], StudyInstanceUID="1.9")
    expected = ours.predict_files([scans], tmp_path / "expected")
    script = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = (tmp_path / "onnx/predict.py", scans, "--out", tmp_path / "by-onnx")
    without(["secure_fl", "torch", "monai", "onnx"], script, *command)
    bundle = (
        "from monai import bundle; top = sys.argv[1]; root = top + '/model'; "
        "bundle.load('model', bundle_dir=top, workflow_type='inference', "
        "args_file={'bundle_root': root}).eval(); "
        "bundle.run(config_file=root + '/configs/inference.json', bundle_root=root, "
        "dataset_dir=top + '/scans', output_dir=top + '/by-bundle')"
    )
    without(["secure_fl", "ray", "tenseal", "opacus", "transformers"], bundle, tmp_path)

    def mask(path):
        return (
            pydicom.dcmread(path).pixel_array
            if path.suffix == ".dcm"
            else nibabel.load(path).dataobj
        )

    assert {path.suffix for path in expected} == {".gz", ".dcm"}
    for path in expected:
        for folder in ("by-onnx", "by-bundle"):
            found = tmp_path / folder / path.relative_to(tmp_path / "expected")
            assert np.mean(np.asarray(mask(found)) == np.asarray(mask(path))) >= 0.999


@pytest.mark.parametrize("entry", [carried.WITH_TORCH, carried.WITH_ONNX_RUNTIME])
def test_the_carried_code_imports_only_itself_and_the_libraries_that_it_lists(entry):
    files, imported = carried.sources(entry), set()
    for node in (node for text in files.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Import):
            imported |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    own = {name for name in imported if name.startswith("secure_fl")}
    assert own <= {p.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for p in files}
    others = {name.partition(".")[0] for name in imported - own} - sys.stdlib_module_names
    assert {carried._DISTRIBUTIONS[name] for name in others} == set(carried.libraries(entry))
    assert ("torch" in others) == (entry == carried.WITH_TORCH)
    assert not [path for path in files if path.split("/")[1] in ("crypto", "gate", "network")]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_model_of_an_earlier_release_leaves_in_both_forms(tmp_path, release):
    with tarfile.open(CHECKOUT / f"tests/releases/{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    source, scan = tmp_path / "run/sites/site-a/model", scan_for(tmp_path, (30, 41))
    ours = secure_fl.load_model(source)
    for form in ("onnx", "bundle"):
        assert main(["export", str(source), "--format", form, "--out", str(tmp_path / form)]) == 0
        assert "MIT License" in (tmp_path / form / "LICENSE").read_text()
    theirs = OnnxModel(tmp_path / "onnx")
    assert np.array_equal(theirs.preprocess(scan), ours.preprocess(scan))
    assert np.array_equal(theirs.predict(scan), ours.predict(scan))
    card = (tmp_path / "onnx/MODEL_CARD.md").read_text()
    assert card.startswith((source / "README.md").read_text()) and "recorded no history" in card
    for root in (source, tmp_path / "bundle"):
        monai.bundle.run(
            config_file=str(root / "configs/inference.json"),
            bundle_root=str(root),
            dataset_dir=str(scan),
            output_dir=str(tmp_path / "from" / root.name),
        )
        found = Image.open(tmp_path / "from" / root.name / scan.name)
        assert np.array_equal(found, ours.predict(scan))


@pytest.mark.parametrize(("size", "shape"), [((24, 20), (30, 41)), ((18, 26, 6), VOLUME)])
def test_onnx_runtime_gives_the_mask_of_a_probe_with_its_decoder(models, tmp_path, size, shape):
    config = study(models["probe"], image_size=size)
    network = perturbed(DecodedProbe(build_network(config), config.outputs)).eval()
    with torch.no_grad():
        logits = network(images(config)).transpose(0, 1).flatten(1)
        network.head.bias -= 2 * logits.mean(1)
    ours, theirs = both(tmp_path, config, network)
    expected = ours.predict(scan := scan_for(tmp_path, shape))
    assert np.bincount(expected.ravel()).max() < 0.99 * expected.size
    assert np.mean(theirs.predict(scan) == expected) >= 0.999


def test_an_in_house_blend_keeps_its_warning_everywhere(models, tmp_path, caplog, monkeypatch):
    config, private = study(UNET), study(models["probe"])
    network = Blend(*(perturbed(build_network(c)) for c in (config, private)), private.model, 0.5)
    network.history = History(origin="public", studies=())
    source = exported(tmp_path / "in-house", config, network)
    monkeypatch.setattr(in_house_card, "results_section", Mock(return_value=""))
    description = secure_fl.load_model(source)._description
    card = in_house_card.in_house_card(description, 0.5, False, None, True, None)
    (source / "README.md").write_text(card)
    warning = "It must not leave the site"
    for form in ("onnx", "bundle"):
        caplog.clear()
        out = secure_fl.export_model(source, out=tmp_path / form, format=form)
        assert warning in caplog.text and warning in (out / "README.md").read_text()[:200]
        assert stat.S_IMODE(out.stat().st_mode) == 0o700
        assert "facebook/dinov2-small" in (out / "LICENSE").read_text()
    alone = {
        each.key: each.value for each in onnx.load(tmp_path / "onnx/model.onnx").metadata_props
    }
    assert alone["model_card"].startswith(card) and "Apache License" in alone["license"]


def test_the_licence_names_the_pretrained_weights_or_says_that_it_is_unknown(models, tmp_path):
    def text(name, model):
        return (exported(tmp_path / name, study(model)) / "LICENSE").read_text()

    scratch = text("scratch", UNET)
    assert (CHECKOUT / "LICENSE").read_text() in scratch and "Apache" not in scratch
    unknown = text("unknown", models["dinov2"])
    assert "secure-fl does not know it" in unknown and "Apache" not in unknown
    assert str(Path(models["dinov2"]["weights"]).parent) not in unknown
    weights = shutil.copytree(models["dinov2"]["weights"], tmp_path / "weights")
    (weights / "LICENSE.txt").write_text("For teaching only.\n")
    first = text("first", models["dinov2"] | {"weights": str(weights)})
    second = text(
        "second", models["dinov2"] | {"weights": str(tmp_path / "first"), "decoder": "pyramid"}
    )
    assert first.endswith("For teaching only.\n") and second == first
    description = secure_fl.load_model(tmp_path / "scratch")._description
    for backbone, name in USUAL_WEIGHTS.items():
        usual = description.model_copy(update={"model": study({"backbone": backbone}).model})
        assert name in (known := licence.licence_text(usual)) and "END OF TERMS" in known


CODE = """
import torch

class Plain(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

class Branching(Plain):
    def forward(self, x):
        return super().forward(-x if x.max() > 2 else x)

class Spectral(Plain):
    def forward(self, x):
        return super().forward(torch.fft.fft2(x).abs())

class Counting(Plain):
    def forward(self, x):
        return super().forward(torch.stack(list(x)))

class Different(Plain):
    def forward(self, x):
        return super().forward(x + float(torch.onnx.is_in_onnx_export()))
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "leaving_nets.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name: exported(tmp_path / "model", study({"backbone": f"leaving_nets:{name}"}))
    sys.modules.pop("leaving_nets", None)


def test_own_code_needs_trust_to_be_exported_and_none_afterwards(own, tmp_path, capsys):
    command = ["export", str(own("Plain")), "--out", str(tmp_path / "out")]
    del sys.modules["leaving_nets"]
    assert main(command) == 2 and "--trust-code" in capsys.readouterr().err
    assert "leaving_nets" not in sys.modules and not (tmp_path / "out").exists()
    assert main([*command, "--trust-code"]) == 0
    del sys.modules["leaving_nets"]
    assert OnnxModel(tmp_path / "out").predict(scan_for(tmp_path, (30, 41))).shape == (30, 41)
    assert "leaving_nets" not in sys.modules


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Branching", "reads an image's values"),
        ("Spectral", "fft"),
        ("Counting", "cannot convert|only one number"),
        ("Different", "logits differ"),
    ],
)
def test_a_network_that_onnx_would_change_is_refused(own, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        secure_fl.export_model(own(name), out=tmp_path / "out", trust_code=True)
    assert not (tmp_path / "out").exists()


def test_bad_input_is_refused_and_replaces_nothing(tmp_path):
    both(tmp_path, study(UNET))
    source, out = tmp_path / "model", tmp_path / "onnx"
    for options, cause in [
        ({"out": out}, "is not an empty folder"),
        ({"out": source / "onnx"}, "within the model's own folder"),
        ({"out": tmp_path / "new", "format": "tflite"}, "is not known"),
    ]:
        with pytest.raises(InputError, match=cause):
            secure_fl.export_model(source, **options)
    (source / "README.md").unlink()
    with pytest.raises(InputError, match="without its card"):
        secure_fl.export_model(source, out=tmp_path / "new")
    fields = json.loads((out / "preparation.json").read_text())
    (out / "preparation.json").write_text(json.dumps(fields | {"weights_sha256": "0" * 64}))
    with pytest.raises(InputError, match="belongs to another"):
        OnnxModel(out)
