"""A study without `image_size`: its survey is one secure sum, and every site plans for itself."""

import json

import pytest

import secure_fl
from secure_fl.config.plan import Plan
from secure_fl.errors import ConfigError, RunError
from secure_fl.gate.record import read_run_record
from secure_fl.planning.complete import completed
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
from secure_fl.storage.run_state import read_run_state
from secure_fl.storage.site_state import read_site_state
from tests.federation.harness import DriverKilled, Rig, entries, make_homes, once, run_folder
from tests.studies import tiny_study

SURVEY = {"round_": 0, "slot": 2}
SMALLER = {"image_size": [32, 32]}


def study(sites=3, **settings):
    return tiny_study(sites, **{"image_size": [], "rounds": 1, "merge": "average", **settings})


def failures(folder):
    findings = secure_fl.audit_run(folder, leakage=False).findings
    return [each.text for each in findings if each.level == "failure" or each.code == "plan"]


def test_every_site_trains_with_the_plan_that_it_worked_out_and_the_run_audits(tmp_path):
    config, rig = study(), Rig(tmp_path, learners=None)
    secure_fl.plan(config, out=tmp_path)
    assert rig.simulate(config).rounds_completed == 1
    planned = read_run_state(tmp_path).config
    assert (planned.image_size, planned.model) == ((64, 64), config.model)
    assert json.loads((tmp_path / "survey.json").read_text())["plan"]["image_size"] == [64, 64]
    totals = {(rig.site(name) / "survey.json").read_text() for name in config.site_names}
    assert len(totals) == 1
    for name in config.site_names:
        assert read_run_record(rig.site(name)).plan == planned.planning.plan
        assert read_site_state(rig.site(name)).config.digest() == planned.digest()
    assert failures(tmp_path) == []


def test_a_survey_leaves_as_ciphertext_whose_size_does_not_depend_on_the_data(tmp_path):
    rig = Rig(tmp_path, once("kills_driver", "close_turn", **SURVEY))
    with pytest.raises(DriverKilled):
        rig.simulate(study(at={0: {"data": "phantom:1:40"}}))
    uploads = [b"".join(each.parcel) for each in rig.exchanges if each.at("contribute", **SURVEY)]
    assert len(uploads) == 3
    assert max(map(len, uploads)) < 1.01 * min(map(len, uploads))
    # The histograms are nearly all zeros.
    assert all(upload.count(bytes(16)) < 3 for upload in uploads)
    assert not any(b"plan" in (each.reply or b"") for each in rig.exchanges)


@pytest.mark.parametrize("fate", ["dies_before", "dies_after"])
@pytest.mark.parametrize("step", ["contribute", "merge"])
def test_a_site_that_dies_in_the_survey_costs_nothing_twice(tmp_path, fate, step):
    config = study(dp={"epsilon": 8, "steps": 1})
    rig = Rig(tmp_path, meddle := once(fate, step, party="site-b", **SURVEY))
    assert rig.simulate(config).sites["site-b"].rounds == 1
    assert meddle.struck()
    for name in config.site_names:
        ledger = read_ledger(rig.site(name) / "ledger")
        assert [each.release.kind for each in ledger.entries].count("survey") == 1
        assert 7 < epsilon(ledger.releases(), 1e-5) <= 8
    assert failures(tmp_path) == []


def test_a_planned_run_is_resumed_and_extended_with_its_own_file(tmp_path):
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "contribute", 1)).simulate(study())
    rig = Rig(tmp_path)
    assert rig.simulate(study(), resume=True).rounds_completed == 1
    assert rig.simulate(study(rounds=2), resume=True).rounds_completed == 2
    assert not any(each.at("contribute", **SURVEY) for each in rig.exchanges)
    with pytest.raises(ConfigError, match="belongs to the run"):
        Rig(tmp_path / "other").simulate(read_run_state(tmp_path).config)


def test_a_site_that_missed_the_total_takes_the_plan_from_its_peers(tmp_path):
    config = study()
    make_homes(config, configurations=(config.digest().hex(),))
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "merge", party="site-b", **SURVEY)).coordinate(config)
    assert Rig(tmp_path).coordinate(config).sites["site-c"].rounds == 1
    assert read_run_record(run_folder("site-c")).plan is None
    assert read_site_state(run_folder("site-c")).config.image_size == (64, 64)


def lying(config, plan, settings):
    """A driver that opens every site with other settings than the survey gave."""

    def meddle(exchange):
        if exchange.request["step"] == "open_site" and exchange.request["config"]["image_size"]:
            sent = exchange.request["config"]
            forged = completed(config, Plan(**sent["planning"]["plan"] | plan))
            exchange.request["config"] = forged.model_dump(mode="json") | settings

    return meddle


@pytest.mark.parametrize(("plan", "settings"), [(SMALLER, {}), ({}, SMALLER)])
def test_a_site_refuses_settings_that_its_own_total_does_not_give(tmp_path, plan, settings):
    config = study()
    make_homes(config, configurations=(config.digest().hex(),))
    with pytest.raises(RunError):
        Rig(tmp_path, lying(config, plan, settings)).run(config)
    assert "not those that the survey gave" in (site_home("site-a") / "site.log").read_text()
    assert not entries(run_folder("site-a"), "update_stored")


def test_a_coordinator_cannot_skip_the_survey_and_choose_the_plan(tmp_path, monkeypatch):
    config = study()
    make_homes(config, configurations=(config.digest().hex(),))
    monkeypatch.setattr("secure_fl.coordinator.survey._agreed", lambda _: Plan(image_size=(8, 8)))
    with pytest.raises(RunError):
        Rig(tmp_path).run(config)
    for name in config.site_names:
        assert read_site_state(run_folder(name)).config.needs_survey
    assert "Too few sites have signed" in (site_home("site-a") / "site.log").read_text()


@pytest.mark.parametrize("lie", ["one voucher twice", "another plan"])
def test_a_site_without_the_total_opens_only_with_a_plan_that_two_have_signed(tmp_path, lie):
    make_homes(config := study())
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "merge", party="site-b", **SURVEY)).run(config)

    def meddle(exchange):
        if exchange.party != "site-c" or not exchange.request.get("config", {}).get("image_size"):
            return
        if lie == "another plan":
            lying(config, SMALLER, {})(exchange)
        else:
            exchange.request["vouchers"]["site-b"] = exchange.request["vouchers"]["site-a"]

    with pytest.raises(RunError, match="site-c"):
        Rig(tmp_path, meddle).run(config, resume=True)
    assert "Too few sites have signed" in (site_home("site-c") / "site.log").read_text()
    assert read_site_state(run_folder("site-c")).config.needs_survey
