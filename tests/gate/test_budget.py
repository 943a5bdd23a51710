"""A real site's lifetime budget: never spent unannounced, in vain, or twice."""

import shutil

import pytest
from pydantic import ValidationError

import secure_fl
from secure_fl.audit.evidence import gather
from secure_fl.audit.verify import verify
from secure_fl.cli.main import main
from secure_fl.config.rehearsal import rehearsed
from secure_fl.errors import ConfigError, RunError
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.codes import Refusal
from secure_fl.federation.steps import OpenSite
from secure_fl.gate.budget import check_budget
from secure_fl.privacy.budget import cap_share
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.opening import Sites
from secure_fl.storage.home import site_home
from secure_fl.storage.policy_file import load_policy
from tests.federation.harness import Rig, amend_policy, make_homes, run_folder
from tests.gate.driver import admit_at
from tests.privacy.sites import independent_epsilon
from tests.studies import tiny_study

TERMS = {"require_dp": True, "epsilon_cap": 8}


@pytest.fixture(autouse=True)
def homes(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))


def study(epsilon=4, **settings):
    usual = {"dp": {"epsilon": epsilon, "steps": 1, "sample_rate": 1}, "merge": "average"}
    return tiny_study(**usual | settings)


def charges(name="site-a"):
    ledger = read_ledger(site_home(name) / "ledger")
    return ledger.releases() if ledger else []


def log():
    return (site_home("site-a") / "site.log").read_text()


def test_a_study_that_one_sites_remaining_cap_cannot_afford_costs_nobody_anything(tmp_path):
    policies = make_homes(study(), **TERMS)
    Rig(tmp_path / "first").run(study())
    assert "spends 50% of the lifetime cap of 8" in log()
    spent = charges()
    amend_policy(policies["site-c"], epsilon_cap=5, data="no-such-folder")
    with pytest.raises(ConfigError, match=r"site-c refuses.*cannot pay for every round"):
        Rig(tmp_path / "second").run(study())
    assert charges() == charges("site-b") == charges("site-c") == spent
    share = cap_share(study(), "site-a", 8, spent)
    assert share.after == pytest.approx(independent_epsilon(spent * 2, 1e-5), abs=0.02)
    assert share.sentence in log()


def test_no_claim_of_completed_rounds_makes_an_unaffordable_study_affordable(tmp_path):
    policies = make_homes(study(), **TERMS)
    Rig(tmp_path).run(study())
    spent = charges()
    amend_policy(policies["site-a"], epsilon_cap=5)
    request = {"run": "20300101-000000-00000000", "config": without_paths(study(rounds=12))}
    with pytest.raises(ValidationError, match="completed"):
        OpenSite(**request, completed=11)
    with pytest.raises(Refusal, match="past the lifetime cap of 5"):
        Sites().open("site-a", OpenSite(**request))
    assert charges() == spent


def test_a_study_that_spends_the_entire_cap_can_be_resumed(tmp_path):
    make_homes(study(8), **TERMS)
    Rig(tmp_path / "out").run(study(8))
    home, run = site_home("site-a"), run_folder("site-a").name
    assert check_budget(study(8), load_policy(home), home, run) is None
    with pytest.raises(Refusal, match="past the lifetime cap of 8"):
        check_budget(study(8), load_policy(home), home, "another run")


def test_a_ledger_that_is_lost_or_older_than_a_run_stops_the_site(tmp_path):
    make_homes(study(), **TERMS)
    home = site_home("site-a")
    Rig(tmp_path / "first").run(study(rounds=1))
    shutil.copytree(home, tmp_path / "backup")
    Rig(tmp_path / "second").run(study(1, rounds=1))
    shutil.rmtree(home / "ledger")
    (home / "ledger.mark").unlink()
    with pytest.raises(RunError, match="site-a cannot use its privacy ledger"):
        Rig(tmp_path / "third").run(study(1, rounds=1))
    assert "is lost or too old" in log()
    assert not (home / "ledger").exists()
    shutil.copytree(tmp_path / "backup" / "ledger", home / "ledger")
    shutil.copy(tmp_path / "backup" / "ledger.mark", home)
    with pytest.raises(RunError, match="site-a cannot use its privacy ledger"):
        Rig(tmp_path / "fourth").run(study(1, rounds=1))


def test_a_site_that_trained_under_dp_sends_no_scores_of_those_patients(tmp_path):
    policy = make_homes(study(), **TERMS, share_metrics=True)["site-a"]
    testing, home = study(sites=4, dp=None, at={0: {"role": "test_only"}}), site_home("site-a")
    check_budget(testing, policy, home)
    Rig(tmp_path).run(study(rounds=1))
    with pytest.raises(Refusal, match="without noise"):
        check_budget(testing, policy, home)
    check_budget(testing, policy.model_copy(update={"share_metrics": False}), home)


def test_a_site_checks_the_limits_itself():
    config = study(dp={"epsilon": 1, "clip_norm": 1e-32})
    make_homes(config, **TERMS)
    with pytest.raises(Refusal, match=r"dp\.clip_norm: cannot be 1e-32"):
        admit_at("site-a", config)


def test_a_rehearsal_of_the_approved_study_touches_neither_data_nor_ledger(tmp_path):
    own = {"data": "no-such-folder", "part": "1/50", "label_map": {0: "background", 9: "organ"}}
    own["layout"] = {"image": "{patient}/ct.png", "label": "{patient}/mask.png"}
    config = study(8, at=dict.fromkeys(range(3), own))
    make_homes(config, **TERMS, configurations=(config.digest().hex(),))
    for out in ("first", "second"):
        summary = Rig(tmp_path / out).run(rehearsed(config))
        assert (summary.rounds_completed, summary.synthetic) == (2, True)
    home = site_home("site-a")
    assert not any(
        (home / name).exists() for name in ("ledger", "ledger.mark", "split.json", "runs")
    )
    folder = next((home / "rehearsals").iterdir())
    assert secure_fl.make_extract(folder, tmp_path / "extract.json").exists()
    audit = secure_fl.audit_run(folder, leakage=False)
    assert audit.passed
    assert audit.synthetic
    assert "lifetime cap" not in str(audit.who_could_learn)
    assert verify(gather(tmp_path / "first")).synthetic == config.site_names


def test_a_site_does_not_sum_with_cohort_mates_that_only_rehearse(tmp_path):
    def only_the_mates_rehearse(exchange):
        if exchange.party == "site-a" and "config" in exchange.request:
            exchange.request["config"]["rehearsal"] = False

    make_homes(study(), **TERMS)
    with pytest.raises(ConfigError, match="site-a"):
        Rig(tmp_path / "out", only_the_mates_rehearse).run(rehearsed(study()))
    assert not charges()


@pytest.mark.parametrize(
    "settings",
    [
        {"preprocessing": {"fit": "patches", "spacing": [0.001, 0.001], "window": [-160, 240]}},
        {"task": "classification", "classes": list("abcdefg"), "channels": 2},
        {"task": "multilabel", "classes": list("abc")},
    ],
)
def test_a_simulation_rehearses_without_the_data(tmp_path, capsys, settings):
    config = study(rounds=1, sites=1, at={0: {"data": "no-such-folder"}}, **settings)
    (tmp_path / "study.yaml").write_text(config.model_dump_json())
    arguments = ["--set", "seed=1", str(tmp_path / "study.yaml"), "--rehearse"]
    assert main(["simulate", *arguments, "--out", str(tmp_path / "out")]) == 0
    assert "All images are synthetic" in capsys.readouterr().out
    assert secure_fl.audit_run(tmp_path / "out", leakage=False).passed


@pytest.mark.parametrize(
    ("rehearse", "words"),
    [(False, "100% of the starter policy's lifetime cap"), (True, "rehearsal")],
)
def test_the_start_of_a_real_study_says_what_it_spends(
    tmp_path, monkeypatch, capsys, rehearse, words
):
    monkeypatch.setattr("secure_fl.actors.engines.run_study", lambda *_, **__: None)
    secure_fl.run(study(8), out=tmp_path, rehearse=rehearse)
    assert words in capsys.readouterr().out


def test_a_range_that_clips_most_moments_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"quantisation\.moments.*Raise"):
        Rig(tmp_path).simulate(tiny_study(quantisation={"moments": 1e-3}))
