"""The three ways in which `resnet18` learns, on random weights."""

import pytest
import torch
from safetensors.torch import save_file

from secure_fl.models import resnet
from secure_fl.models.build import build_network, restore_network
from secure_fl.training.optimiser import Optimiser
from tests.models.studies import images, study
from tests.models.test_build import perturbed


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "resnet18.safetensors"
    state = resnet._resnet().state_dict()
    save_file({k: v for k, v in state.items() if not k.startswith(("layer4", "fc"))}, path)
    return str(path)


@pytest.mark.parametrize("encoder", ["frozen", "adapted", "trained"])
def test_each_encoder_learns_and_is_restored_and_leaves_the_loaded_weights_alone(weights, encoder):
    config = study({"weights": weights, "encoder": encoder}, image_size=(37, 21))
    loaded = resnet._frozen_stages(weights)[1][0].conv1.weight.clone()
    network = perturbed(build_network(config)).train()
    logits = network(images(config))
    logits.square().sum().backward()

    assert logits.shape == (2, 3, 37, 21)
    assert [n for n, p in network.trainable().items() if p.grad is None] == []
    assert torch.equal(resnet._frozen_stages(weights)[1][0].conv1.weight, loaded)
    restored = restore_network(config, {}, network.state_dict())
    torch.testing.assert_close(restored(images(config)), network.eval()(images(config)))


def test_pretrained_weights_learn_at_a_tenth_of_the_rate(weights):
    config = study({"weights": weights, "encoder": "trained"})
    optimiser = Optimiser(build_network(config), config.training, config.rounds)
    optimiser.begin(1)
    assert [group["lr"] for group in optimiser.torch.param_groups] == pytest.approx([3e-3, 3e-4])


def test_the_detailed_decoder_starts_from_background(weights):
    config = study({"weights": weights})
    predicted = build_network(config).eval()(images(config)).argmax(1)
    assert (predicted == 0).float().mean() > 0.9
