"""A study that configures itself is resumed, amended and restored like any other."""

import shutil

import pytest

import secure_fl
from secure_fl.config.plan import Plan
from secure_fl.errors import ConfigError, InputError, SecureFLError
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.resumed import from_agreed
from secure_fl.federation.steps import OpenSite
from secure_fl.operations.decisions import revoke
from secure_fl.operations.studies import list_studies
from secure_fl.planning.complete import completed, unplanned
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.running import _still_due
from secure_fl.site.stored_settings import with_plan
from secure_fl.storage.home import site_home
from secure_fl.storage.run_state import read_run_state, write_run_state
from secure_fl.storage.site_state import read_site_state
from tests.federation.harness import (
    DriverKilled,
    Rig,
    amend_policy,
    damage_first_sum,
    make_homes,
    once,
    run_folder,
)
from tests.federation.test_survey import SURVEY, failures, study
from tests.gate.test_restored import DP, restored_run
from tests.studies import site_name


@pytest.fixture(autouse=True)
def _small_plan_with_a_large_batch(monkeypatch):
    plan = Plan(image_size=(16, 16), batch_size=8)
    monkeypatch.setattr("secure_fl.site.stored_settings.plan_from", lambda *_: plan)


def charges(site):
    return [each.release.kind for each in read_ledger(site_home(site) / "ledger").entries]


def approve(config):
    for site in config.sites:
        secure_fl.approve(config, site=site.name, data=site.data, loosen=True)


def test_a_planned_batch_may_be_above_the_default_and_may_then_shrink(tmp_path):
    for round_, batch in enumerate([{}, {"batch_size": 2}], 1):
        config = study(rounds=3, training={"steps": 2, **batch}, planning={"hours": 2})
        with pytest.raises(DriverKilled):
            Rig(tmp_path, once("kills_driver", "contribute", round_)).simulate(config, round_ > 1)
        begun = read_site_state(tmp_path / "sites" / "site-a").config
        assert begun.training.batch_size == batch.get("batch_size", 8)
        assert unplanned(begun).digest() == config.digest()
    with pytest.raises(ConfigError, match="batch_size"):
        Rig(tmp_path).simulate(study(rounds=3, training={"steps": 2, "batch_size": 9}), True)


def test_the_file_of_a_smaller_batch_is_one_approval_which_can_be_revoked(tmp_path):
    keys = {i: {"key": secure_fl.keygen(site_name(i)).split()[1]} for i in range(3)}
    approve(first := study(rounds=2, at=keys))
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "position", 2)).run(first)
    smaller, home = study(rounds=2, at=keys, training={"steps": 2, "batch_size": 2}), "site-a"
    with pytest.raises(SecureFLError, match="site-a"):
        Rig(tmp_path).run(smaller, resume=True)
    approve(smaller)
    hashes = {each.digest().hex() for each in (first, smaller)}
    assert {each.hash for each in list_studies(site_home(home))} == hashes
    for file in smaller, from_agreed(smaller.agreed()):  # As `join` and `serve` have it.
        enrolment = Enrolment(home, file, site_home(home), driven=True).resuming()
        enrolment.admit()
        assert (enrolment.study, enrolment.config.image_size) == (smaller.digest().hex(), (16, 16))
    assert Rig(tmp_path).run(smaller, resume=True).rounds_completed == 2
    assert failures(run_folder(home)) == []
    revoke(site_home(home), enrolment.study)
    with pytest.raises(SecureFLError, match="revoked"):
        enrolment.admit()


def test_a_study_that_differs_from_its_plan_does_not_pass_for_the_approved_one():
    planned = completed(study(), Plan(image_size=(16, 16)))
    assert unplanned(planned).digest() == study().digest()
    changed = planned.model_copy(update={"image_size": (32, 32)})
    assert unplanned(changed).digest() == changed.digest()


def test_more_rounds_need_the_longer_file_listed_and_not_beforehand(tmp_path):
    short, long = (study(rounds=rounds) for rounds in (1, 2))
    policies = make_homes(short, configurations=(short.digest().hex(), long.digest().hex()))
    Rig(tmp_path).run(short)
    with pytest.raises(SecureFLError):
        Rig(tmp_path).run(long, resume=True)
    assert "listed both lengths" in (site_home("site-a") / "site.log").read_text()
    for policy in policies.values():
        amend_policy(policy, configurations=(long.digest().hex(),))
    assert Rig(tmp_path).run(long, resume=True).rounds_completed == 2


def test_a_run_that_stops_in_its_survey_has_no_model_and_resumes_without_paying_again(tmp_path):
    make_homes(config := study(dp=DP), epsilon_cap=8)
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "close_turn", **SURVEY)).run(config)
    with pytest.raises(InputError, match="no round is stored"):
        secure_fl.finish(run_folder("site-a"))
    ledger, run = read_ledger(site_home("site-a") / "ledger"), run_folder("site-a").name
    assert [each.kind for each in _still_due(config, "site-a", ledger, run)] == ["gradients"]
    assert Rig(tmp_path).run(config, resume=True).rounds_completed == 1
    assert charges("site-a") == ["survey", "gradients"]


def test_a_home_from_before_the_survey_is_charged_for_it_again(tmp_path):
    config = study(rounds=3, dp=DP)
    restored_run(tmp_path, config, 0, once("kills_driver", "position", 3)).run(config, resume=True)
    assert charges("site-a") == charges("site-b") == ["survey", *["gradients"] * 3]


def test_a_site_that_is_added_to_a_planned_run_takes_its_plan(tmp_path):
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "position", 2)).simulate(study(rounds=2))
    assert Rig(tmp_path).simulate(study(4, rounds=2), resume=True).sites["site-d"].rounds == 2


def test_a_coordinator_that_has_lost_the_plan_has_it_from_the_sites(tmp_path):
    make_homes(config := study(rounds=2))
    out = tmp_path / "out"
    with pytest.raises(DriverKilled):
        Rig(out, once("kills_driver", "position", 2)).coordinate(config)
    taken_up = {"config": config, "completed": 0, "held": {}, "vouchers": {}}
    state = read_run_state(out).model_copy(update=taken_up)
    shutil.rmtree(out)
    out.mkdir()
    write_run_state(out, state)

    def as_join_does(exchange):
        if exchange.at("open_site", slot=None):
            request, folder = OpenSite(**exchange.request), run_folder(exchange.party)
            exchange.request["config"] = without_paths(with_plan(config, request, folder))

    assert Rig(out, as_join_does).coordinate(config).rounds_completed == 2


def test_a_survey_whose_sum_is_damaged_is_summed_again(tmp_path):
    damaged = set()

    def meddle(exchange):
        if exchange.at("merge", **SURVEY) and exchange.party not in damaged:
            damaged.add(exchange.party)
            damage_first_sum(exchange)

    config = study(4, at={3: {"role": "test_only"}})
    assert Rig(tmp_path, meddle).simulate(config).rounds_completed == 1
    assert len(damaged) == 4


@pytest.mark.parametrize("sites", [1, 2])
def test_one_or_two_sites_plan_and_hear_where_they_stand_apart(tmp_path, monkeypatch, sites):
    monkeypatch.setattr("secure_fl.planning.report.stands_apart", lambda *_: ["It is odd."])
    rig = Rig(tmp_path)
    assert rig.simulate(study(sites, allow_peer_visibility=True)).rounds_completed == 1
    assert "site-a: It is odd." in rig.notices
    assert "Warning: It is odd." in str(secure_fl.status(rig.site("site-a")))
