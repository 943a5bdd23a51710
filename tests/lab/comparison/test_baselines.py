"""Each baseline's rule, against the same rule written out with plain gradients.

A batch holds all of a site's images, unchanged, so that a gradient depends on the weights alone.
"""

import math
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from secure_fl.data.samples import IGNORED, Sample, SiteData, Split
from secure_fl.data.site import load_site
from secure_fl.errors import InputError
from secure_fl.lab.comparison import fedcross, fedseg, harmofl, map_
from secure_fl.lab.comparison.baselines import Baselines, check_model
from secure_fl.lab.comparison.methods import FedSeg, Map, parse_methods
from secure_fl.lab.comparison.trial import Trial
from secure_fl.models.build import build_network
from secure_fl.tasks.table import task_of
from secure_fl.training.trainer import Trainer
from tests.models.test_starting_points import DEEP, nets
from tests.studies import tiny_study

RATE = 0.1
IMAGES = (2, 4, 4)
SHARES = torch.tensor(IMAGES) / sum(IMAGES)
SEVEN = ("fedbn", "harmofl", "fedseg", "iopfl", "perfedavg", "fedcross", "map")


def study(rounds=1, **settings):
    training = {
        "steps": 1,
        "optimiser": "sgd",
        "learning_rate": RATE,
        "schedule": "constant",
        "augmentation": {"views": 1},
    }
    return tiny_study(rounds=rounds, training=training, **settings)


def made_up(site):
    rng = np.random.default_rng(site)
    images = rng.random((IMAGES[site], 1, 16, 16), np.float32) * np.float32(0.5 + 0.25 * site)
    return images, (images[:, 0] > 0.4).astype(np.uint8)


def site_data(site):
    samples = list(map(Sample, *made_up(site)))
    split = Split(samples, tuple((i,) for i in range(len(samples))))
    return SiteData(split, split, split)


class Reference:
    """A network as a function of one vector of weights."""

    def __init__(self):
        self.network, self.task = build_network(study()), task_of(study())
        self.parameters = list(self.network.shared().values())
        self.start = parameters_to_vector(self.parameters).detach()

    def logits(self, weights, site, change=lambda images: images):
        vector_to_parameters(weights.clone(), self.parameters)
        return self.network(change(torch.tensor(made_up(site)[0])))

    def gradient(self, weights, site, loss=None, **options):
        logits = self.logits(weights, site, **options)
        value = (loss or self.task.loss)(logits, torch.tensor(made_up(site)[1]).long())
        return torch.cat([g.flatten() for g in torch.autograd.grad(value, self.parameters)])


@pytest.fixture(scope="module")
def plain():
    return Reference()


@pytest.fixture
def trial_of(tmp_path):
    with ExitStack() as cleanup:

        def make(config, data=None):
            data = data or {name: site_data(i) for i, name in enumerate(config.site_names)}
            (scratch := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
            return Trial(config, data, "val", "cpu", scratch, cleanup)

        yield make


@pytest.fixture
def scored(trial_of):
    """Runs a method, and returns the weights that each site is scored with."""

    def run(text, config=None, baselines=None):
        (method,) = parse_methods([text], config or study())
        trial, seen = trial_of(method.config), {}
        trial.score = lambda name, learner: seen.update({name: learner.network.shared().values()})
        (baselines or Baselines()).run(trial, method.options)
        return torch.stack([torch.cat([p.detach().flatten() for p in w]) for w in seen.values()])

    return run


def averaged(models):
    return SHARES @ torch.stack(list(models))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected.expand_as(found), atol=2e-6, rtol=0)


def test_fedbn_averages_all_but_the_normalisation_layers(plain, scored):
    trained = [plain.start - RATE * plain.gradient(plain.start, site) for site in range(3)]
    named = plain.network.shared().items()
    norms = [torch.full([p.numel()], ".N." in name or "norm." in name) for name, p in named]
    expected = torch.where(torch.cat(norms), torch.stack(trained), averaged(trained))
    assert_same(scored("fedbn"), expected)
    assert np.ptp(expected.numpy(), axis=0).max() > 1e-4


def test_harmofl_levels_each_images_mean_and_takes_its_gradient_uphill(plain, scored):
    common = np.concatenate([made_up(site)[0] for site in range(3)]).mean()

    def level(images):
        return images - images.mean((2, 3), keepdim=True) + float(common)

    def trained(site):
        first = plain.gradient(plain.start, site, change=level)
        moved = plain.start + 0.05 * first / first.norm()
        return plain.start - RATE * plain.gradient(moved, site, change=level)

    assert_same(scored("harmofl"), averaged(map(trained, range(3))))


@pytest.mark.parametrize(("band", "reach"), [(0, 0), (0.5, 2), (1, 4)])
def test_harmofl_replaces_the_amplitude_within_its_band_and_keeps_every_phase(band, reach):
    image, other = np.random.default_rng(0).random((2, 1, 8, 8, 8), np.float32)
    own, target = np.fft.fftn(image[0]), np.abs(np.fft.fftn(other[0]))
    low = np.ix_(*[np.arange(-reach, reach + 1)] * 3)
    own[low] *= (target / np.abs(own))[low]
    found = harmofl.harmonised(
        torch.tensor(image[None]), harmofl.amplitude(torch.tensor(other)), band
    )
    np.testing.assert_allclose(found[0, 0], np.fft.ifftn(own).real, atol=1e-5)


def test_harmofl_leaves_no_changed_image_for_later_methods(trial_of):
    data, cached = {name: site_data(i) for i, name in enumerate(study().site_names)}, []
    for text in ("harmofl", "fedavg"):
        (method,) = parse_methods([text], study())
        Baselines().run(trial := trial_of(method.config, data), method.options)
        (features, _), *_ = trial.plain_learner(method.config.sites[0]).trainer.views.plain([0, 1])
        cached.append(features[0])
    for features in cached:
        assert_same(features, 4 * torch.tensor(made_up(0)[0]) - 2)


def test_perfedavg_applies_the_gradient_after_a_trial_step_and_then_steps_once_more(plain, scored):
    def adapted(weights, site):
        return weights - 0.03 * plain.gradient(weights, site)

    start = plain.start
    shared = averaged(start - RATE * plain.gradient(adapted(start, i), i) for i in range(3))
    assert_same(scored("perfedavg"), torch.stack([adapted(shared, i) for i in range(3)]))


def test_iopfl_ends_with_a_moving_average_of_each_sites_own_models(plain, scored):
    early = [plain.gradient(plain.start, site) for site in range(3)]
    first = torch.stack([plain.start - RATE * gradient for gradient in early])
    shared = averaged(first)
    second = [shared - RATE * (0.9 * early[i] + plain.gradient(shared, i)) for i in range(3)]
    baselines = Baselines()
    for text, old in (("iopfl", 0.1), ("iopfl:momentum=0.5", 0.5)):
        expected = old * first + (1 - old) * torch.stack(second)
        assert_same(scored(text, study(2), baselines), expected)


def test_iopfl_trains_nothing_after_fedavg(scored, monkeypatch):
    scored("fedavg", baselines=(baselines := Baselines()))
    monkeypatch.delattr(Trainer, "fit")
    assert len(scored("iopfl", baselines=baselines)) == 3


def test_fedcross_hands_one_model_and_its_momentum_from_site_to_site(plain, scored):
    config, weights, velocity = study(2), plain.start, 0
    for _, name in fedcross.route(config):
        velocity = 0.9 * velocity + plain.gradient(weights, config.site_names.index(name))
        weights = weights - RATE * velocity
    assert_same(scored("fedcross", config), weights)


def test_fedcross_visits_every_site_once_a_round_in_changing_order():
    config = study(8)
    orders = {tuple(n for r, n in fedcross.route(config) if r == each) for each in range(1, 9)}
    assert len(orders) > 1
    assert all(sorted(order) == list(config.site_names) for order in orders)


@pytest.mark.parametrize(
    ("scaling", "expected"), [("counts", [1, 0.625, 0.5]), ("presence", [1, 1, 0.5])]
)
def test_map_scales_the_logits_of_rare_and_missing_classes(scaling, expected):
    found = map_.logit_scales(np.array([40, 10, 0]), Map(alpha=0.5, scaling=scaling))
    assert found.tolist() == expected


def test_map_shares_the_restricted_model_and_scores_the_inherited_one(plain, scored):
    def restricted(logits, labels):
        counts = labels.flatten().bincount()
        return plain.task.loss(logits * (0.5 + 0.5 * counts / counts.max())[:, None, None], labels)

    def personalised(weights, teacher, site):
        taught, velocity = (plain.logits(teacher, site).detach() / 4).softmax(1), 0

        def loss(logits, labels):
            return 0.7 * plain.task.loss(logits, labels) + 0.3 * F.cross_entropy(logits, taught)

        for _ in range(5):
            velocity = 0.9 * velocity + plain.gradient(weights, site, loss)
            weights = weights - 0.2 * RATE * velocity
        return weights

    shared, private, velocity = plain.start, plain.start.repeat(3, 1), 0
    for kept in (0, 0.45):
        gradients = [plain.gradient(shared, site, restricted) for site in range(3)]
        velocity = 0.9 * velocity + torch.stack(gradients)
        trained = shared - RATE * velocity
        new = torch.stack([personalised(trained[i], private[i], i) for i in range(3)])
        shared, private = averaged(trained), kept * private + (1 - kept) * new
    assert_same(scored("map:alpha=0.5,distillation=0.3", study(2)), private)


def test_fedseg_pools_the_classes_that_a_batch_lacks_with_its_background():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()[None, :, None].expand(1, 4, 3)
    labels = torch.tensor([[0, 2, IGNORED]])
    pooled = fedseg.with_absent_pooled(logits, labels).softmax(1)
    torch.testing.assert_close(pooled[0, :, 0], torch.tensor([0.7, 0, 0.3, 0]))


def test_fedseg_sets_each_region_of_a_pixels_class_against_those_of_other_classes():
    regions = fedseg.Regions(torch.tensor([[1, 0], [0.6, 0.8], [0, 1]]), torch.tensor([0, 0, 1]))
    e = math.exp
    first = -(math.log(e(2) / (e(2) + 1)) + math.log(e(1.2) / (e(1.2) + 1))) / 2
    second = -math.log(e(2) / (e(2) + 1 + e(1.6)))
    found = fedseg.contrast(torch.eye(2), torch.tensor([0, 1]), regions, 0.5)
    assert float(found) == pytest.approx((first + second) / 2)


def test_fedseg_adds_the_contrast_with_the_regions_of_the_model_that_it_was_given(trial_of):
    learner = trial_of(study()).plain_learner(study().sites[0])
    step, network = fedseg.ContrastiveStep(learner, FedSeg(weight=2)), learner.network
    images, labels = torch.tensor(made_up(0)[0]), torch.tensor(made_up(0)[1]).long()
    read = []
    network.head.register_forward_hook(lambda _, given, __: read.append(given[0].movedim(1, -1)))
    network(images)
    given = F.normalize(step.projection(read[-1]), dim=-1)
    means = torch.stack([given[i][labels[i] == c].mean(0) for i in range(2) for c in range(2)])
    regions = fedseg.Regions(F.normalize(means, dim=1), torch.tensor([0, 1, 0, 1]))

    step.find_regions()
    learner.assign(learner.weights() + np.float32(0.05))

    usual = learner.task.loss(network(images), labels)
    pixels = F.normalize(step.projection(read[-1]), dim=-1).flatten(0, 2)
    expected = usual + 2 * fedseg.contrast(pixels, labels.flatten(), regions, 0.07)
    torch.testing.assert_close(step.loss((network.encode(images), labels)), expected)


def test_fedseg_differs_from_fedavg_by_its_contrast_alone(scored):
    fedavg = scored("fedavg", study(2))
    assert_same(scored("fedseg:weight=0", study(2)), fedavg)
    assert (scored("fedseg", study(2)) - fedavg).abs().max() > 1e-3


THREE = ["background", "organ", "lesion"]
PARTLY_LABELLED = {0: {"annotates": ["organ"]}, 1: {"annotates": ["lesion"]}}
OVERLAPPING = dict.fromkeys(("fedseg", "map"), "needs a softmax")
NO_PIXELS = {"fedseg": "compares pixels with regions"}


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({"task": "classification"}, NO_PIXELS),
        ({"task": "multilabel"}, OVERLAPPING | NO_PIXELS),
        ({"classes": THREE, "regions": {"all": THREE[1:], "core": THREE[2:]}}, OVERLAPPING),
        ({"image_size": [8, 8, 8], "at": {0: {"fault": "nan"}, 1: {"fault": "random"}}}, {}),
        ({"classes": THREE, "at": PARTLY_LABELLED, "model": nets("DynUNet", DEEP["DynUNet"])}, {}),
        (
            {"dp": {"epsilon": 8}},
            dict.fromkeys(("harmofl", "fedseg", "perfedavg", "map"), "no form under DP, since"),
        ),
    ],
    ids=["classification", "multilabel", "regions", "3d and faults", "partial and two heads", "dp"],
)
def test_each_baseline_learns_or_says_why_it_cannot(trial_of, monkeypatch, settings, refused):
    config = tiny_study(training={"steps": 1, "batch_size": 2}, **settings)
    data = {site.name: load_site(config, site) for site in config.sites}
    honest, moved, score = sum(site.fault is None for site in config.sites), [], Trial.score

    def watched(trial, name, learner):
        if config.site(name).fault is None:
            moved.append(np.abs(learner.weights()).max())
        score(trial, name, learner)

    monkeypatch.setattr(Trial, "score", watched)
    for name in SEVEN:
        if name in refused:
            with pytest.raises(InputError, match=refused[name]):
                parse_methods([name], config)
            continue
        (method,) = parse_methods([name], config)
        check_model(method)
        Baselines().run(trial := trial_of(method.config, data), method.options)
        assert len(trial.scores) == honest
    assert all(0 < each < math.inf for each in moved)


def test_fedbn_is_refused_for_a_model_that_shares_no_normalisation_layer():
    (method,) = parse_methods(["fedbn:model.local=['*.N.*','norm']"], study())
    with pytest.raises(InputError, match="would only repeat `fedavg`"):
        check_model(method)
