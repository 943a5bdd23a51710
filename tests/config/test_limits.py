import json
from dataclasses import replace

import pytest

from secure_fl.config.limits import RANGES, beyond_limits
from secure_fl.config.load import load_config
from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import Split
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError
from secure_fl.jobs.check import check_study
from secure_fl.models.build import build_network
from secure_fl.privacy.guarantee import voided, weak_hiding
from secure_fl.training.learner import Learner
from tests.studies import tiny_study

DP = {"epsilon": 1}


@pytest.fixture
def load(tmp_path):
    path = tmp_path / "study.yaml"
    settings = tiny_study(dp=DP).model_dump(mode="json", exclude_defaults=True)
    path.write_text(json.dumps(settings | {"training": {}}))
    return lambda *overrides: load_config(path, overrides)


@pytest.mark.parametrize("key", [key for key in RANGES if "adapter" not in key])
def test_each_range_admits_its_ends_and_nothing_beyond(load, key):
    low, high = RANGES[key]
    load(f"{key}={high:f}".removesuffix(".000000"), "dp.steps=1" if key == "rounds" else "seed=0")
    for value in filter(None, [int(high * 2), low / 2 if low < 1 else None]):
        with pytest.raises(ConfigError, match=f"study.yaml: {key}: cannot be"):
            load(f"{key}={value}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dp.clip_norm=1e-32"], r"dp.clip_norm: cannot be 1e-32. Write a value from 1e-06"),
        (["sites.1.dp={epsilon: 1, clip_norm: 1e-32}"], r"sites\[1\].dp.clip_norm: cannot"),
        (["sites.1.resources.cpus=99999"], r"sites\[1\].resources.cpus: cannot"),
        ([f"rounds={'9' * 30}"], "rounds: cannot"),
        (["rounds=10000", "dp.steps=10000"], "dp.steps: times `rounds`"),
        (["training={steps: 100000, batch_size: 1000}"], "training.steps: times"),
        (["model.arguments.norm=[group, {num_groups: 1, eps: 1e26}]"], "norm: is too large"),
        (["model.arguments.channels=[4, 99999]"], "channels: is too large"),
        ([f"model.arguments.channels={[4] * 17}"], "channels: is too large"),
        (["model.arguments.strides=[64, [1, 64]]"], "strides: shrink"),
    ],
)
def test_a_number_that_voids_dp_or_exhausts_a_site_is_refused(load, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(*overrides)


@pytest.mark.parametrize(
    ("mate", "training"),
    [
        ({"learning_rate": 1e-8}, {}),
        ({"learning_rate": 1e3}, {}),
        ({"clip_norm": 1e-4}, {"optimiser": "sgd"}),
        ({"clip_norm": 1e-5, "learning_rate": 2e-4}, {}),
    ],
)
@pytest.mark.parametrize("others", [None, DP])
def test_cohort_mates_that_hardly_move_are_refused(mate, training, others):
    training = {"learning_rate": 0.01, **training}
    settings = {"dp": others, "training": training, "at": {1: {"dp": DP | mate}}}
    (message,) = beyond_limits(tiny_study(**settings)).values()
    assert "would not hide" in message
    assert not beyond_limits(tiny_study(**settings, merge="none"))


def test_a_tiny_share_of_an_epoch_does_not_disguise_a_fast_site():
    training = {"steps": None, "epochs": 1e-12, "learning_rate": 0.01}
    at = {index: {"dp": DP | {"learning_rate": 1e-8}} for index in (1, 2)}
    (message,) = beyond_limits(tiny_study(training=training, at=at)).values()
    assert "would not hide" in message


def test_check_lists_epochs_that_would_draw_too_many_images(monkeypatch, tmp_path):
    monkeypatch.setattr("secure_fl.config.job_limits.MOST_IMAGES_A_ROUND", 1000)
    for epochs, refused in (1, False), (1000, True):
        config = tiny_study(training={"steps": None, "epochs": epochs})
        found = check_study(config, tmp_path.joinpath, sites=config.site_names[:1], model=False)
        assert any("training.epochs: would draw" in text for text in found.problems) == refused


def test_a_site_refuses_epochs_that_would_draw_too_many_images():
    config = tiny_study(training={"steps": None, "epochs": 1e4})
    data = load_site(config, config.sites[0])
    Learner(config, config.sites[0], data)
    many = replace(data, train=Split([data.train.samples[0]] * 1001, ((0,),)))
    with pytest.raises(ConfigError, match=r"training\.epochs: would draw over 10,000,000"):
        Learner(config, config.sites[0], many)


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
def test_sites_with_and_without_dp_may_share_a_cohort(optimiser):
    at = {0: {"dp": DP}, 1: {"dp": {"epsilon": 8, "clip_norm": 1, "steps": 16}}}
    assert not beyond_limits(tiny_study(training={"optimiser": optimiser, "steps": 100}, at=at))


def test_a_network_too_large_for_the_machine_is_stopped_before_it_takes_the_memory(monkeypatch):
    config = tiny_study(model={"backbone": "unet", "width": 64})
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 2**20}))
    with pytest.raises(ConfigError, match="half of the site's memory"):
        build_network(config)
    build_network(tiny_study())


def test_a_stored_study_beyond_the_limits_opens_and_is_known_to_be_void():
    stored = tiny_study(dp=DP, at={0: {"dp": DP | {"clip_norm": 1e-32}}}).model_dump_json()
    config = StudyConfig.model_validate_json(stored)
    assert "did not hold at site-a" in voided(config, "site-a")
    assert voided(config, "site-b") is None


def test_settings_that_weaken_hiding_are_named():
    warnings = weak_hiding(tiny_study(at={0: {"part": "1/9"}}, quantisation={"weights": 0.03}))
    causes = ["only 8 images", "`model.arguments`", "`quantisation.weights`", "`part`"]
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))
    assert not weak_hiding(tiny_study(dp=DP))
    assert not weak_hiding(tiny_study(model={"backbone": "unet"}, training={}))
    (warning,) = weak_hiding(tiny_study(model={"backbone": "unet"}, training={"epochs": 0.001}))
    assert "may train on only 4 images" in warning


def test_an_output_that_too_few_cohort_mates_label_is_named_as_poorly_hidden():
    def warnings(sites, **settings):
        usual = {"model": {"backbone": "unet"}, "training": {}, "task": "multilabel"}
        partial = {index: {"annotates": "x"} for index in (0, 1)}
        return weak_hiding(tiny_study(sites, classes=list("wxy"), at=partial, **usual | settings))

    assert "labelled by site-c and by fewer than two" in warnings(3)[0]
    assert "site-c, site-d and" in warnings(4)[0]
    assert not warnings(5) + warnings(3, dp=DP) + warnings(3, task="segmentation")
