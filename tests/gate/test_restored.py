"""A home that is restored from a backup rejoins its run, and gets no budget back."""

import shutil

import pytest

from secure_fl.cli.main import main
from secure_fl.errors import RunStopped
from secure_fl.federation import steps
from secure_fl.federation.progress import RoundFinished
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.protocol.sums import STEP_SLOTS
from secure_fl.storage.home import site_home
from tests.federation.harness import DriverKilled, Rig, entries, make_homes, once, run_folder
from tests.gate.driver import RUNS, Driver, charged, restated
from tests.protocol.kit import forge_sum
from tests.studies import tiny_study

DP = {"epsilon": 8, "steps": 1, "method": "separate"}


def spent(site):
    return epsilon(read_ledger(site_home(site) / "ledger").releases(), 1e-5)


def restored_run(tmp_path, config, backup_before, stop, **terms):
    """Run until `stop`, and then put site-a's home back to how it was before a round."""
    make_homes(config, epsilon_cap=8 if config.dp else None, **terms)
    home, backup = site_home("site-a"), tmp_path / "backup"

    def meddle(exchange):
        step = ("position", backup_before) if backup_before else ("open_site", None)
        if exchange.at(*step) and not backup.exists():
            shutil.copytree(home, backup)
        return stop(exchange)

    with pytest.raises(DriverKilled):
        Rig(tmp_path / "out", meddle).run(config)
    shutil.rmtree(home)
    shutil.copytree(backup, home)
    return Rig(tmp_path / "out")


@pytest.mark.parametrize("backup_before", [0, 3, 5])
def test_it_is_charged_for_the_rounds_that_its_peers_saw_and_rejoins(tmp_path, backup_before):
    config = tiny_study(rounds=7, dp=DP)
    rig = restored_run(tmp_path, config, backup_before, once("kills_driver", "position", 6))
    summary = rig.run(config, resume=True)
    assert charged("a") == charged("b") == list(range(1, 8))
    assert spent("site-a") == spent("site-b")
    assert rig.skipped == {6: (), 7: ()}
    assert [site.status for site in summary.sites.values()] == ["finished"] * 3
    assert "site-a is back with a copy of its home" in rig.notices
    recorded = max(0, backup_before - 1)
    assert entries(run_folder("site-a"), "rejoined") == [{"round": 5, "recorded": recorded}]
    assert main(["audit", str(run_folder("site-a")), "--no-leakage"]) == 0


@pytest.mark.parametrize("dp", [None, DP])
def test_it_gives_no_second_update_to_the_round_that_its_peers_still_hold(tmp_path, dp):
    config = tiny_study(rounds=5, dp=dp)
    stop = once("kills_driver", "contribute", 4, "site-c")
    rig = restored_run(tmp_path, config, 2, stop)
    rig.run(config, resume=True)
    assert not [m for m in rig.masked_messages() if (m.sender, m.round) == ("site-a", 4)]
    assert {e.round: e.skipped for e in rig.events if isinstance(e, RoundFinished)} == {
        4: (0,),
        5: (),
    }
    assert charged("a") == (list(range(1, 6)) if dp else [])


def test_restored_after_the_last_round_it_learns_what_it_spent_from_the_endings(tmp_path):
    config = tiny_study(rounds=5, dp=DP)
    rig = restored_run(tmp_path, config, 2, once("kills_driver", "finish"))
    summary = rig.run(config, resume=True)
    assert charged("a") == list(range(1, 6))
    assert summary.sites["site-a"].rounds == 1
    assert "site-a missed the end: its model is that of round 1" in rig.notices


def test_a_site_that_was_only_away_is_not_charged(tmp_path):
    config = tiny_study(6, rounds=4, dp=DP)
    make_homes(config, epsilon_cap=8)

    def away(exchange):
        return "away" if exchange.party == "site-a" and exchange.round in (2, 3) else None

    Rig(tmp_path, away).run(config)
    assert charged("a") == [1, 4]
    assert not entries(run_folder("site-a"), "rejoined")


@pytest.mark.parametrize("withheld", [False, True])
def test_one_peers_word_charges_nothing(withheld):
    driver = Driver(tiny_study(rounds=9, dp=DP), epsilon_cap=8)
    driver.start("abc")
    *honest, last = driver.positions("abc")
    driver.train("a", (*(() if withheld else honest), restated(last, seen=(18, 18, 18))))
    driver.ask("a", steps.Finish())
    assert charged("a") == ([] if withheld else [1])
    assert not driver.gate("a").run.state.finished


def test_not_even_two_peers_word_passes_the_cap():
    driver = Driver(tiny_study(rounds=4, dp=DP), epsilon_cap=9.5)
    driver.start("abc")
    driver.play("abc")
    for run in RUNS[::-1]:
        driver.start("abc", run)
        driver.train("a", [restated(each, seen=(8, 8, 8)) for each in driver.positions("bc")])
    assert len(charged("a")) > 4
    assert spent("site-a") <= 9.5


def test_a_copy_from_the_middle_of_the_round_before_gives_no_second_update(tmp_path):
    driver, home = Driver(tiny_study(rounds=4, dp=DP), epsilon_cap=8), site_home("site-a")
    driver.start("abc")
    _, uploads = driver.train("abc")
    shutil.copytree(home, tmp_path / "backup")
    driver.merge("abc", forge_sum(uploads, 3))
    driver.train("abc")
    driver.host.drop("site-a")
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "backup", home)
    driver.start("abc")
    assert driver.train("a", driver.positions("abc")) == (["lost"], [])
    assert (driver.rounds_trained("a"), charged("a")) == ([1, 2], [1, 2])


@pytest.mark.parametrize("before", [0, 1, 3])
def test_it_gives_no_second_gradient_to_a_joint_step_that_its_mates_hold(tmp_path, before):
    config = tiny_study(rounds=2, dp={"epsilon": 8, "steps": 2})
    driver, home = Driver(config, epsilon_cap=8), site_home("site-a")
    driver.start("abc")
    for _ in range(before):
        driver.play("abc")
    shutil.copytree(home, tmp_path / "backup")
    assert driver.train("abc")[0] == ["ready"] * 3
    driver.host.drop("site-a")
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "backup", home)
    driver.start("abc")
    for _ in range(2):
        assert driver.train("a", driver.positions("abc")) == (["lost"], [])
    assert charged("a") == charged("b") != []


@pytest.mark.parametrize("slot", STEP_SLOTS[:2])
def test_a_study_goes_on_after_a_joint_step_that_only_a_sites_mates_have_played(tmp_path, slot):
    config = tiny_study(rounds=2, dp={"epsilon": 8, "steps": 2})
    make_homes(config, epsilon_cap=8)
    rig = Rig(tmp_path, once("dies_before", "contribute", 1, "site-b", slot=slot))
    summary = rig.run(config)
    assert "A step of round 2 gives no sum" in rig.notices
    assert [(site.status, site.rounds) for site in summary.sites.values()] == [("finished", 2)] * 3
    assert charged("a") == charged("b") == [1, 2]
    assert main(["audit", str(run_folder("site-b")), "--no-leakage"]) == 0


def test_of_two_sites_one_with_a_much_older_home_rejoins(tmp_path):
    config = tiny_study(2, rounds=6, allow_peer_visibility=True)
    stop = once("kills_driver", "position", 6)
    summary = restored_run(tmp_path, config, 2, stop, smallest_cohort=2).run(config, resume=True)
    assert summary.sites["site-a"].rounds == 6


def test_of_two_sites_one_that_is_far_behind_believes_the_others_ending(tmp_path):
    config = tiny_study(2, rounds=6, allow_peer_visibility=True)
    rig = restored_run(tmp_path, config, 2, once("kills_driver", "finish"), smallest_cohort=2)
    assert [site.rounds for site in rig.run(config, resume=True).sites.values()] == [1, 6]


def test_both_ends_say_that_a_copy_from_before_the_vote_lacks_the_local_units(tmp_path):
    config = tiny_study(rounds=5, merge="fca_binary", fca={"warmup_rounds": 2})
    rig = restored_run(tmp_path, config, 2, once("kills_driver", "position", 4))
    with pytest.raises(RunStopped, match="site-a has a home from before the vote"):
        rig.run(config, resume=True)
    assert "from before the vote" in (site_home("site-a") / "site.log").read_text()
