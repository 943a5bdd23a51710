"""What a real site refuses, whatever the driver says."""

import json

import pytest

from secure_fl.cli.main import main
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation import steps
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.refusals import read_refusals
from secure_fl.jobs.stored_update import read_update
from secure_fl.privacy.ledger import read_ledger
from secure_fl.protocol.wire import parse
from secure_fl.storage.home import site_home
from tests.federation.harness import Rig, amend_policy, entries, host, states
from tests.gate.driver import RUNS, Driver, restated
from tests.protocol.kit import forge_sum, shift_sum
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 1}


@pytest.fixture
def make(tmp_path):
    drivers = []

    def make(sites=3, terms=None, **settings):
        config = tiny_study(sites, **{"rounds": 12, "screening": "none"} | settings)
        drivers.append(Driver(tmp_path, config, **terms or {}))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.host.close()


def charged(site):
    ledger = read_ledger(site_home(f"site-{site}") / "ledger")
    return [entry.round for entry in ledger.entries if entry.release.kind == "gradients"]


def test_asked_again_a_site_sends_the_same_update_without_training_or_paying(make):
    driver = make(dp=DP)
    for merged in ("", "a", "abc"):
        driver.start("abc")
        _, uploads = driver.train("abc", 1)
        driver.merge(merged, 1, forge_sum(uploads, 3))
    assert [charged(site) for site in "abc"] == [driver.rounds_trained("a")] * 3 == [[1]] * 3
    # Site a opened the sum in two epochs, and would have stopped had the two differed.
    assert driver.train("abc", 2)[0] == ["ready"] * 3
    assert [each["round"] for each in entries(driver.folder("a"), "merged")] == [1]


def test_a_site_never_goes_back_behind_its_last_upload(make):
    driver = make()
    driver.start("abc")
    driver.play("abc", 1)
    driver.train("abc", 2)
    driver.start("abc")
    assert driver.train("abc", 1) == (["passed"] * 3, [])
    assert driver.rounds_trained("a") == [1, 2]


@pytest.mark.parametrize("lost", ["update.safetensors", "record.json", "journal.*"])
def test_a_site_that_has_lost_what_it_stored_does_not_train_the_round_again(make, lost):
    driver = make()
    driver.start("abc")
    driver.train("abc", 1)
    for path in driver.folder("a").glob(lost):
        path.unlink()
    assert driver.open("a") == ["damaged"]


def test_a_round_is_never_summed_for_two_sets_of_members(make):
    driver = make(4, {"allow_absence": True}, absence="continue")
    driver.start("abcd")
    driver.play("abcd", 1)
    driver.epoch("abc")
    assert driver.train("abc", 1) == (["regrouped"] * 3, [])
    driver.play("abc", 2)


def test_a_site_that_hides_its_earlier_upload_gets_no_second_sum_from_its_mates(make):
    driver = make(4, {"allow_absence": True}, absence="continue")
    driver.start("abcd")
    driver.play("abcd", 1)
    driver.epoch("abc")
    claims = tuple(restated(each, readiness="ready") for each in driver.positions("abc", 1))
    assert driver.train("abc", 1, claims)[1] == []


def test_sites_of_different_runs_form_no_epoch(make):
    driver = make()
    driver.open("a", RUNS[0])
    driver.open("bc", RUNS[1])
    assert driver.epoch("abc") == ["mismatch"] * 3


def test_a_site_alone_in_an_epoch_waits_and_spends_nothing(make):
    driver = make(dp=DP)
    driver.start("a")
    for round_ in range(1, 13):
        assert driver.train("a", round_)[1] == []
        driver.merge("a", round_)
    assert charged("a") == driver.trainings == []
    assert entries(driver.folder("a"), "held_back")


def test_a_site_whose_sums_are_withheld_waits_after_three_rounds_until_it_is_cleared(make):
    driver = make()
    driver.start("abc")
    said = [driver.train("abc", round_)[0][0] for round_ in range(1, 6)]
    assert said == ["ready", "ready", "ready", "waiting", "waiting"]
    driver.start("abc")
    assert driver.train("abc", 6) == (["waiting"] * 3, [])
    assert [main(["clear", f"site-{site}"]) for site in "abc"] == [0, 0, 0]
    driver.play("abc", 6)
    assert len(entries(driver.folder("a"), "cleared")) == 1


def test_sums_forged_with_one_sites_keys_do_not_keep_a_site_training_while_a_mate_idles(make):
    driver = make()
    driver.start("abc")
    for round_ in range(1, 6):
        if len(driver.train("ac", round_, driver.positions("abc", round_))[1]) == 2:
            driver.merge("ac", round_, driver.forged("c", 1))
    assert driver.rounds_trained("a") == [1, 2, 3]


def test_sites_do_not_jump_to_a_late_round_on_one_mates_word(make):
    driver = make()
    driver.start("abc")
    *honest, last = driver.positions("abc", 12)
    assert driver.train("ab", 12, (*honest, restated(last, reached=11))) == (["waiting"] * 2, [])


def test_a_site_that_is_lured_to_a_late_round_to_train_alone_never_uploads_that_update(make):
    driver = make()
    driver.start("abc")
    *honest, last = driver.positions("abc", 12)
    driver.train("ab", 12, (*honest, restated(last, readiness="capped")))
    assert driver.rounds_trained("a") == [12]
    assert driver.train("ab", 12, (*honest, last)) == (["retired"] * 2, [])


def test_a_site_far_ahead_of_all_its_mates_waits_for_them_to_catch_up(make):
    driver = make(6)
    driver.start("abcdef")

    def play(first, round_):
        said, own = driver.train(first, round_, driver.positions("abc", round_))
        total = forge_sum(driver.train("def", round_)[1], 3)
        driver.merge("abcdef", round_, total, cohort=1)
        return said, len(own)

    # Its mates sign that they are ready, but are never asked to train.
    assert [play("a", round_)[0] for round_ in range(1, 6)] == [["ready"]] * 4 + [["waiting"]]
    assert play("abc", 6) == (["waiting", "ready", "ready"], 2)
    assert play("abc", 7) == (["ready"] * 3, 3)


@pytest.mark.parametrize(
    ("trained", "expected"), [("a", ["waiting", "ready", "ready"]), ("abc", ["ready"] * 3)]
)
def test_early_rounds_are_not_summed_with_mates_that_only_train_late(make, trained, expected):
    driver = make(6, rounds=6, training={"steps": 1, "schedule": "cosine"})
    driver.start("abcdef")
    for round_ in range(1, 6):
        if round_ <= 2 or trained == "abc":
            driver.train(trained, round_, driver.positions("abc", round_))
        # True sums of the other cohort carry all three along, whether or not they train.
        driver.merge("abcdef", round_, forge_sum(driver.train("def", round_)[1], 3), cohort=1)
    said, uploads = driver.train("abc", 6)
    assert (said, len(uploads)) == (expected, expected.count("ready"))


def test_a_mate_that_missed_a_sum_and_is_back_for_the_last_round_stops_nobody(make):
    driver = make(6, rounds=4, training={"steps": 1, "schedule": "cosine"})
    driver.start("abcdef")
    driver.merge("ab", 1, forge_sum(driver.train("abc", 1)[1], 3))
    for round_ in (2, 3):
        driver.train("ab", round_)
        driver.merge("abdef", round_, forge_sum(driver.train("def", round_)[1], 3), cohort=1)
    assert driver.train("abc", 4)[0] == ["ready"] * 3


def test_a_site_that_trains_on_alone_never_uploads_again(make):
    driver = make()
    driver.start("abc")
    for round_ in range(1, 6):
        *honest, last = driver.positions("abc", round_)
        assert driver.train("a", round_, (*honest, restated(last, readiness="capped")))[1] == []
    assert driver.rounds_trained("a") == [1, 2, 3, 4, 5]
    assert driver.train("a", 6, driver.positions("abc", 6)) == (["retired"], [])


def test_two_sums_for_one_round_stop_the_cohort_until_its_operators_clear_it(make):
    driver = make()
    driver.start("abc")
    _, uploads = driver.train("abc", 1)
    driver.merge("a", 1, driver.forged("c", 1))
    driver.merge("bc", 1, forge_sum(uploads, 3))
    assert driver.train("abc", 2) == (["stopped"] * 3, [])
    assert entries(driver.folder("a"), "sums_differed") == [{"round": 1}]
    for site in "abc":
        main(["clear", f"site-{site}"])
    driver.play("abc", 2)


def test_positions_of_another_round_or_epoch_are_refused(make):
    driver = make()
    driver.start("abc")
    stale = driver.positions("abc", 1)
    assert driver.train("a", 2, stale)[0] == ["protocol"]
    driver.start("abc")
    assert driver.train("a", 1, stale)[0] == ["protocol"]
    assert driver.trainings == []


def test_strikes_outlast_the_run_and_only_the_operator_clears_them(make, capsys):
    driver, banned = make(), []
    for run in RUNS:
        driver.start("abc", run)
        wrong = shift_sum(forge_sum(driver.train("abc", 1)[1], 3), 3, [1])
        banned += [driver.merge("a", 1, wrong)[0].failed_tag.banned]
    assert banned == [False, True]
    driver.start("abc", "20260101-000000-22222222")
    assert driver.train("abc", 1) == (["stopped", "waiting", "waiting"], [])
    assert main(["clear", "site-a"]) == 0
    assert "Cleared 2 against the cohort site-a, site-b, site-c" in capsys.readouterr().out
    driver.play("abc", 1)
    assert main(["clear", "site-z"]) == 2


def test_strikes_that_release_0_1_0_kept_for_each_run_are_added_up(make):
    driver = make()
    for run in RUNS:
        driver.folder("a", run).mkdir(parents=True)
        kept = {"version": 1, "failures": {"site-a+site-b+site-c": 1}, "saturated": {}}
        (driver.folder("a", run) / "strikes.json").write_text(json.dumps(kept))
    driver.start("abc", "20260101-000000-22222222")
    assert driver.train("abc", 1)[0][0] == "stopped"


@pytest.mark.parametrize("content", [None, "", '{"version": 1, "failures": {"a": -1}}'])
def test_lost_or_damaged_strikes_are_not_taken_for_none(make, content):
    driver = make()
    driver.start("abc")
    driver.merge("a", 1, shift_sum(forge_sum(driver.train("abc", 1)[1], 3), 3, [1]))
    path = site_home("site-a") / "strikes" / "strikes.json"
    path.unlink() if content is None else path.write_text(content)
    assert driver.open("a") == ["damaged"]
    assert main(["clear", "site-a"]) == 0
    assert driver.open("a") == ["ok"]


def test_a_finished_run_cannot_be_reopened_a_round_back_nor_trained_on(make):
    driver = make(rounds=3)
    driver.start("abc")
    for round_ in (1, 2):
        driver.play("abc", round_)
    result = driver.ask("a", steps.Finish(round=2))[0].metrics

    def files():
        paths = (*driver.folder("a").glob("checkpoints/*"), *driver.folder("a").glob("model/*"))
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    before = files()
    assert driver.open("a", completed=1) == ["finished"]
    for step in (steps.Finish(round=1), steps.Train(round=3), steps.MergeSums(round=2)):
        driver.open("abc", completed=2)
        driver.epoch("abc")
        assert driver.ask("a", step)[0].code == "finished"
    driver.open("a", completed=2)
    assert driver.ask("a", steps.Finish(round=2))[0].metrics == result
    assert files() == before


def test_an_unfinished_site_does_not_finish_behind_its_last_upload(make):
    driver = make()
    driver.start("abc")
    driver.train("abc", 1)
    assert driver.ask("a", steps.Finish(round=0))[0].code == "protocol"


@pytest.mark.parametrize("simulated", [True, False])
@pytest.mark.parametrize("name", ["../elsewhere", "site-a/../../elsewhere", "", ".", "a\n", None])
def test_a_party_name_cannot_reach_outside_the_home(tmp_path, monkeypatch, simulated, name):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "sites"))
    for folder in ("sites/site-a", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere" / "problem.txt").write_text("kept")
    before = sorted(tmp_path.rglob("*"))
    request = steps.OpenSite(run=RUNS[0], config=without_paths(tiny_study()), completed=0, held=0)
    party = str(tmp_path / "elsewhere") if name is None else name
    raw, _ = host(tmp_path, simulated, own_process=True).call(
        party, request.model_dump_json().encode(), ()
    )
    assert json.loads(raw)["code"] == "protocol"
    assert sorted(tmp_path.rglob("*")) == before


def varied(config, **site_a):
    sites = [config.sites[0].model_dump() | site_a, *(s.model_dump() for s in config.sites[1:])]
    return StudyConfig.model_validate(config.model_dump() | {"sites": sites})


def test_with_pinned_configurations_other_jobs_read_no_data_and_are_journalled(make, monkeypatch):
    driver = make()
    amend_policy(driver.policies["site-a"], configurations=(driver.config.digest().hex(),))
    monkeypatch.delattr("secure_fl.data.site.survey_site")
    jobs = [varied(driver.config, part=f"{number}/8") for number in (1, 2)]
    for job in (jobs[0], *jobs):
        assert driver.open("a", config=job) == ["policy_configurations"]
    refusals = read_refusals(site_home("site-a"))
    assert [(each.run, each.digest, each.code) for each in refusals] == [
        (RUNS[0], job.digest().hex(), "policy_configurations") for job in jobs
    ]
    assert not driver.folder("a").exists()


def test_a_job_fixes_no_split_until_it_is_trained(make):
    driver, split = make(dp=DP), site_home("site-a") / "split.json"
    amend_policy(driver.policies["site-a"], delta_cap=0.9)
    too_few_patients = varied(driver.config, part="1/2", dp=DP | {"delta": 0.6})
    assert driver.open("a", RUNS[1], config=too_few_patients) == ["config"]
    assert not driver.folder("a", RUNS[1]).exists()
    assert [each.code for each in read_refusals(site_home("site-a"))] == ["config"]
    driver.start("abc")
    assert not split.exists()
    driver.train("abc", 1)
    assert len(json.loads(split.read_text())["patients"]) == 8


@pytest.mark.parametrize("round_", [0, 5])
def test_a_job_that_is_finished_untrained_fixes_no_split_and_gets_no_scores(make, round_):
    driver = make()
    driver.open("a", config=varied(driver.config, part="1/2"))
    reply = driver.ask("a", steps.Finish(round=round_))[0]
    assert (reply.code, reply.metrics.test) == ("ok", {})
    assert not (site_home("site-a") / "split.json").exists()


def test_a_site_without_dp_sends_no_moments_that_its_mates_under_dp_would_not_hide(make):
    driver = make(6, at={1: {"dp": DP}, 2: {"dp": DP}})
    driver.start("abcdef")
    for cohort in ("abc", "def"):
        driver.train(cohort, 1)
    sent = {site: read_update(driver.folder(site))[0].trained.update.moments for site in "abd"}
    assert (sent["a"] == sent["b"]).all()
    assert sent["d"][:-1].any()
    assert not sent["a"][:-1].any()


def test_real_sites_do_not_repeat_themselves_and_simulated_ones_do(make, tmp_path):
    driver = make(rounds=1)
    for run in RUNS:
        driver.start("abc", run)
        assert all(parse(part).round == 1 for part in driver.train("abc", 1)[1])
    assert len({each.update for each in driver.trainings}) == 6
    first, second = (Rig(tmp_path / name).simulate(driver.config) for name in "12")
    assert states(first) == states(second)


def test_a_charged_round_that_failed_is_never_trained_again(make):
    driver = make(dp=DP)
    for round_ in (1, 2, 3):
        driver.start("abc")
        driver.doomed = {"a"}
        assert driver.train("a", round_, driver.positions("abc", round_))[0] == ["memory"]
        driver.start("abc")
        assert driver.train("abc", round_) == (["lost", "waiting", "waiting"], [])
    assert driver.train("abc", 4)[0][0] == "waiting"
    assert (charged("a"), charged("b")) == ([1, 2, 3], [])
    assert entries(driver.folder("a"), "round_lost") == [{"round": r} for r in (1, 2, 3)]


def test_absence_needs_every_policys_consent(make, tmp_path):
    driver = make(4, {"allow_absence": True}, absence="continue")
    amend_policy(driver.policies["site-c"], allow_absence=False)
    with pytest.raises(ConfigError, match=r"site-c refuses the study.*`allow_absence`"):
        Rig(tmp_path / "out").run(driver.config)


def test_a_site_uploads_only_among_as_many_as_its_own_policy_asks(make):
    driver = make(5, {"allow_absence": True}, absence="continue")
    amend_policy(driver.policies["site-a"], smallest_cohort=4)
    amend_policy(driver.policies["site-b"], smallest_cohort=1)
    driver.start("abc")
    assert driver.train("abc", 1) == (["members", "waiting", "waiting"], [])
    driver.epoch("bc")
    assert driver.train("bc", 1) == (["members"] * 2, [])


def test_an_absent_sites_limit_on_changes_binds_its_mates(make):
    driver = make(4, {"allow_absence": True}, absence="continue")
    amend_policy(driver.policies["site-d"], member_changes=2)
    driver.start("abcd")
    for round_, sites in enumerate(["abcd", "abc", "abcd"], 1):
        driver.epoch(sites)
        driver.play(sites, round_)
    for sites in ("abc", "bcd"):
        driver.epoch(sites)
        assert driver.train(sites, 4) == (["members"] * 3, [])
    assert [each["round"] for each in entries(driver.folder("a"), "members_changed")] == [2, 3]
