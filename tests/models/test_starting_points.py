"""MONAI's larger networks, torch checkpoints and bundles as the model that a study starts from."""

import json
import shutil
from argparse import Namespace

import monai
import numpy as np
import pytest
import torch

import secure_fl
from secure_fl.errors import ConfigError
from secure_fl.merge.units import find_units
from secure_fl.models.build import build_network
from secure_fl.tasks.table import task_of
from tests.models.studies import images, study
from tests.studies import tiny_study

UNET = {"channels": [4, 8], "strides": [2], "num_res_units": 1}
DEEP = {
    "DynUNet": {
        "kernel_size": [3] * 3,
        "strides": [1, 2, 2],
        "upsample_kernel_size": [2, 2],
        "filters": [4, 4, 4],
        "deep_supervision": True,
    },
    "SegResNetDS": {"init_filters": 4, "blocks_down": [1, 1, 1], "dsdepth": 2, "norm": "instance"},
}


def nets(name, arguments, **model):
    return {"backbone": f"monai.networks.nets:{name}", "arguments": arguments, **model}


def unet(classes=3):
    return monai.networks.nets.UNet(2, 3, classes, **UNET).eval()


def started_from(path, **model):
    return build_network(study(nets("UNet", UNET, weights=str(path), **model))).eval()


@pytest.mark.parametrize("name", DEEP)
def test_deep_supervision_trains_every_head_under_dp_and_predicts_with_one(name, tmp_path):
    config = tiny_study(model=nets(name, DEEP[name]), rounds=1, dp={"epsilon": 8, "steps": 1})
    start = build_network(config)
    assert start(images(config)).shape == (2, 2, 2, 16, 16)
    secure_fl.simulate(config, out=tmp_path, progress=False)
    trained = secure_fl.load_model(tmp_path / "sites/site-a/model").network
    assert trained(images(config)).shape == (2, 2, 16, 16)

    task = task_of(config)
    task.loss(start(images(config, 3)), task.random_labels(torch.Generator())).backward()
    heads = [p for n, p in start.named_parameters() if "head" in n or "output_block" in n]
    assert len(heads) == 4
    assert all(p.grad.any() for p in heads)


def test_swin_unetr_merges_under_fca_with_its_attention_averaged_plainly(tmp_path):
    arguments = {"feature_size": 12, "depths": [1] * 4, "num_heads": [1] * 4}
    model = nets("SwinUNETR", arguments)
    config = tiny_study(
        model=model, image_size=[64, 64], rounds=1, training={"steps": 1}, patients=4
    )
    network = build_network(config)
    layers = [layer.name for layer in find_units(network, network.shared()).layers]
    assert any("decoder" in name for name in layers)
    assert not any("layers1.0.blocks.0.attn" in name for name in layers)

    summary = secure_fl.simulate(config, out=tmp_path, progress=False)
    assert [site.rounds for site in summary.sites.values()] == [1, 1, 1]
    (problem,) = secure_fl.check(
        tiny_study(1, model=model, image_size=[64, 64], dp={"epsilon": 8})
    ).problems
    assert "cannot be trained with `dp`" in problem


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "epoch": 3,
            "best": np.float64(0.9),
            "state_dict": prefixed(state, "module."),
        },
        lambda state: {"state_dict": prefixed(state, "model.") | {"loss.weight": torch.ones(3)}},
        lambda state: {"run": {"weights": prefixed(state, "_orig_mod.")}, "step": torch.tensor(1)},
        lambda state: {"ema": {k: -v for k, v in state.items()}, "model": state},
        lambda state: {"net": state, "optimiser": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    ],
)
def test_a_checkpoint_loads_however_it_is_nested(wrap, tmp_path):
    saved, batch = unet(), torch.rand(1, 3, 24, 20)
    torch.save(wrap(saved.state_dict()), tmp_path / "best.pth")
    assert torch.equal(started_from(tmp_path / "best.pth")(batch), saved(batch))


def test_other_classes_get_a_new_head_and_keep_the_rest(tmp_path):
    state = unet(5).state_dict()
    torch.save(state, tmp_path / "five.pt")
    loaded = started_from(tmp_path / "five.pt").module.state_dict()
    kept = [name for name in state if state[name].shape == loaded[name].shape]
    assert len(state) > len(kept) > len(state) / 2
    assert all(torch.equal(state[name], loaded[name]) for name in kept)
    with pytest.raises(ConfigError, match=r"is \[12, 5, 3, 3\], not \[12, 3, 3, 3\]"):
        started_from(tmp_path / "five.pt", frozen="model.2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda state: unet(), "never loaded"),
        (lambda state: {"model": state, "args": Namespace(rate=1)}, "never loaded"),
        (lambda state: {"student": state, "teacher": state}, "several sets.*student, teacher"),
        (lambda state: prefixed(state, "a.") | prefixed(state, "b."), "is not in the model"),
        (lambda state: {"epoch": 3}, "holds no weights"),
        (lambda state: monai.networks.nets.UNet(2, 1, 3, **UNET).state_dict(), "does not fit"),
    ],
)
def test_a_checkpoint_that_is_unsafe_or_unclear_is_refused(content, cause, tmp_path):
    torch.save(content(unet().state_dict()), tmp_path / "w.pt")
    with pytest.raises(ConfigError, match=cause):
        started_from(tmp_path / "w.pt")


def bundle(folder, network=(), classes=3):
    saved = unet(classes)
    for name in ("configs", "models"):
        (folder / name).mkdir(parents=True)
    definition = {"_target_": "UNet", "spatial_dims": 2, "in_channels": 3, **UNET}
    definition |= {"out_channels": "$len(@labels)", "channels": "@sizes#channels", **dict(network)}
    content = {
        "imports": ["$import no_such_module"],
        "sizes": {"channels": ["@width", 8]},
        "width": 4,
        "loop": "@loop",
        "network_def": definition,
    }
    (folder / "configs/inference.json").write_text(json.dumps(content))
    torch.save({"model": saved.state_dict()}, folder / "models/model.pt")
    return {"backbone": "bundle", "weights": str(folder)}, saved


def test_a_study_starts_as_the_bundles_network(tmp_path):
    model, saved = bundle(tmp_path)
    config = study(model)
    assert torch.equal(build_network(config).eval()(images(config)), saved(images(config)))
    assert config.code == ()


def test_a_model_from_a_bundle_of_other_classes_outlives_the_bundle(tmp_path):
    model, _ = bundle(tmp_path / "zoo", classes=5)
    config = tiny_study(model=model, channels=3, rounds=1)
    secure_fl.simulate(config, out=tmp_path / "run", progress=False)
    shutil.rmtree(tmp_path / "zoo")
    network = secure_fl.load_model(tmp_path / "run/sites/site-a/model").network
    assert network(images(config)).shape == (2, 2, 16, 16)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"_target_": "scripts.net.UNet"}, "not one of MONAI's"),
        ({"strides": "$[2]"}, "`strides` is not a plain value"),
        ({"strides": "@loop"}, "`strides` is not a plain value"),
        ({"act": {"_target_": "torch.nn.ReLU"}}, "`act` is not a plain value"),
        ({"in_channels": 1}, "`in_channels: 1`.*Set `channels`"),
        ({"depth": 1}, "cannot build the bundle's UNet"),
    ],
)
def test_a_bundle_that_needs_its_own_code_or_other_images_is_refused(network, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        build_network(study(bundle(tmp_path, network)[0]))


def test_arguments_replace_what_a_bundle_would_compute(tmp_path):
    model, _ = bundle(tmp_path, {"strides": "$[2]"})
    assert build_network(study(model | {"arguments": {"strides": [2]}})).module.strides == [2]
