"""What a real site refuses, whatever the driver says."""

import json
from dataclasses import replace

import pytest

from secure_fl.cli.main import main
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.federation import events, steps
from secure_fl.federation.amendment import without_paths
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.refusals import read_refusals
from secure_fl.jobs.stored_update import read_update
from secure_fl.protocol.position import Position
from secure_fl.protocol.sums import Turn
from secure_fl.protocol.wire import Kind, Message, parse, sign
from secure_fl.storage.chain import Journal
from secure_fl.storage.home import load_identity, site_home
from tests.federation.harness import Rig, amend_policy, entries, host, states
from tests.gate.driver import RUNS, charged, restated
from tests.protocol.kit import forge_sum, shift_sum
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 1, "method": "separate"}


def test_asked_again_a_site_sends_the_same_update_without_training_or_paying(make):
    driver = make(dp=DP)
    for merged in ("", "a", "abc"):
        driver.start("abc")
        _, uploads = driver.train("abc")
        driver.merge(merged, forge_sum(uploads, 3))
    assert [charged(site) for site in "abc"] == [driver.rounds_trained("a")] * 3 == [[1]] * 3
    # Site a opened the sum in two epochs, and would have stopped had the two differed.
    assert driver.train("abc")[0] == ["ready"] * 3
    assert [each["round"] for each in entries(driver.folder("a"), "merged")] == [1]


def test_a_site_never_goes_back_behind_its_last_upload(make):
    driver = make()
    driver.start("abc")
    driver.play("abc")
    driver.train("abc")
    driver.start("abc")
    earlier = tuple(restated(each, turn=Turn(1, 0)) for each in driver.positions("bc"))
    assert {parse(part).turn for part in driver.train("a", earlier)[1]} == {Turn(2, 0)}
    assert driver.rounds_trained("a") == [1, 2]


@pytest.mark.parametrize("lost", ["update.safetensors", "record.json", "journal.*"])
def test_a_site_that_has_lost_what_it_stored_does_not_train_the_round_again(make, lost):
    driver = make()
    driver.start("abc")
    driver.train("abc")
    for path in driver.folder("a").glob(lost):
        path.unlink()
    assert driver.open("a") == ["damaged"]


def test_a_round_is_never_summed_for_two_sets_of_members(make):
    driver = make(4, {"allow_absence": True}, absence="continue")
    driver.start("abcd")
    driver.train("abcd")
    driver.start("abc")
    assert driver.train("abc") == (["regrouped"] * 3, [])
    driver.merge("abc")
    assert driver.play("abc") == 2


def test_a_site_that_hides_its_earlier_upload_gets_no_second_sum_from_its_mates(make):
    driver = make(4, {"allow_absence": True}, absence="continue")
    driver.start("abcd")
    driver.play("abcd")
    driver.epoch("abc")
    claims = tuple(
        restated(each, phase="holding", again="ready") for each in driver.positions("abc")
    )
    assert driver.train("abc", claims)[1] == []


def test_sites_of_different_runs_form_no_epoch(make):
    driver = make()
    driver.open("a", RUNS[0])
    driver.open("bc", RUNS[1])
    assert driver.epoch("abc") == ["mismatch"] * 3


def test_a_site_alone_in_an_epoch_waits_and_spends_nothing(make):
    driver = make(dp=DP)
    driver.start("a")
    for _ in range(4):
        assert driver.train("a")[1] == []
        driver.merge("a")
    assert charged("a") == driver.trainings == []
    assert entries(driver.folder("a"), "held_back")


def test_a_site_whose_sums_are_withheld_waits_after_three_rounds_until_it_is_cleared(make):
    driver = make()
    driver.start("abc")
    said = []
    for _ in range(5):
        said.append(driver.train("abc")[0][0])
        driver.merge("abc")
    assert said == ["ready", "ready", "ready", "waiting", "waiting"]
    driver.start("abc")
    assert driver.train("abc") == (["waiting"] * 3, [])
    assert [main(["clear", f"site-{site}"]) for site in "abc"] == [0, 0, 0]
    assert driver.play("abc") == 4
    assert len(entries(driver.folder("a"), "cleared")) == 1


def test_sums_forged_with_one_sites_keys_do_not_keep_a_site_training_while_a_mate_idles(make):
    driver = make()
    driver.start("abc")
    for _ in range(5):
        if len(driver.train("ac", driver.positions("abc"))[1]) == 2:
            driver.merge("ac", driver.forged("c", 1))
    assert driver.rounds_trained("a") == [1, 2, 3]


@pytest.mark.parametrize("onward", ["ready", "capped"])
def test_sites_do_not_jump_to_a_late_round_on_one_mates_word(make, onward):
    driver = make()
    driver.start("abc")
    assert driver.train("ab", driver.positions("abc", turn=Turn(11, 0), onward=onward))[1] == []
    assert {each.round for each in driver.trainings} <= {1}


def round_on_the_other_cohorts_sum(driver, trainers):
    """All six sign their positions. Of the first cohort only `trainers` are asked to train."""
    positions = driver.positions("abcdef")
    said, uploads = driver.train(trainers, positions)
    driver.merge("abcdef", forge_sum(driver.train("def", positions)[1], 3), cohort=1)
    return said, len(uploads)


def test_a_site_far_ahead_of_all_its_mates_waits_for_them_to_catch_up(make):
    driver = make(6, training={"steps": 1, "schedule": "constant"})
    driver.start("abcdef")
    said = [round_on_the_other_cohorts_sum(driver, "a")[0] for _ in range(5)]
    assert said == [["ready"]] * 4 + [["waiting"]]
    assert round_on_the_other_cohorts_sum(driver, "abc") == (["waiting", "ready", "ready"], 2)
    assert round_on_the_other_cohorts_sum(driver, "abc") == (["ready"] * 3, 3)


@pytest.mark.parametrize(
    ("trained", "expected"), [("a", ["waiting", "ready", "ready"]), ("abc", ["ready"] * 3)]
)
def test_early_rounds_are_not_summed_with_mates_that_only_train_late(make, trained, expected):
    driver = make(6, rounds=6, training={"steps": 1, "schedule": "cosine"})
    driver.start("abcdef")
    for round_ in range(1, 6):
        round_on_the_other_cohorts_sum(driver, trained if round_ <= 2 or trained == "abc" else "")
    assert round_on_the_other_cohorts_sum(driver, "abc") == (expected, expected.count("ready"))


def test_a_mate_that_missed_a_sum_and_is_back_for_the_last_round_stops_nobody(make):
    driver = make(6, rounds=4, training={"steps": 1, "schedule": "cosine"})
    driver.start("abcdef")
    driver.merge("ab", forge_sum(driver.train("abc")[1], 3))
    driver.merge("c")
    for _ in range(2):
        round_on_the_other_cohorts_sum(driver, "ab")
    assert driver.rounds_trained("a") == [1, 2, 3]
    assert round_on_the_other_cohorts_sum(driver, "abc") == (["ready"] * 3, 3)


def test_sites_that_have_trained_on_alone_upload_none_of_it(make):
    driver = make()
    driver.start("abc")
    for _ in range(5):
        driver.merge("ab")
        assert driver.train("ab", driver.positions("abc", onward="capped"))[1] == []
    assert driver.rounds_trained("a") == [1, 2, 3, 4, 5]
    for _ in ("the round that they hold", "the next"):
        assert driver.train("ab", driver.positions("abc")) == (["waiting"] * 2, [])
        driver.merge("ab")


def test_two_sums_for_one_round_stop_the_cohort_until_its_operators_clear_it(make):
    driver = make()
    driver.start("abc")
    _, uploads = driver.train("abc")
    driver.merge("a", driver.forged("c", 1))
    driver.merge("bc", forge_sum(uploads, 3))
    assert driver.train("abc") == (["stopped"] * 3, [])
    assert entries(driver.folder("a"), "sums_differed") == [{"round": 1}]
    for site in "abc":
        main(["clear", f"site-{site}"])
    driver.play("abc")


def test_positions_of_another_epoch_count_as_silence(make):
    driver = make()
    driver.start("abc")
    stale = driver.positions("abc")
    driver.start("abc")
    assert driver.train("a", (*stale, b"no message")) == (["unmatched"], [])
    assert driver.trainings == []
    assert entries(driver.folder("a"), "refused")


def test_strikes_outlast_the_run_and_only_the_operator_clears_them(make, capsys):
    driver, banned = make(), []
    for run in RUNS:
        driver.start("abc", run)
        wrong = shift_sum(forge_sum(driver.train("abc")[1], 3), 3, [1])
        banned += [driver.merge("a", wrong)[0].failed_tag.banned]
    assert banned == [False, True]
    driver.start("abc", "20260101-000000-22222222")
    assert driver.train("abc") == (["stopped", "unmatched", "unmatched"], [])
    assert main(["clear", "site-a"]) == 0
    assert "Cleared 2 against the cohort site-a, site-b, site-c" in capsys.readouterr().out
    driver.play("abc")
    assert main(["clear", "site-z"]) == 2


def test_strikes_that_release_0_1_0_kept_for_each_run_are_added_up(make):
    driver = make()
    for run in RUNS:
        driver.folder("a", run).mkdir(parents=True)
        kept = {"version": 1, "failures": {"site-a+site-b+site-c": 1}, "saturated": {}}
        (driver.folder("a", run) / "strikes.json").write_text(json.dumps(kept))
    driver.start("abc", "20260101-000000-22222222")
    assert driver.train("abc")[0][0] == "stopped"


@pytest.mark.parametrize("content", [None, "", '{"version": 1, "failures": {"a": -1}}'])
def test_lost_or_damaged_strikes_are_not_taken_for_none(make, content):
    driver = make()
    driver.start("abc")
    driver.merge("a", shift_sum(forge_sum(driver.train("abc")[1], 3), 3, [1]))
    path = site_home("site-a") / "strikes" / "strikes.json"
    path.unlink() if content is None else path.write_text(content)
    assert driver.open("a") == ["damaged"]
    assert main(["clear", "site-a"]) == 0
    assert driver.open("a") == ["ok"]


def test_a_finished_run_keeps_its_model_whatever_is_asked(make):
    driver = make(rounds=2)
    driver.start("abc")
    driver.play("abc")
    driver.play("abc")
    result = driver.ask("a", steps.Finish())[0].metrics

    def files():
        paths = (*driver.folder("a").glob("checkpoints/*"), *driver.folder("a").glob("model/*"))
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    before = files()
    for turn in (Turn(1, 0), Turn(2, 0), Turn(3, 0)):
        driver.start("abc")
        driver.train("abc", driver.positions("abc", turn=turn, phase="holding"))
        driver.merge("a", driver.forged("c", 1))
        assert driver.ask("a", steps.Finish())[0].metrics == result
    assert driver.rounds_trained("a") == [1, 2]
    assert files() == before


def test_the_coordinator_cannot_end_a_run_early_even_with_one_sites_ending(make):
    driver = make()
    driver.start("abc")
    driver.play("abc")
    last = Position(Turn(12, 0), onward="finished")
    message = Message(Kind.POSITION, driver.gate("c")._end_label, last.body(), "site-c", last.turn)
    ending = sign(message, load_identity(site_home("site-c"))).hex()
    for endings in ((), (ending,), (ending, ending), ("00",)):
        reply = driver.ask("a", steps.Finish(endings=endings))[0]
        assert (reply.code, reply.ending, reply.metrics) == ("ok", None, None)
    assert not (driver.folder("a") / "model").exists()
    assert driver.play("abc") == 2


@pytest.mark.parametrize("simulated", [True, False])
@pytest.mark.parametrize("name", ["../elsewhere", "site-a/../../elsewhere", "", ".", "a\n", None])
def test_a_party_name_cannot_reach_outside_the_home(tmp_path, monkeypatch, simulated, name):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "sites"))
    for folder in ("sites/site-a", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere" / "problem.txt").write_text("kept")
    before = sorted(tmp_path.rglob("*"))
    request = steps.OpenSite(run=RUNS[0], config=without_paths(tiny_study()))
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
    driver.train("abc")
    assert len(json.loads(split.read_text())["patients"]) == 8


def test_a_job_that_is_finished_untrained_fixes_no_split_and_gets_no_scores(make):
    driver = make()
    driver.open("a", config=varied(driver.config, part="1/2"))
    driver.gate("a").run.finish({}, by_operator=True)
    reply = driver.ask("a", steps.Finish())[0]
    assert (reply.code, reply.metrics.scores()) == ("ok", {})
    assert not (site_home("site-a") / "split.json").exists()


def test_a_site_without_dp_sends_no_moments_that_its_mates_under_dp_would_not_hide(make):
    driver = make(6, at={1: {"dp": DP}, 2: {"dp": DP}})
    driver.start("abcdef")
    for cohort in ("abc", "def"):
        driver.train(cohort)
    sent = {site: read_update(driver.folder(site))[0].trained.update.moments for site in "abd"}
    assert (sent["a"] == sent["b"]).all()
    assert sent["d"][:-1].any()
    assert not sent["a"][:-1].any()


def test_real_sites_do_not_repeat_themselves_and_simulated_ones_do(make, tmp_path):
    driver = make(rounds=1)
    for run in RUNS:
        driver.start("abc", run)
        assert all(parse(part).turn.round == 1 for part in driver.train("abc")[1])
    assert len({each.update for each in driver.trainings}) == 6
    first, second = (Rig(tmp_path / name).simulate(driver.config) for name in "12")
    assert states(first) == states(second)


def test_a_charged_round_that_failed_is_never_trained_again(make):
    driver = make(dp=DP)
    for _ in range(3):
        driver.start("abc")
        driver.doomed = {"a"}
        assert driver.train("a", driver.positions("abc"))[0] == ["memory"]
    driver.start("abc")
    assert driver.train("abc") == (["waiting", "unmatched", "unmatched"], [])
    assert (charged("a"), charged("b"), driver.trainings) == ([1, 2, 3], [], [])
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
    assert driver.train("abc") == (["members", "unmatched", "unmatched"], [])
    driver.epoch("bc")
    assert driver.train("bc") == (["members"] * 2, [])


def test_an_absent_sites_limit_on_changes_binds_its_mates(make):
    driver = make(4, {"allow_absence": True}, absence="continue")
    amend_policy(driver.policies["site-d"], member_changes=2)
    driver.start("abcd")
    for sites in ("abcd", "abc", "abcd"):
        driver.epoch(sites)
        driver.play(sites)
    for sites in ("abc", "bcd"):
        driver.epoch(sites)
        assert driver.train(sites) == (["members"] * 3, [])
    assert [each["round"] for each in entries(driver.folder("a"), "members_changed")] == [2, 3]


def test_no_decision_depends_on_what_the_journal_says(make):
    """The same requests, once with journals that are empty at each start and once with lies."""

    def empty(folder, identity):
        for path in folder.glob("journal.*"):
            path.unlink()
        return Journal(folder, identity)

    def lying(folder, identity):
        journal = Recorder(folder, identity)
        for line in (
            events.Cleared(),
            events.Capped(round=1),
            events.Finished(round=12),
            events.RoundLost(round=2),
            events.SumsDiffered(round=1),
            events.UpdateStored(round=9, members=("site-a",)),
            events.RoundMerged(round=9, accepted={}, skipped=()),
        ):
            journal.record(line)
        journal.sync()

    def decisions(run, rewrite):
        seen = []
        for total in ("held", "withheld", "withheld", "withheld", "withheld"):
            driver.start("abc", run)
            said, uploads = driver.train("abc")
            if total != "held":
                driver.merge("abc")
            state = replace(driver.gate("a").run.state, contribution="", sum_hash="")
            seen.append((said, [parse(part).turn for part in uploads], state))
            driver.host.close()
            for site in "abc":
                rewrite(driver.folder(site, run), load_identity(site_home(f"site-{site}")))
        return seen

    driver = make()
    expected = decisions(RUNS[0], lambda folder, identity: None)
    assert expected[-1][0] == ["waiting"] * 3
    assert decisions(RUNS[1], empty) == expected
    assert decisions("20260101-000000-22222222", lying) == expected
