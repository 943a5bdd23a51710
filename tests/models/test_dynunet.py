"""The U-Net whose levels follow the size and the spacing."""

import io

import monai
import pytest
import torch

from secure_fl.config.topology import topology
from secure_fl.errors import ConfigError
from secure_fl.export.model_files import write_model
from secure_fl.models.build import build_network
from secure_fl.tasks.table import task_of
from tests.models.studies import images, perturbed, study
from tests.privacy.test_gradients import assert_each_patient_is_clipped_once

TINY = {"backbone": "dynunet", "width": 2}
DEEP = TINY | {"arguments": {"deep_supervision": True}}
THICK = {"image_size": (18, 20, 5), "preprocessing": {"fit": "patches", "spacing": (1, 1, 3)}}


def test_thick_slices_get_the_levels_that_nnu_net_plans():
    found = topology((64, 64, 12), (2.9, 2.9, 10))
    assert found.kernels == ((3, 3, 1), *[(3, 3, 3)] * 4)
    assert found.strides == ((1, 1, 1), (2, 2, 1), (2, 2, 2), (2, 2, 1), (2, 2, 1))
    assert found.multiple == (16, 16, 2)


@pytest.mark.parametrize("size", [(3, 2), (9, 30), (7, 5, 3), (17, 2, 9)])
def test_any_size_gives_logits_of_that_size(size):
    config = study(DEEP, image_size=size)
    network = build_network(config)
    assert network.eval()(images(config)).shape == (2, 3, *size)
    assert network.train()(images(config)).shape[2:] == (3, *size)


def test_it_computes_what_monai_does():
    config = study(TINY, image_size=(16, 16))
    ours = perturbed(build_network(config)).eval()
    theirs = monai.networks.nets.DynUNet(2, 3, 3, [3] * 3, [1, 2, 2], [2, 2], [2, 4, 8]).eval()
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(mine)
    batch = images(config)
    torch.testing.assert_close(ours(batch), theirs(4 * batch - 2), atol=1e-4, rtol=1e-4)


def test_deep_supervision_trains_every_head_and_scripts_only_the_last():
    config, file = study(DEEP, **THICK), io.BytesIO()
    network, task = build_network(config).train(), task_of(config)
    labels = task.random_labels(torch.Generator().manual_seed(0))
    task.loss(network(images(config, 3)), labels).backward()
    assert len(network.by_class()) > 1
    assert all(p.grad.abs().sum() > 0 for head in network.by_class() for p in head.parameters())
    torch.jit.save(torch.jit.script(network), file)
    scripted, batch = torch.jit.load(io.BytesIO(file.getvalue())), images(config, 1)
    torch.testing.assert_close(scripted(batch), network.eval()(batch), atol=1e-4, rtol=1e-4)


def test_under_dp_each_patient_is_clipped_once():
    config = study(DEEP, **THICK, dp={"epsilon": 8})
    assert_each_patient_is_clipped_once(build_network(config), config)


def test_a_later_study_keeps_the_levels_at_another_size_and_with_other_classes(tmp_path):
    first = study(DEEP, **THICK)
    network = perturbed(build_network(first))
    write_model(network, first, tmp_path)
    later = study(DEEP | {"weights": str(tmp_path)}, image_size=(32, 32, 32), classes=("a", "b"))
    started = build_network(later)
    torch.testing.assert_close(started.ladder.state_dict(), network.ladder.state_dict())
    assert started.eval()(images(later)).shape == (2, 2, 32, 32, 32)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({}, {"task": "classification"}, "only draws masks"),
        ({"weights": "net.pt"}, {}, "only from a model that secure-fl exported"),
        ({"arguments": {"strides": [1, 2, 2]}}, {}, "Give both"),
        ({"arguments": {"strides": [1, 2], "kernel_size": [3, 3]}}, {}, "MONAI cannot build"),
        ({"arguments": {"strides": [2, 2, 2], "kernel_size": [3] * 3}}, {}, "first level"),
        ({"arguments": {"filters": [2]}}, {}, "MONAI cannot build"),
        ({"arguments": {"in_channels": 2}}, {}, "follows from"),
    ],
)
def test_what_it_cannot_do_is_refused_with_a_remedy(model, settings, message):
    with pytest.raises(ConfigError, match=message):
        build_network(study(TINY | model, **settings))
