"""The user's own model works, or is refused before anything trains."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from secure_fl.errors import ConfigError
from secure_fl.models.build import build_network, restore_network
from tests.models import own
from tests.models.studies import images, study

CONVOLUTIONAL = {"backbone": "tests.models.own:with_batch_norm"}


def tokens(quirk=None, model=(), **settings):
    named = {"backbone": "tests.models.own:Tokens", "arguments": {"quirk": quirk}, **dict(model)}
    return study(named, task="classification", **settings)


def layers(parameters):
    return {name.split(".")[1] for name in parameters}


def test_a_module_in_the_working_folder_is_found(tmp_path, monkeypatch):
    (tmp_path / "clinic_model.py").write_text(
        "import torch\ndef build(num_classes):\n    return torch.nn.Conv2d(3, num_classes, 1)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    config = study({"backbone": "clinic_model:build"})
    assert build_network(config)(images(config)).shape == (2, 3, 24, 20)


def test_a_monai_class_needs_no_factory():
    arguments = {"channels": [2, 4], "strides": [2]}
    network = build_network(study({"backbone": "monai.networks.nets:UNet", "arguments": arguments}))
    assert isinstance(network.head, torch.nn.ConvTranspose2d)


def test_the_head_is_the_layer_used_last_not_the_one_declared_last():
    network = build_network(tokens())
    assert network.head is network.module.classify


def test_patterns_divide_the_parameters():
    model = {**CONVOLUTIONAL, "frozen": "stem", "local": ["norm.*"], "shared": ["b*", "norm"]}
    network = build_network(study(model))
    assert layers(network.trainable()) == {"body", "norm", "last"}
    assert layers(network.shared()) == {"body"}


def test_a_frozen_start_is_cached_and_the_cache_is_never_written():
    config = study({**CONVOLUTIONAL, "frozen": "stem"})
    network = build_network(config).eval()
    features = network.encode(images(config))
    kept = features[0].clone()

    torch.testing.assert_close(network.decode(features), network.module(images(config)))
    assert kept.shape[1] == 4
    assert torch.equal(features[0], kept)


def test_weights_may_leave_out_only_what_is_trained(tmp_path):
    state = own.with_batch_norm(3, 3).state_dict()
    path = tmp_path / "w.safetensors"
    save_file({name: t for name, t in state.items() if not name.startswith("last")}, path)
    model = {**CONVOLUTIONAL, "weights": str(path)}

    network = build_network(study({**model, "frozen": "stem"}))

    assert torch.equal(network.module.stem.weight, state["stem.weight"])
    with pytest.raises(ConfigError, match=r"last\.weight is missing"):
        build_network(study({**model, "frozen": "last"}))


def test_a_restored_model_keeps_its_batch_statistics():
    config = study(CONVOLUTIONAL)
    network = build_network(config)
    network.train()(images(config))
    restored = restore_network(config, {}, network.state_dict())
    assert torch.equal(restored(images(config)), network.eval()(images(config)))


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        ("softmax", "returns probabilities"),
        ("pair", "returns a tuple"),
        ("squeeze", r"returns the shape \[3\]"),
        ("crash", r"fails on a batch of shape \[1, 3, 24, 20\]"),
    ],
)
def test_an_output_that_is_not_logits_is_refused(quirk, cause):
    with pytest.raises(ConfigError, match=cause):
        build_network(tokens(quirk))


@pytest.mark.parametrize(
    ("quirk", "cause", "remedy"),
    [
        ("wide", "model.head: .*embed, classify", {"model": {"head": "classify"}}),
        ("twice", "classify is used more than once", {"screening": "none"}),
    ],
)
def test_what_screening_cannot_use_is_refused_and_the_remedy_works(quirk, cause, remedy):
    with pytest.raises(ConfigError, match=cause):
        build_network(tokens(quirk))
    config = tokens(quirk, **remedy)
    assert build_network(config)(images(config)).shape == (2, 3)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"local": "nrom"}, "'nrom' matches no parameter.*norm.weight"),
        ({"frozen": "*"}, "every parameter is frozen"),
        ({"shared": []}, "nothing to merge"),
        ({"shared": "norm"}, "shares none"),
        ({"head": "norm"}, "'norm' is not a linear or convolutional layer"),
        ({"arguments": {"depth": 2}}, "raised TypeError.*depth"),
        ({"backbone": "tests.models.own:not_a_model"}, "returned a str"),
        ({"backbone": "tests.models.own:absent"}, "cannot be imported.*absent"),
        ({"backbone": "tests.models.absent:build"}, "cannot be imported"),
    ],
)
def test_a_mistake_names_its_cause(model, cause):
    with pytest.raises(ConfigError, match=cause):
        build_network(study(CONVOLUTIONAL | model))


@pytest.mark.parametrize("name", ["os:getcwd", "json:dumps", "pathlib:Path", "numpy:ones"])
def test_a_library_function_that_builds_no_model_is_never_called(name):
    with pytest.raises(ConfigError, match="not known to build a model"):
        build_network(study({"backbone": name}))
