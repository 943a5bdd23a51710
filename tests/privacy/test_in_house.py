"""`in-house/`: the model that a site under DP trains for itself, and that stays with it."""

import json
import stat

import numpy as np
import pytest
import torch

from secure_fl import InputError, load_model
from secure_fl.config.alone import without_dp
from secure_fl.config.exported import start_warnings
from secure_fl.data.site import load_site
from secure_fl.jobs import in_house as job
from secure_fl.models.blend import BLENDED, Blend
from secure_fl.models.build import build_network
from secure_fl.models.probe import Probe
from secure_fl.models.probe_decoder import DecodedProbe
from secure_fl.tasks.table import task_of
from secure_fl.training import in_house
from tests.federation.harness import Rig
from tests.models.test_probe import unnamed
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 1}


def ran(out, config):
    rig = Rig(out, learners=None)
    rig.simulate(config)
    return rig


@pytest.mark.parametrize(
    "stated", [{}, {"training": {"learning_rate": 0.1}}, {"model": {"backbone": "resnet18"}}]
)
def test_alone_a_site_gets_the_defaults_of_a_study_without_dp(stated):
    stored = type(unnamed()).model_validate(unnamed(**stated).model_dump())
    alone, plain = without_dp(stored, stored.sites[0]), unnamed(dp=None, **stated)
    assert (alone.model.model_dump(), alone.dp_at("site-0")) == (plain.model.model_dump(), None)
    assert alone.training.model_dump() == plain.training.model_dump()


def test_it_blends_two_networks_and_says_that_nothing_protects_it(tmp_path, monkeypatch, probe):
    monkeypatch.setattr(in_house, "_SHARES", (0.5, 0.0, 1.0))
    monkeypatch.setattr(in_house, "_clear_gain", lambda *_: 0.0)
    monkeypatch.setattr("secure_fl.config.alone._usual_backbone", lambda _: "unet")
    at = {3: {"role": "test_only"}}
    rig = ran(tmp_path, tiny_study(4, model=probe, dp=DP, global_model=True, at=at))
    folder = rig.site("site-a") / "in-house"
    assert not (rig.site("site-d") / "in-house").exists()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert "Guard this model like the images" in (folder / "README.md").read_text()
    assert json.loads((folder.parent / "evaluation-in-house.json").read_text())["summary"]

    network, shared = (load_model(each).network for each in (folder, folder.parent / "model"))
    images = torch.rand(2, 1, 16, 16)
    expected = (network.own(images) + network.private(images)) / 2
    torch.testing.assert_close(network(images), expected)
    # The private model was refitted for the blend, and for nothing that is shared.
    assert not torch.equal(network.private.head.weight, shared.head.weight)
    for other in rig.site("site-d") / "model", folder.parent / "global":
        torch.testing.assert_close(
            load_model(other).network(images), shared(images), atol=0.1, rtol=0
        )

    later = tiny_study(model={"backbone": "unet", "weights": str(folder)}, dp=DP)
    assert isinstance(build_network(later), Blend)
    assert "without differential privacy at site-a" in start_warnings(later)[0]

    description = json.loads((folder / "model.json").read_text())
    description["network"][BLENDED]["model"] = {"backbone": "os:getcwd"}
    (folder / "model.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=BLENDED):
        load_model(folder)


def test_a_failure_in_it_shows_only_in_the_sites_log(tmp_path, monkeypatch):
    def fails(learner):
        learner.assign(learner.weights() + 1)
        raise MemoryError("patient-7.png")

    def said(rig):
        replies = (json.loads(each.reply) for each in rig.exchanges)
        return [(reply.get("code"), sorted(reply)) for reply in replies]

    config = tiny_study(dp=DP, rounds=1, global_model=True)
    sound = ran(tmp_path / "sound", config)
    assert load_model(sound.site("site-a") / "in-house").classes == config.classes
    monkeypatch.setattr(job, "train_in_house", fails)
    rig = ran(tmp_path / "failed", config)
    assert said(rig) == said(sound)
    assert not list(rig.site("site-a").glob("*in-house*"))
    assert "has not been tested" not in (rig.site("site-a") / "model" / "README.md").read_text()
    for out, word in (rig.out, b"patient-7"), (sound.out, b"in-house"):
        files = (path for path in out.rglob("*") if path.is_file())
        holders = {path.relative_to(out).parts[2:3] for path in files if word in path.read_bytes()}
        assert holders == {("site.log",) if out == rig.out else ("in-house",)}


def test_training_that_keeps_ending_the_process_is_given_up(tmp_path, monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(job, "_export", lambda *_: seen.append(attempts.read_bytes()))
    attempts = tmp_path / ".in-house.attempts"
    for left_by_a_crash in b".", b"..":
        attempts.write_bytes(left_by_a_crash)
        job._attempt(None, tmp_path)
        assert not attempts.exists()
    assert seen == [b".."]
    assert "cut off 2 times" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gains", "clear"),
    [([0.02, 0.01, 0.02, 0.015], True), ([0.4, -0.2, 0.1, -0.1], False), ([0.9, 0.9], False)],
)
def test_only_a_gain_that_patients_agree_on_moves_the_blend(gains, clear):
    assert (in_house._clear_gain(np.array(gains), np.zeros(len(gains))) > 0) == clear


def at_a_large_site(tmp_path, monkeypatch, probe, own_is_better, **settings):
    """Train in-house where a whole round has several times the fewest steps."""
    monkeypatch.setattr("secure_fl.config.alone._usual_backbone", lambda _: "unet")
    gains = iter([float(own_is_better)])
    monkeypatch.setattr(in_house, "_clear_gain", lambda *_: next(gains, 0.0))
    made, trained = [], in_house._trained
    monkeypatch.setattr(in_house, "_trained", lambda own: made.append(own.config) or trained(own))
    config = tiny_study(model=probe, dp=DP, rounds=1, training={"fewest_steps": 2}, **settings)
    large = config.sites[0].model_copy(update={"data": "phantom:1:30"})
    rig = ran(tmp_path, config.model_copy(update={"sites": (large, *config.sites[1:])}))
    return rig.site("site-a"), [each.training.steps for each in made if "site-a" in each.site_names]


@pytest.mark.parametrize("size", [[16, 16], [16, 16, 8]])
def test_a_decoder_makes_up_for_the_steps_that_a_cpu_saves(tmp_path, monkeypatch, probe, size):
    site, steps = at_a_large_site(tmp_path, monkeypatch, probe, False, image_size=size)
    network = load_model(site / "in-house").network
    assert steps == [2] and network.share == 0.25
    assert isinstance(network.private, DecodedProbe)
    assert isinstance(load_model(site / "model").network, Probe)
    assert "a decoder" in (site / "in-house" / "README.md").read_text()

    config = tiny_study(image_size=size, patients=30)
    samples = load_site(config, config.sites[0]).train.samples
    images = torch.tensor(np.stack([each.image for each in samples]))
    labels = torch.tensor(np.stack([each.label for each in samples])).long()
    untrained = DecodedProbe(network.private.probe, config.outputs).eval()
    learnt, initial = (
        task_of(config).loss(each.by_decoder(each.encode(images)), labels)
        for each in (network.private, untrained)
    )
    assert learnt < 0.7 * initial


def test_where_the_probe_is_clearly_worse_no_step_is_saved(tmp_path, monkeypatch, probe):
    site, steps = at_a_large_site(tmp_path, monkeypatch, probe, True)
    network = load_model(site / "in-house").network
    assert steps == [2, None] and network.share == 0.5
    assert isinstance(network.private, Probe)


def test_a_probe_with_its_decoder_can_start_a_later_study(tmp_path, monkeypatch, probe):
    monkeypatch.setattr(in_house, "_SHARE_BESIDE_A_DECODER", 0.0)
    site, _ = at_a_large_site(tmp_path / "first", monkeypatch, probe, False)
    assert isinstance(load_model(site / "in-house").network, DecodedProbe)
    model = {"backbone": "probe", "weights": str(site / "in-house")}
    later = ran(tmp_path / "later", tiny_study(model=model, dp=DP, rounds=1))
    assert isinstance(load_model(later.site("site-a") / "model").network, DecodedProbe)
    assert (later.site("site-a") / "in-house").is_dir()
