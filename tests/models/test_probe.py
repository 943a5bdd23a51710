"""The model that a study with joint DP steps gets when it names none."""

import pytest
import torch

from secure_fl.config.study import StudyConfig
from secure_fl.models.build import build_network, describe_network, restore_network
from secure_fl.privacy.gradients import ImageGradients
from secure_fl.tasks.table import task_of
from secure_fl.training.private_step import random_batch
from tests.models.studies import perturbed, study

DP = {"epsilon": 3}
KINDS = {
    "masks": {},
    "regions": {"regions": {"whole": ["b", "c"], "core": ["c"]}, "channels": 1},
    "volumes": {"image_size": (14, 9, 19), "channels": 4},
    "classes": {"task": "classification", "channels": 2},
    "findings in volumes": {"task": "multilabel", "image_size": (9, 9, 3)},
}


def unnamed(sites=({}, {}, {}), **settings):
    listed = [{"name": f"site-{i}", **site} for i, site in enumerate(sites)]
    usual = {"classes": ["a", "b"], "image_size": [96, 96], "sites": listed, "dp": DP}
    return StudyConfig.model_validate(usual | settings)


@pytest.mark.parametrize(
    ("settings", "backbone"),
    [
        ({}, "probe"),
        ({"task": "multilabel"}, "probe"),
        ({"image_size": [16, 16, 8]}, "probe"),
        ({"dp": None, "sites": [{"dp": DP}, {"dp": {"epsilon": 1}}, {"dp": DP}]}, "probe"),
        ({"image_size": [32, 32]}, "resnet18"),
        ({"dp": None}, "resnet18"),
        ({"model": {"backbone": "resnet18"}}, "resnet18"),
        ({"model": {"decoder": "pyramid"}}, "resnet18"),
        ({"dp": DP | {"method": "separate"}}, "resnet18"),
        ({"dp": None, "sites": [{"dp": DP}, {}, {}]}, "resnet18"),
        ({"sites": [{"dp": DP | {"steps": 4}}, {}, {}]}, "resnet18"),
    ],
)
def test_it_is_the_default_only_for_joint_steps_without_a_model(settings, backbone):
    config = unnamed(**settings)
    assert config.model.backbone == backbone
    assert StudyConfig.model_validate(config.model_dump()).digest() == config.digest()
    if dp := config.dp_at("site-0"):
        assert dp.steps == (2 if backbone == "probe" else 4)


def test_what_a_study_states_wins():
    config = unnamed(dp=DP | {"steps": 5}, training={"augmentation": {"views": 3}})
    assert (config.model.backbone, config.dp.steps) == ("probe", 5)
    assert config.training.augmentation.views == 3
    with pytest.raises(ValueError, match="`width` has no effect on probe"):
        unnamed(model={"backbone": "probe", "width": 4})


@pytest.fixture(params=KINDS)
def config(request, models):
    model = {"backbone": "probe", "weights": models["dinov2"]["weights"]}
    return study(model, **KINDS[request.param])


def test_each_images_gradient_is_what_autograd_gives_for_it_alone(config):
    network, task = perturbed(build_network(config)), task_of(config)
    images, labels = random_batch(config)
    assert network(images).shape == (3, *config.outputs.shape(config.image_size))
    rows = ImageGradients(network)(lambda: task.losses(network(images), labels))
    for row, image, label in zip(rows, images, labels, strict=True):
        loss = task.loss(network(image[None]), label[None])
        alone = torch.autograd.grad(loss, [*network.trainable().values()], materialize_grads=True)
        expected = torch.cat([each.flatten() for each in alone])
        assert (row - expected).norm() <= 1e-3 * expected.norm() > 0


@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
def test_it_is_restored_and_scripted_with_the_same_logits(config):
    network, (images, _) = perturbed(build_network(config)).eval(), random_batch(config)
    restored = restore_network(config, describe_network(network), network.state_dict())
    for other in restored, torch.jit.script(restored):
        torch.testing.assert_close(other(images[:1]), network(images)[:1], atol=1e-2, rtol=1e-3)


def test_the_last_channel_counts_and_a_blank_image_gives_finite_logits(config):
    network, (images, _) = perturbed(build_network(config)), random_batch(config)
    assert network(torch.zeros_like(images)).isfinite().all()
    changed = images.clone()
    changed[:, -1] = changed[:, -1].flip(1)
    assert not torch.allclose(network.encode(changed)[0], network.encode(images)[0])
