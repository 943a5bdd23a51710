"""Clipped sums against a loop over patients, on every backbone and on known traps."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from secure_fl.errors import ConfigError
from secure_fl.models.build import build_network
from secure_fl.models.hub import HubUnreachable
from secure_fl.privacy.step import clipped_sum
from secure_fl.privacy.validation import validated_gradients
from secure_fl.tasks.table import task_of
from secure_fl.training.private_step import random_batch
from tests.models.studies import tiny_models
from tests.privacy.sites import Layers, fetcher, split, study

BOUND = 1e-3


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(2, 1, 1))

    def forward(self, x):
        return x * self.factor


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Remember(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.detach().mean()
        return x


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.code = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        self.code.data.lerp_(x.detach().mean(), 1e-6)
        return x - self.code


def conv(**options):
    return nn.Conv2d(2, 2, 3, **{"padding": 1, **options})


def image_losses(logits, labels):
    task = "segmentation" if labels.ndim > 1 else "classification"
    classes = [f"class {index}" for index in range(logits.shape[-labels.ndim])]
    size = labels.shape[1:] or (8, 8)
    return task_of(study(task=task, classes=classes, image_size=size)).losses(logits, labels)


def check(network, config=None, loss=image_losses):
    return validated_gradients(network, loss, *random_batch(config or study()))


def after_first(*layers):
    torch.manual_seed(0)
    return Layers(nn.Conv2d(1, 2, 3, padding=1), *layers)


def assert_each_patient_is_clipped_once(network, config):
    gradients = check(network, config)
    parameters = list(gradients.parameters.values())
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    network.train()
    for layer in network.modules():
        if "Dropout" in type(layer).__name__:
            layer.eval()
    data = split(config, [1, 2, 1, 7])
    fetch = fetcher(network, data.samples)

    def losses(positions):
        features, labels = fetch(positions)
        return image_losses(network.decode(features), labels)

    def total(patients):
        def of(positions):
            return gradients(lambda: losses(positions))

        return clipped_sum(patients, of, BOUND, gradients.zeros(), chunk=4)

    def alone(patient):
        found = torch.autograd.grad(losses(patient).mean(), parameters, materialize_grads=True)
        flat = torch.cat([part.flatten() for part in found])
        return flat * min(1, BOUND / flat.norm())

    with_many_images = total(data.patients)
    assert (with_many_images - sum(map(alone, data.patients))).norm() < 5e-3 * BOUND
    assert 0.99 * BOUND < (with_many_images - total(data.patients[:-1])).norm() <= BOUND
    assert all(parameter.grad is None for parameter in parameters)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tiny_models(tmp_path_factory.mktemp("weights"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ("unet", "segresnet", "unet-file", "segresnet-file")],
        *[(name, {}) for name in ("dinov2", "sam", "dinov2-med2d", "sam-med2d")],
        *[(name, {}) for name in ("sam-med_sa", "dinov2-lora", "h_sam")],
        *[(name, {"task": "classification"}) for name in ("unet", "dinov2")],
        *[(name, {"image_size": [8, 12, 8], "channels": 1}) for name in ("unet", "segresnet")],
    ],
)
def test_a_patient_with_many_images_moves_the_sum_by_at_most_the_bound(models, name, settings):
    usual = {"image_size": [32, 32], "channels": 3, "classes": ["a", "b", "c"]}
    config = study(model=models[name], **(usual | settings))
    assert_each_patient_is_clipped_once(build_network(config), config)


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("segmentation", {"decoder": "shallow"}),
        ("segmentation", {"decoder": "pyramid"}),
        ("segmentation", {"adapter": "sam_med2d", "adapter_width": 4}),
        ("classification", {}),
    ],
)
def test_the_bound_holds_on_resnet18(task, model):
    config = study(
        model={"backbone": "resnet18", **model}, image_size=[32, 32], channels=3, task=task
    )
    try:
        network = build_network(config)
    except HubUnreachable as error:
        pytest.skip(f"the pretrained weights are unavailable: {error}")
    assert_each_patient_is_clipped_once(network, config)


@pytest.mark.parametrize("name", ["dinov2", "sam"])
def test_the_bound_holds_on_a_transformer_with_the_pyramid(models, name):
    config = study(model=models[name] | {"decoder": "pyramid"}, image_size=[32, 32], channels=3)
    assert_each_patient_is_clipped_once(build_network(config), config)


def _added_in_place(x, layer):
    y = layer(x)
    y += x
    return y


HANDLED = {
    "in-place ReLU": lambda: [nn.ReLU(inplace=True), conv()],
    "in-place residual": lambda: [Apply(_added_in_place, conv())],
    "in-place after Linear": lambda: [nn.Linear(8, 8), nn.ReLU(inplace=True)],
    "unused layer": lambda: [Apply(lambda x, _: x, conv())],
    "unused output": lambda: [Apply(lambda x, layer: (layer(x), layer(2 * x))[0], conv())],
    "layer used twice": lambda: [Apply(lambda x, layer: layer(layer(x).tanh()), conv())],
    "channels last": lambda: [Apply(lambda x: x.to(memory_format=torch.channels_last)), conv()],
    "transposed input": lambda: [Apply(lambda x: x.transpose(2, 3)), conv()],
    "1x1 on a transposed input": lambda: [Apply(lambda x: x.transpose(2, 3)), nn.Conv2d(2, 2, 1)],
    "1x1 with stride and padding": lambda: [nn.Conv2d(2, 2, 1, 2), nn.Conv2d(2, 2, 1, padding=2)],
    "1x1 in groups or transposed": lambda: [
        nn.Conv2d(2, 2, 1, groups=2),
        nn.ConvTranspose2d(2, 2, 1),
    ],
    "reflect padding": lambda: [conv(padding_mode="reflect")],
    "replicate padding": lambda: [conv(padding_mode="replicate")],
    "same padding": lambda: [conv(padding="same")],
    "groups and dilation": lambda: [conv(groups=2, dilation=2, padding=2)],
    "down and up": lambda: [conv(stride=2), nn.ConvTranspose2d(2, 2, 3, 2, 1, 1, groups=2)],
    "norms": lambda: [nn.InstanceNorm2d(2, affine=True), nn.LayerNorm(8, bias=False), nn.PReLU()],
    "frozen BatchNorm": lambda: [nn.BatchNorm2d(2).requires_grad_(False)],
    "dropout": lambda: [nn.Dropout(0.5), conv()],
    "bare parameter": lambda: [Scale()],
}


@pytest.mark.parametrize("name", HANDLED)
def test_awkward_layers_match_a_loop_over_patients(name):
    assert_each_patient_is_clipped_once(after_first(*HANDLED[name]()), study())


def _in_windows(x, layer):
    return layer(x.reshape(-1, 2, 4, 8)).reshape(x.shape)


REFUSED = {
    r"layer body\.1 \(BatchNorm2d\) mixes": lambda: nn.BatchNorm2d(2),
    r"layer body\.1 \(BatchNorm2d\) mixes pat": lambda: nn.BatchNorm2d(2, affine=False),
    r"body\.1 \(InstanceNorm2d\) keeps": lambda: nn.InstanceNorm2d(2, track_running_stats=True),
    r"layer body\.1 \(Centre\) mixes": Centre,
    r"buffer body\.1\.seen absorbs": Remember,
    r"parameter body\.1\.code absorbs": Codebook,
    r"layer body\.1 \(Conv2d\) computes its weight": lambda: prune.identity(conv(), "weight"),
    r"body\.1\.layers\.0 \(Conv2d\) does not get one row": lambda: Apply(_in_windows, conv()),
    r"parameter body\.1\.layers\.0\.weight gets": lambda: Apply(
        lambda x, layer: F.conv2d(x, layer.weight, padding=1), conv()
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_layer_that_breaks_the_guarantee_is_named(message):
    with pytest.raises(ConfigError, match=message):
        check(after_first(REFUSED[message]()))


def test_every_offending_layer_is_named_at_once():
    with pytest.raises(ConfigError, match=r"(?s)body\.1 .*body\.3 "):
        check(after_first(nn.BatchNorm2d(2), conv(), nn.BatchNorm2d(2)))


def test_a_fault_behind_a_zero_weight_is_found():
    gate = conv(bias=False)
    nn.init.zeros_(gate.weight)
    with pytest.raises(ConfigError, match="Centre"):
        check(after_first(Apply(lambda x, a, b: x + b(a(x)), Centre(), gate)))


def _batch_dice(logits, labels):
    p = logits.softmax(1)[:, 1]
    return image_losses(logits, labels) - 2 * (p * labels).sum() / (p.sum() + labels.sum())


def _weighted(logits, labels):
    weighted = F.cross_entropy(logits, labels, weight=torch.tensor([1.0, 5.0]))
    return weighted.expand(len(labels)) / len(labels)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (_batch_dice, "the loss couples"),
        (_weighted, "the loss couples"),
        (F.cross_entropy, "one value an image"),
        (lambda logits, labels: image_losses(logits, labels) / len(labels), "size of the batch"),
    ],
)
def test_a_loss_that_couples_images_is_refused(loss, message):
    with pytest.raises(ConfigError, match=message):
        check(after_first(), loss=loss)


def test_validation_leaves_the_model_as_it_was():
    network = after_first(nn.Dropout(), nn.PReLU()).eval()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    attributes = [set(vars(layer)) for layer in network.modules()]
    check(network)
    assert all(torch.equal(before[name], now) for name, now in network.state_dict().items())
    assert not any(layer.training or layer._forward_hooks for layer in network.modules())
    assert attributes == [set(vars(layer)) for layer in network.modules()]


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_gradient_counts_as_zero(bad):
    rows = torch.tensor([[3.0, 4.0], [bad, 1.0], [1.0, 1.0], [0.0, 0.5], [0.0, 0.0]])
    for patients in ([[0], [1, 2], [3], [4]], [[0], [1], [3], [4]]):
        total = clipped_sum(patients, lambda at: rows[at], 1.0, torch.zeros(2), chunk=4)
        assert total.tolist() == pytest.approx([0.6, 1.3], abs=1e-4)


@pytest.mark.parametrize(("size", "bound"), [(1e-24, 1e-32), (1e-44, 1e-45), (1e38, 0.1)])
def test_a_gradient_whose_square_leaves_single_precision_is_clipped_to_the_bound(size, bound):
    rows = torch.full((1, 1000), size)
    total = clipped_sum([[0]], lambda at: rows[at], bound, torch.zeros(1000), chunk=4)
    assert 0.99 * bound < total.double().norm() <= bound


def test_a_non_finite_image_leaves_the_patients_beside_it_untouched():
    network = after_first(nn.GroupNorm(1, 2), nn.ReLU(), conv())
    gradients = check(network)
    samples = split(study(), [1] * 4).samples
    samples[1].image[0, 3, 3] = float("nan")

    def of(positions):
        features, labels = fetcher(network, samples)(positions)
        return gradients(lambda: image_losses(network.decode(features), labels))

    with_it, without = (
        clipped_sum(patients, of, BOUND, gradients.zeros(), chunk=4)
        for patients in ([[0], [1, 2], [3]], [[0], [3]])
    )
    assert (with_it - without).norm() < 1e-4 * BOUND < without.norm()
