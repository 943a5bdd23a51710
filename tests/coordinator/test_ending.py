"""The end of a study: restarts once sites have left, and agreeing on the global model."""

import shutil

import pytest

from secure_fl.federation.global_model import newest_global
from secure_fl.gate import site as gate
from secure_fl.gate.record import read_run_record
from secure_fl.protocol.position import Position
from secure_fl.storage.place import Endorsed
from secure_fl.storage.run_state import read_run_state
from tests.federation.harness import DriverKilled, Rig, amend_policy, entries, make_homes, once
from tests.studies import tiny_study


def only(*sites):
    return lambda exchange: "away" if exchange.party[-1] not in (*sites, ")") else None


def test_a_study_that_ended_on_spent_budgets_waits_only_for_sites_without_a_model(tmp_path):
    config = tiny_study(rounds=3, dp={"epsilon": 4, "steps": 1})
    policies = make_homes(config, epsilon_cap=8).values()
    Rig(tmp_path / "earlier").run(config)
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "position", 2)).coordinate(config)
    for policy in policies:
        amend_policy(policy, epsilon_cap=4)
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "finish", party="site-c")).coordinate(config)
    summary = Rig(tmp_path, only("c")).coordinate(config)
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("capped", 1)}


def test_the_end_needs_no_site_once_all_have_their_models(tmp_path):
    keys = make_homes(tiny_study())["site-a"].roster.values()
    config = tiny_study(rounds=1, at={index: {"key": key} for index, key in enumerate(keys)})
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "end")).coordinate(config)
    Rig(tmp_path, only()).coordinate(config)
    assert read_run_state(tmp_path).status == "finished"


def test_a_coordinator_goes_on_from_an_old_backup_of_its_folder(tmp_path):
    config, out, backup = tiny_study(rounds=4), tmp_path / "out", tmp_path / "backup"
    make_homes(config)
    with pytest.raises(DriverKilled):
        Rig(out, once("kills_driver", "position", 1)).coordinate(config)
    shutil.copytree(out, backup)
    with pytest.raises(DriverKilled):
        Rig(out, once("kills_driver", "position", 4)).coordinate(config)
    summary = Rig(backup).coordinate(config)
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("finished", 4)}


def test_a_site_that_returns_alone_exports_no_older_global_model(tmp_path):
    def away_from_round_2(exchange):
        ended = [each for each in rig.exchanges if each.at("finish")]
        if ended and not exchange.at("finish"):
            raise DriverKilled
        late = read_run_state(tmp_path).completed > 0
        return "away" if late and exchange.party == "site-d" else None

    config = tiny_study(4, global_model=True, screening="none", absence="continue")
    make_homes(config, allow_absence=True)
    with pytest.raises(DriverKilled):
        (rig := Rig(tmp_path, away_from_round_2, learners=None)).coordinate(config)
    (rig := Rig(tmp_path, only("d"), learners=None)).coordinate(config)
    assert "in round 2. site-d missed that round, and exported none" in rig.notices


@pytest.mark.parametrize("claim", [(1, 0, 1), (2, 0), (10**6, 0)])
def test_a_false_claim_to_a_global_model_does_not_displace_the_true_one(claim):
    positions = [Position(endorsed=each) for each in ((1, 0), claim, (1, 0))]
    config = tiny_study(global_model=True)
    assert newest_global(config, positions) == Endorsed(round=1, cohorts=(0,))


def test_one_sites_malformed_decision_does_not_cost_the_others_their_global_model(
    tmp_path, monkeypatch
):
    body, cuts = gate.decision_body, iter([None, -1, None])
    monkeypatch.setattr(gate, "decision_body", lambda *arguments: body(*arguments)[: next(cuts)])
    rig = Rig(tmp_path, once("kills_driver", "position", 2))
    with pytest.raises(DriverKilled):
        rig.simulate(tiny_study(global_model=True, screening="none"))
    for site in ("site-a", "site-c"):
        assert read_run_record(rig.site(site)).endorsed == Endorsed(round=1, cohorts=(0,))
    assert len(entries(rig.site("site-a"), "refused")) == 1
