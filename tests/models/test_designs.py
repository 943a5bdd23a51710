"""The FCA paper's designs are what their definitions say: SAM-Med2D, Med-SA and H-SAM."""

import json
import shutil

import monai
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import secure_fl
from secure_fl.config.exported import read_exported
from secure_fl.errors import ConfigError
from secure_fl.export.model_files import read_description, read_network
from secure_fl.merge.units import find_units
from secure_fl.models.build import build_network
from secure_fl.models.transformer import build_transformer
from secure_fl.models.trunks import pretrained_trunk
from secure_fl.tasks.table import task_of
from tests.federation.harness import Rig, write_images
from tests.models.studies import images, perturbed, save_transformer, save_whole_sam, study
from tests.studies import tiny_study


def count(network, part):
    return sum(p.numel() for name, p in network.shared().items() if name.startswith(part))


@pytest.mark.parametrize(
    ("model", "in_adapters", "in_readout"),
    [
        ({"adapter": "sam_med2d"}, 180_504_576, 62_402),
        ({"adapter": "med_sa"}, 7_100_928, 62_402),
        ({"adapter": "lora", "decoder": "h_sam"}, 184_320, 9_193_631),
    ],
)
def test_on_vit_b_each_design_counts_its_published_weights(model, in_adapters, in_readout):
    config = study({"backbone": "sam", **model}, image_size=(256, 256), classes=("a", "b"))
    vit_b = {"encoder": {"hidden_size": 768, "num_hidden_layers": 12}, "mean": [0], "std": [1]}
    with torch.device("meta"):
        network = build_transformer(config, vit_b | {"decoder": {}})
    assert (count(network, "adapters."), count(network, "readout.")) == (in_adapters, in_readout)


def adapted_beside_the_librarys(backbone, adapter, folder):
    """Our network with trained adapters, the library's encoder, and that one's blocks."""
    reference = save_transformer(backbone, folder)
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    model = {"backbone": backbone, "weights": str(folder), "adapter": adapter}
    network = perturbed(build_network(study(model, image_size=(32, 32))))
    blocks = reference.vision_encoder.layers if backbone == "sam" else reference.encoder.layer
    return network, reference, blocks


def assert_same_encoding(network, reference):
    batch = images(study({}, image_size=(32, 32)))
    expected = reference(batch).last_hidden_state
    if expected.ndim == 3:
        expected = expected[:, 1:].mT.unflatten(2, (4, 4))
    found = network.adapt(network.encode(batch)[0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["dinov2", "sam"])
def test_lora_equals_adding_its_products_to_the_query_and_value_weights(backbone, tmp_path):
    network, reference, blocks = adapted_beside_the_librarys(backbone, "lora", tmp_path)
    for block, lora in zip(blocks, network.adapters, strict=True):
        if backbone == "sam":
            query, _, value = block.attn.qkv.weight.data.chunk(3)
        else:
            query, value = block.attention.q_proj.weight.data, block.attention.v_proj.weight.data
        assert lora.query.down.out_features == 5
        query += lora.query.up.weight.data @ lora.query.down.weight.data
        value += lora.value.up.weight.data @ lora.value.down.weight.data
    assert_same_encoding(network, reference)


def test_med_sa_follows_attention_with_a_skip_and_stands_beside_the_mlp_at_half(tmp_path):
    network, reference, blocks = adapted_beside_the_librarys("sam", "med_sa", tmp_path)
    for block, adapter in zip(blocks, network.adapters, strict=True):
        after, beside = (
            nn.Sequential(each.down, nn.GELU(), each.up) for each in adapter.children()
        )
        block.attn.proj.register_forward_hook(lambda _, x, y, f=after: y + f(y))
        block.mlp.register_forward_hook(lambda _, x, y, f=beside: y + 0.5 * f(x[0]))
    assert_same_encoding(network, reference)


def test_sams_encoder_equals_the_librarys_on_a_grid_that_it_was_not_trained_on(tmp_path):
    layers = save_transformer("sam", tmp_path).vision_encoder.layers
    trunk = pretrained_trunk("sam", str(tmp_path))
    patches = torch.randn(2, 5, 2, 16, generator=torch.Generator().manual_seed(0))
    for block, layer in enumerate(layers):
        tokens = patches.flatten(1, 2) + trunk.attend(block, patches.flatten(1, 2), (5, 2))
        found = tokens + trunk.feed(block, tokens)[1]
        torch.testing.assert_close(found, layer(patches).flatten(1, 2), atol=1e-4, rtol=1e-4)


def test_h_sams_first_stage_starts_as_sams_own_mask_decoder(tmp_path):
    sam = save_whole_sam(tmp_path)
    model = {"backbone": "sam", "weights": str(tmp_path), "decoder": "h_sam"}
    theirs = sam.mask_decoder
    ours = build_network(study(model, image_size=(32, 32), classes=list("abcde"))).readout
    tokens = torch.cat([theirs.iou_token.weight, theirs.mask_tokens.weight])
    ours.first.class_tokens.weight.data = tokens.detach()
    seen = {}
    ours.first.register_forward_hook(lambda _, x, y: seen.update(tokens=y[0], fine=y[2]))
    theirs.transformer.register_forward_hook(lambda _, x, y: seen.update(their_tokens=y[0][:, 0]))
    theirs.upscale_conv2.register_forward_hook(lambda _, x, y: seen.update(their_fine=F.gelu(y)))
    embedding = torch.randn(1, 64, 4, 4, generator=torch.Generator().manual_seed(0))

    ours(embedding)
    sam(image_embeddings=embedding)

    for name in ("tokens", "fine"):
        torch.testing.assert_close(seen[name], seen[f"their_{name}"], atol=1e-3, rtol=1e-3)


def without_dropout(network):
    for layer in network.train().modules():
        if "Dropout" in type(layer).__name__:
            layer.eval()
    return network


@pytest.mark.parametrize("settings", [{}, {"regions": {"both": ["b", "c"], "one": ["c"]}}])
def test_h_sam_trains_both_stages_and_predicts_their_mean(models, settings):
    config = study(models["h_sam"], image_size=(37, 21), **settings)
    network = without_dropout(perturbed(build_network(config)))
    both = network(images(config))
    both.square().sum().backward()

    assert both.shape == (2, 2, len(config.outputs), 37, 21)
    assert [n for n, p in network.trainable().items() if p.grad is None or not p.grad.any()] == []
    torch.testing.assert_close(network.eval()(images(config)), both.mean(1))


def test_only_the_second_stage_depends_on_the_other_ones_mask(models):
    config = study(models["h_sam"])
    network = build_network(config).train()
    second, first = network(images(config)).unbind(1)

    def reaches(logits, layer):
        (found,) = torch.autograd.grad(
            logits.sum(), next(layer.parameters()), retain_graph=True, materialize_grads=True
        )
        return bool(found.any())

    assert reaches(second, network.readout.first_head)
    assert not reaches(first, network.readout.second)


def test_the_gates_noise_is_strongest_on_a_rare_class(models):
    dropout = build_network(study(models["h_sam"])).readout.gate.dropout
    rare = (torch.arange(100) < 10).view(1, 1, 1, 100).expand(1, 1, 100, 100).float()
    prior = torch.cat([1 - rare, rare], 1)
    noise = dropout.train()(torch.zeros_like(prior), prior)
    assert noise[..., :10].std() > 5 * noise[..., 10:].std() > 0


def test_h_sams_loss_is_nine_parts_dice_and_one_cross_entropy_on_each_stage():
    task = task_of(study({"backbone": "sam", "decoder": "h_sam"}))
    generator = torch.Generator().manual_seed(0)
    labels = task.random_labels(generator)
    logits = torch.randn(3, 2, 3, 24, 20, generator=generator)
    loss = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True, lambda_dice=0.9, lambda_ce=0.1)
    second, first = (loss(stage, labels.unsqueeze(1)) for stage in logits.unbind(1))
    torch.testing.assert_close(task.loss(logits, labels), (2 * second + first) / 3)


@pytest.mark.parametrize("name", ["sam-med_sa", "h_sam"])
def test_every_unit_is_measured_for_each_image(models, name):
    config = study(models[name])
    network = perturbed(build_network(config)).eval()
    units = find_units(network, network.shared())
    found = units.activations(lambda: network(images(config, 3)))
    assert any(layer.name.startswith("adapters.") for layer in units.layers)
    assert found.shape == (3, len(units))
    assert found.all()


def test_h_sam_refuses_weights_without_a_mask_decoder(models, tmp_path):
    with pytest.raises(ConfigError, match="holds only the image encoder"):
        build_network(study(models["sam"] | {"decoder": "h_sam"}))
    file = shutil.copytree(models["h_sam"]["weights"], tmp_path / "cut") / "model.safetensors"
    tensors = load_file(file)
    del tensors["mask_decoder.upscale_conv1.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ConfigError, match=r"upscale_conv1\.weight is missing"):
        build_network(study(models["h_sam"] | {"weights": str(file.parent)}))
    with pytest.raises(ConfigError, match="no effect on classification"):
        build_network(study(models["h_sam"], task="classification"))


@pytest.mark.parametrize("name", ["dinov2-med_sa", "h_sam"])
def test_a_federated_model_is_exported_and_starts_a_study_of_other_classes(models, name, tmp_path):
    config = tiny_study(model=models[name], rounds=1, training={"steps": 1})
    Rig(tmp_path / "run", learners=None).simulate(config)
    folder = tmp_path / "run/sites/site-a/model"
    # Release 0.1.0 knows neither design, and must say so.
    assert json.loads((folder / "model.json").read_text())["version"] > 1
    write_images(tmp_path / "data", ["new"])
    assert secure_fl.predict(folder, tmp_path / "data/new.png", out=tmp_path / "masks")

    trained = read_network(folder, read_description(folder)).state_dict()
    model = read_exported(str(folder)).architecture | {"weights": str(folder)}
    warm = build_network(tiny_study(model=model, classes=["a", "b", "c"], image_size=[24, 24]))
    renewed = {id(p) for layer in warm.by_class() for p in layer.parameters()}
    kept = {n: p for n, p in warm.named_parameters() if id(p) not in renewed}
    assert all(torch.equal(parameter, trained[n]) for n, parameter in kept.items())
    assert warm.eval()(torch.rand(1, 1, 24, 24)).shape == (1, 3, 24, 24)
