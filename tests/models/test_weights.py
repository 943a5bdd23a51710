"""Pretrained backbones compute what their libraries compute, and bad weights are refused."""

import json
import shutil
import sys
from copy import deepcopy

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from secure_fl.errors import ConfigError
from secure_fl.export.model_files import read_network, write_model
from secure_fl.models.build import build_network
from secure_fl.models.resnet import _resnet
from secure_fl.training.parameters import Parameters
from tests.models.studies import TINY_MONAI, images, save_monai, save_transformer, study


@pytest.mark.parametrize("adapter", ["bottleneck", "sam_med2d", "med_sa", "lora"])
@pytest.mark.parametrize("backbone", ["dinov2", "sam"])
def test_an_untrained_adapted_encoder_equals_the_librarys(backbone, adapter, tmp_path):
    reference = save_transformer(backbone, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false}')
    model = {"backbone": backbone, "weights": str(tmp_path), "adapter": adapter}
    config = study(model, image_size=(32, 32))
    network = build_network(config)

    expected = reference(images(config)).last_hidden_state
    if backbone == "dinov2":
        expected = expected[:, 1:].transpose(1, 2).reshape(2, 16, 4, 4)
    found = network.adapt(network.encode(images(config))[0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(16, 12), (8, 8, 4)])
@pytest.mark.parametrize("backbone", ["unet", "segresnet"])
def test_a_monai_network_from_a_file_starts_as_itself(backbone, size, tmp_path):
    reference = save_monai(backbone, tmp_path / "w.safetensors", dims=len(size))
    model = {"backbone": backbone, "weights": str(tmp_path / "w.safetensors")}
    config = study({**model, "arguments": TINY_MONAI[backbone]}, image_size=size)
    found = build_network(config).train()(images(config))
    torch.testing.assert_close(found, reference(images(config)), atol=1e-4, rtol=1e-4)


def test_a_monai_network_trained_for_other_classes_gets_a_new_head(tmp_path):
    save_monai("unet", tmp_path / "model.safetensors", out_channels=7)
    model = {"backbone": "unet", "weights": str(tmp_path), "arguments": TINY_MONAI["unet"]}
    with pytest.raises(ConfigError, match=r"does not fit the model: .* is \[.*7.*model.arguments"):
        build_network(study(model))
    config = study({**model, "arguments": {**TINY_MONAI["unet"], "out_channels": 7}})
    assert build_network(config)(images(config)).shape == (2, 3, 24, 20)


def test_resnet18_loads_from_a_folder_whatever_its_classifier(tmp_path):
    state = _resnet().state_dict() | {"fc.weight": torch.zeros(5, 512), "fc.bias": torch.zeros(5)}
    save_file(state, tmp_path / "model.safetensors")
    network = build_network(study({"backbone": "resnet18", "weights": str(tmp_path)}))
    assert torch.equal(network.stages[0][0].weight, state["conv1.weight"])


def _drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["layernorm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _amend(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_drop_a_tensor, "layernorm.weight is missing"),
        (lambda folder: _amend(folder, hidden_act="mine"), "`hidden_act` cannot be used"),
        (
            lambda folder: _amend(folder, hidden_size=32),
            r"cls_token is \[1, 1, 16\], not \[1, 1, 32\]",
        ),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
            "not a safetensors file",
        ),
        (lambda folder: (folder / "config.json").write_text("{"), "not a JSON object"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: save_transformer("sam", folder), "is a sam_vision_model model"),
    ],
)
def test_a_spoilt_folder_is_refused_not_left_random(spoil, cause, tmp_path):
    save_transformer("dinov2", tmp_path)
    spoil(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        build_network(study({"backbone": "dinov2", "weights": str(tmp_path)}))


@pytest.mark.parametrize("backbone", ["dinov2", "sam"])
def test_names_are_those_of_the_published_file_whatever_is_installed(
    backbone, monkeypatch, tmp_path
):
    save_transformer(backbone, tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    network = build_network(study({"backbone": backbone, "weights": str(tmp_path)}))
    assert (
        network.trunk.model.state_dict().keys() == load_file(tmp_path / "model.safetensors").keys()
    )


@pytest.mark.parametrize("swiglu", [False, True])
def test_a_dinov2_exported_under_the_librarys_own_names_loads_and_starts_a_study(swiglu, tmp_path):
    reference = save_transformer("dinov2", tmp_path, use_swiglu_ffn=swiglu)
    config = study({"backbone": "dinov2", "weights": str(tmp_path)}, image_size=(24, 16))
    network, folder = build_network(config).eval(), tmp_path / "model"
    expected = reference(network.trunk.normalise(images(config))).last_hidden_state[:, 1:]
    found = network.adapt(network.encode(images(config))[0]).flatten(2).mT
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    earlier = deepcopy(network)
    earlier.trunk.model = reference
    folder.mkdir()
    description = write_model(earlier, config, folder, config.sites[0])
    start = {"backbone": "dinov2", "weights": str(folder), "decoder": "pyramid"}
    again = study(start, image_size=(24, 16))
    for loaded in (read_network(folder, description), build_network(again).eval()):
        assert torch.equal(loaded(images(config)), network(images(config)))


@pytest.mark.parametrize(
    ("weights", "cause", "requests"),
    [
        ("nobody/no-model", "could not be fetched.*by hand", 1),
        ("weights/mine.safetensors", "does not exist", 0),
        ("/absent/folder", "does not exist", 0),
    ],
)
def test_only_a_hub_name_is_asked_of_the_hub(weights, cause, requests, monkeypatch):
    asked = []

    def offline(*arguments, revision):
        asked.append(arguments)
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(ConfigError, match=cause):
        build_network(study({"backbone": "resnet18", "weights": weights}))
    assert len(asked) == requests


def test_cut_download_of_a_pinned_revision_says_how_to_bring_it_by_hand(monkeypatch):
    class RemoteProtocolError(Exception):
        """Like the HTTP client's own, it is no OSError."""

    def cut(repository, name, revision):
        assert (repository, revision) == ("nobody/no-model", "0123abc")
        raise RemoteProtocolError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cut)
    remedy = "RemoteProtocolError.*hf download nobody/no-model --revision 0123abc"
    with pytest.raises(ConfigError, match=remedy):
        build_network(study({"backbone": "resnet18", "weights": "nobody/no-model@0123abc"}))


def test_sites_compare_the_content_of_weights_and_preprocessing_but_not_their_place(tmp_path):
    def digest(name, preprocessing):
        shutil.copytree(tmp_path / "saved", tmp_path / name)
        (tmp_path / name / "preprocessor_config.json").write_text(preprocessing)
        config = study({"backbone": "dinov2", "weights": str(tmp_path / name)})
        return Parameters(build_network(config)).initial_digest

    save_transformer("dinov2", tmp_path / "saved")
    usual = digest("north", '{"image_mean": [0.5]}')
    assert digest("south", '{"image_mean":[0.5]}') == usual != digest("east", '{"image_mean": [0]}')
