import json

import numpy as np
import pytest
from pydantic import ValidationError
from safetensors.numpy import load_file

import secure_fl
from secure_fl.errors import ConfigError
from secure_fl.federation.global_model import accepted_by_most
from secure_fl.models.build import build_network
from secure_fl.protocol.decisions import Decision
from secure_fl.simulation.faulty_learner import FaultyLearner
from secure_fl.training.parameters import Parameters
from tests.federation.harness import Rig, damage_first_sum, entries, once
from tests.studies import TINY_UNET, tiny_study


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def one_model(rig, config):
    first, *others = (files(rig.site(name) / "global") for name in config.site_names)
    assert "weights.safetensors" in first
    assert all(other == first for other in others)


def test_it_is_the_same_at_every_site_and_the_mean_of_the_last_updates(tmp_path):
    at = {0: {"shift": "blur"}, 6: {"role": "test_only"}}
    config = tiny_study(7, at=at, global_model=True, screening="none")
    rig = Rig(tmp_path, learners=None)
    summary = rig.simulate(config)
    one_model(rig, config)
    updates = [load_file(rig.site(n) / "update.safetensors")["(update)"] for n in config.site_names]
    network = build_network(config)
    parameters = Parameters(network)
    exported = secure_fl.load_model(rig.site("site-a") / "global", "cpu").network
    network.load_state_dict(exported.state_dict())
    assert np.abs(parameters.read() - np.mean(updates[:6], axis=0)).max() < 2e-4
    for name, site in summary.sites.items():
        own = json.loads((rig.site(name) / "evaluation-global.json").read_text())
        assert site.metrics["global"]["dice"] == own["summary"]["dice"]

    audit = secure_fl.audit_run(tmp_path, leakage=False)
    assert audit.passed
    table = json.loads((tmp_path / "every-model.json").read_text())["scores"]
    assert list(table) == [*config.site_names, "(global)"]
    for name, site in summary.sites.items():
        assert table[name][name] == pytest.approx(site.metrics["dice"])
        assert table["(global)"][name] == pytest.approx(site.metrics["global"]["dice"])
    assert "Every model at every site" in (tmp_path / "report.html").read_text()


class _Broken(FaultyLearner):
    def _observe(self, weights=None):
        broken = weights is not None and np.abs(weights).max() > 0.2
        return super()._observe(weights * np.float32("nan") if broken else weights)


def test_a_sum_that_most_sites_rejected_is_left_out(tmp_path):
    visible = {"cohort_size": 1, "allow_peer_visibility": True}
    config = tiny_study(3, at={2: {"fault": "sign_flip"}}, global_model=True, **visible)
    rig = Rig(tmp_path, learners=_Broken)
    rig.simulate(config)
    for name in config.site_names[:2]:
        assert entries(rig.site(name), "global_model") == [{"round": 2, "cohorts": [0, 1]}]
    one_model(rig, config)


def test_withheld_decisions_and_testers_never_make_a_majority():
    config = tiny_study(5, at={4: {"role": "test_only"}}, cohort_size=4)

    def accepted(*sites):
        return accepted_by_most(config, {s: Decision(s, 1, {0: True}) for s in sites})

    assert accepted("site-a", "site-b", "site-e") == ()
    assert accepted("site-a", "site-b", "site-c") == (0,)


@pytest.mark.parametrize(("step", "round_"), [("endorse", 2), ("finish", None)])
def test_a_site_that_dies_at_the_end_still_exports_the_same_model(tmp_path, step, round_):
    config = tiny_study(global_model=True, screening="none")
    meddle = once("dies_before", step, round_, "site-b")
    rig = Rig(tmp_path, meddle, learners=None)
    rig.simulate(config)
    assert meddle.struck()
    one_model(rig, config)


def test_a_site_that_missed_its_round_exports_none_and_the_driver_says_so(tmp_path):
    config = tiny_study(global_model=True, screening="none")
    rig = Rig(tmp_path, lambda e: "dies_before" if e.at("endorse", 2, "site-b") else None, None)
    summary = rig.simulate(config)
    assert [(rig.site(name) / "global").exists() for name in config.site_names] == [1, 0, 1]
    assert "global" not in summary.sites["site-b"].metrics
    assert "site-b missed that round" in rig.notices


@pytest.mark.parametrize(
    ("round_", "victims", "endorsed", "without"),
    [(1, "a", 2, ""), (1, "abc", 2, ""), (2, "abc", 1, ""), (2, "a", 2, "a")],
)
def test_a_damaged_sum_gives_new_keys_and_the_study_finishes(
    tmp_path, round_, victims, endorsed, without
):
    def damage(exchange):
        if exchange.at("merge", round_) and exchange.party[-1] in victims:
            damage_first_sum(exchange)

    config, rig = tiny_study(global_model=True, screening="none"), Rig(tmp_path, damage, None)
    summary = rig.simulate(config)
    assert rig.notices.count("failed its tag") == len(victims)
    assert "tried again" not in rig.notices
    for name, site in summary.sites.items():
        assert (site.status, site.rounds) == ("finished", 2)
        assert len(entries(rig.site(name), "epoch")) == 1 + (round_ < 2)
        exported = [each["round"] for each in entries(rig.site(name), "global_model")]
        assert exported == ([] if name[-1] in without else [endorsed])
    assert len({path.read_bytes() for path in tmp_path.glob("sites/*/global/weights.*")}) == 1


@pytest.mark.parametrize(
    "settings",
    [{"merge": "none"}, {"merge": "fca_binary"}, {"model": TINY_UNET | {"local": ["output"]}}],
)
def test_weights_that_stay_at_a_site_rule_it_out(settings):
    with pytest.raises(ValidationError, match=r"global_model: .* keeps weights at each site"):
        tiny_study(global_model=True, **settings)


def test_statistics_that_stay_at_a_site_rule_it_out():
    model = TINY_UNET | {"arguments": TINY_UNET["arguments"] | {"norm": "batch"}}
    with pytest.raises(ConfigError, match="so the global model would have none"):
        build_network(tiny_study(global_model=True, model=model))
