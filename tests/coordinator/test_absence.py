"""Going on without a site, and waiting for one."""

import pytest

from secure_fl.cli.main import main
from secure_fl.errors import RunError
from secure_fl.federation.progress import Paused, Resumed, RoundFinished
from secure_fl.storage.run_state import read_run_state
from tests.federation.harness import (
    DriverKilled,
    Rig,
    amend_policy,
    entries,
    make_homes,
    once,
    run_folder,
)
from tests.studies import tiny_study

CONTINUE = {"absence": "continue", "screening": "none"}


def summed(rig):
    """Each round's members, by their last letters."""
    sums = entries(rig.out / "aggregator", "sums")
    return {s["round"]: "".join(m[-1] for m in s["members"]["0"]) for s in sums if s["summed"]}


def away(rig, sites, rounds):
    """A `meddle` under which these sites do not answer while those rounds are due."""

    def meddle(exchange):
        due = 1 + sum(isinstance(event, RoundFinished) for event in rig.events)
        return "away" if exchange.party[-1] in sites and due in rounds else None

    rig.meddle = meddle
    return rig


def pauses(rig):
    return [
        e.missing if isinstance(e, Paused) else "on"
        for e in rig.events
        if isinstance(e, Paused | Resumed)
    ]


def test_one_of_five_is_away_for_a_third_of_the_rounds_and_the_others_do_as_well(tmp_path):
    config = tiny_study(5, patients=14, rounds=9, absence="continue", training={"steps": 4})
    rig, calm = away(Rig(tmp_path / "away"), "e", [4, 5, 6]), Rig(tmp_path / "calm")

    def dice(each):
        each.simulate(config)
        *_, last = (event for event in each.events if isinstance(event, RoundFinished))
        return sum(last.sites[site].validation_score for site in config.site_names[:4]) / 4

    disturbed, undisturbed = dice(rig), dice(calm)
    assert list(summed(rig).values()) == ["abcde"] * 3 + ["abcd"] * 3 + ["abcde"] * 3
    assert [each["round"] for each in entries(rig.site("site-a"), "members_changed")] == [4, 7]
    assert undisturbed > 0.7
    assert disturbed > undisturbed - 0.01


def test_a_site_lost_in_mid_round_costs_that_round_its_sum_and_no_more(tmp_path):
    def meddle(exchange):
        gone = any(each.at("contribute", 2, "site-d") for each in rig.exchanges)
        return "away" if gone and exchange.party == "site-d" else None

    rig = Rig(tmp_path, meddle)
    with pytest.raises(RunError, match="site-d exported no model"):
        rig.simulate(tiny_study(4, rounds=3, **CONTINUE))
    assert summed(rig) == {1: "abcd", 3: "abc"}
    assert (
        "Round 2 gives no sum, since site-a has sent this round's update for other" in rig.notices
    )


def test_a_site_that_has_merely_restarted_changes_nothing(tmp_path):
    rig = Rig(tmp_path, once("dies_before", "position", 2, "site-d"))
    rig.simulate(tiny_study(4, **CONTINUE))
    assert summed(rig) == {1: "abcd", 2: "abcd"}


def test_a_site_that_crashes_in_every_round_is_left_out_before_the_changes_run_out(tmp_path):
    rig, fault = Rig(tmp_path), {"fault": {"kind": "crash", "start_round": 2}}
    rig.simulate(tiny_study(4, rounds=11, at={3: fault}, **CONTINUE))
    assert summed(rig) == {1: "abcd"} | dict.fromkeys([3, 4, 5, 7, 8, 9, 10, 11], "abc")


def test_a_site_stays_out_once_the_members_may_change_no_more(tmp_path):
    config = tiny_study(4, rounds=4, **CONTINUE)
    make_homes(config, allow_absence=True, member_changes=1)
    rig = away(Rig(tmp_path), "d", [2])
    summary = rig.run(config)
    assert summed(rig) == {1: "abcd", 2: "abc", 3: "abc", 4: "abc"}
    assert summary.sites["site-d"].rounds == 1


def test_too_few_sites_give_no_sum(tmp_path):
    rig = away(Rig(tmp_path), "cd", [2])
    with pytest.raises(RunError, match=r"no cohort is complete.*site-c is not connected"):
        rig.simulate(tiny_study(4, **CONTINUE))
    assert [m.round for m in rig.masked_messages()] == [1] * 4


def test_the_operator_suspends_a_site_and_lets_it_back(tmp_path, capsys):
    def meddle(exchange):
        for round_, options in ((1, []), (3, ["--lift"])):
            if exchange.at("decisions", round_):
                assert main(["suspend", str(tmp_path), "site-b", *options]) == 0
        return "kills_driver" if exchange.at("contribute", 3, "site-a") and not resumed else None

    rig, config, resumed = Rig(tmp_path, meddle), tiny_study(4, rounds=4, **CONTINUE), False
    with pytest.raises(DriverKilled):
        rig.simulate(config)
    assert main(["suspend", str(tmp_path), "site-z"]) == 2
    resumed = True
    rig.simulate(config, resume=True)
    assert summed(rig) == {1: "abcd", 2: "acd", 3: "acd", 4: "abcd"}
    assert "site-b is suspended" in rig.notices
    assert main(["audit", str(tmp_path), "--no-leakage"]) == 0
    assert "has no site 'site-z'" in capsys.readouterr().err


def test_no_site_can_be_suspended_from_a_study_that_waits(tmp_path, capsys):
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "hello")).simulate(tiny_study(4))
    assert main(["suspend", str(tmp_path), "site-b"]) == 2
    assert "`absence: wait`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "sites", "first_step"),
    [({}, "d", step) for step in ("open_site", "position", "contribute", "merge", "finish")]
    + [(CONTINUE, "cd", "contribute")],
)
def test_a_coordinated_study_pauses_says_who_is_missing_and_goes_on(
    tmp_path, settings, sites, first_step
):
    def meddle(exchange):
        gone = any(each.at(first_step) and each.party[-1] in sites for each in rig.exchanges)
        return "away" if gone and exchange.party[-1] in sites and rig.now < 600 else None

    config, rig = tiny_study(4, **settings), Rig(tmp_path, meddle)
    make_homes(config, allow_absence=True)
    summary = rig.coordinate(config)
    assert pauses(rig) == [tuple(f"site-{site}" for site in sites), "on"]
    assert "is not connected" in next(e.reason for e in rig.events if isinstance(e, Paused))
    assert summed(rig) == {1: "abcd", 2: "abcd"}
    assert {site.status for site in summary.sites.values()} == {"finished"}
    assert len(entries(run_folder("site-a"), "epoch")) <= 2


def test_a_coordinated_study_waits_for_a_site_to_correct_its_policy_under_the_same_run(tmp_path):
    config = tiny_study(rounds=1)
    policy = make_homes(config)["site-b"]
    amend_policy(policy, smallest_cohort=4)
    rig = Rig(tmp_path, once("kills_driver", "open_site", party="site-b", skip=5))
    with pytest.raises(DriverKilled):
        rig.coordinate(config)
    assert "`smallest_cohort`" in next(e.reason for e in rig.events if isinstance(e, Paused))
    run = read_run_state(tmp_path).run
    amend_policy(policy)
    assert Rig(tmp_path).coordinate(config).rounds_completed == 1
    assert read_run_state(tmp_path).run == run


def test_a_coordinated_study_says_once_that_it_has_no_sum_though_every_site_is_there(tmp_path):
    def drop_uploads(exchange):
        if exchange.at("add") and rig.now < 60:
            exchange.parcels = []

    config, rig = tiny_study(rounds=1), Rig(tmp_path, drop_uploads)
    make_homes(config)
    assert rig.coordinate(config).rounds_completed == 1
    assert rig.notices.count("Round 1 has no sum, though every site is there") == 1


def test_a_site_that_is_alive_is_never_late_in_a_coordinated_study(tmp_path):
    config, rig = tiny_study(rounds=1, deadlines={"round": 1}), Rig(tmp_path)
    make_homes(config)
    rig.meddle = lambda e: (
        "works_on" if e.at("contribute", party="site-a") and rig.now < 7200 else None
    )
    assert rig.coordinate(config).rounds_completed == 1
    assert rig.now >= 7200
    assert not rig.notices
