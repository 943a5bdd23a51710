import shutil

import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError, InputError, RunError
from secure_fl.federation.amendment import Amendment, check_resumable
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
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


def interrupt(out, config, real=False):
    rig = Rig(out, once("kills_driver", "contribute", 2))
    with pytest.raises(DriverKilled):
        rig.run(config) if real else rig.simulate(config)


def keeping(config, *letters, **settings):
    sites = [site.model_dump() for site in config.sites if site.name[-1] in letters]
    return StudyConfig.model_validate(config.model_dump() | {"sites": sites} | settings)


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    interrupt(out, tiny_study())
    return out


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A run of `tiny_study()` that was killed in round 2, and then moved."""
    return shutil.copytree(_stopped, tmp_path / "moved")


def test_an_unfinished_run_is_not_overwritten_either(stopped):
    with pytest.raises(InputError, match="--resume"):
        Rig(stopped).simulate(tiny_study())


def test_a_changed_configuration_is_refused_by_naming_each_change(stopped):
    changed = tiny_study(rounds=5, training={"steps": 3}, at={1: {"shift": "blur"}})
    with pytest.raises(ConfigError) as refusal:
        Rig(stopped).simulate(changed, resume=True)
    assert "`rounds` was 2 and is now 5" in str(refusal.value)
    assert "`training.steps` was 2 and is now 3" in str(refusal.value)
    assert '`sites.site-b.shift` was null and is now "blur"' in str(refusal.value)


def test_deadlines_may_change_at_a_resume(stopped):
    config = tiny_study(deadlines={"round": 9999})
    assert Rig(stopped).simulate(config, resume=True).rounds_completed == 2


def test_a_simulation_cannot_be_resumed_as_a_real_run(stopped):
    with pytest.raises(InputError, match="secure-fl simulate"):
        Rig(stopped).run(tiny_study(), resume=True)


@pytest.mark.parametrize(
    "lost",
    ["checkpoints/round-000001.*", "journal.*", "*.head", "record.json", "update.safetensors"],
)
def test_a_site_that_lost_its_state_stops_the_resume_and_never_starts_afresh(stopped, lost):
    for path in (stopped / "sites" / "site-a").glob(lost):
        path.unlink()
    with pytest.raises(RunError, match=r"site site-a: .*(lacks|cannot be read)"):
        Rig(stopped).simulate(tiny_study(), resume=True)


@pytest.fixture(scope="module")
def two_moments(tmp_path_factory):
    """A run in round 3, and a copy of site-a's folder from round 2."""
    folder, config = tmp_path_factory.mktemp("moments"), tiny_study(rounds=3)
    interrupt(folder / "run", config)
    shutil.copytree(folder / "run/sites/site-a", folder / "earlier")
    with pytest.raises(DriverKilled):
        Rig(folder / "run", once("kills_driver", "contribute", 3)).simulate(config, resume=True)
    return folder


@pytest.mark.parametrize("old", ["record.json", "journal.jsonl", "checkpoints", "update.*"])
def test_a_site_whose_state_was_rolled_back_stops_the_resume(two_moments, tmp_path, old):
    out = shutil.copytree(two_moments / "run", tmp_path / "run")
    for path in (two_moments / "earlier").glob(old):
        if path.is_dir():
            shutil.rmtree(out / "sites/site-a" / path.name)
        (shutil.copytree if path.is_dir() else shutil.copy)(path, out / "sites/site-a" / path.name)
    with pytest.raises(RunError, match=r"site site-a: .*(lacks|damaged|cut)"):
        Rig(out).simulate(tiny_study(rounds=3), resume=True)


def test_a_site_refuses_a_change_that_the_driver_lets_through(tmp_path):
    make_homes(tiny_study())
    interrupt(tmp_path / "out", tiny_study(), real=True)

    def meddle(exchange):
        if exchange.at("open_site"):
            exchange.request["config"]["screening"] = "none"

    with pytest.raises(ConfigError, match="site-a began this run under another configuration"):
        Rig(tmp_path / "out", meddle).run(tiny_study(), resume=True)


def test_a_site_can_be_dropped_and_another_added(tmp_path):
    everyone = tiny_study(5, cohort_size="all")
    interrupt(tmp_path, keeping(everyone, *"abcd"))
    rig = Rig(tmp_path)
    summary = rig.simulate(keeping(everyone, *"acde"), resume=True)
    assert list(summary.sites) == ["site-a", "site-c", "site-d", "site-e"]
    assert "site-e joins, site-b leaves" in rig.notices
    for folder in (tmp_path / "aggregator", rig.site("site-a")):
        (amendment,) = entries(folder, "amendment")
        assert (amendment["added"], amendment["dropped"]) == (["site-e"], ["site-b"])


def test_real_sites_must_pin_an_amended_roster_themselves(tmp_path):
    config, out = tiny_study(4), tmp_path / "out"
    policies, amended = make_homes(config), keeping(config, *"abc")
    interrupt(out, config, real=True)
    with pytest.raises(ConfigError, match="pinned other sites or cohorts"):
        Rig(out).run(amended, resume=True)
    assert read_run_state(out).config == config
    for name in amended.site_names:
        roster = {site: policies[name].roster[site] for site in amended.site_names}
        amend_policy(policies[name], roster=roster, cohorts=amended.cohort_members)
    assert Rig(out).run(amended, resume=True).rounds_completed == 2


def test_an_amendment_may_join_cohorts_but_never_reshuffle_them():
    nine = tiny_study(9)
    with pytest.raises(ConfigError, match="would split up site-d, site-e, site-f"):
        check_resumable(nine, keeping(nine, *"bcdefghi"))
    cohorts = [[f"site-{letter}" for letter in letters] for letters in ("bcdef", "ghi")]
    joined = keeping(nine, *"bcdefghi", cohorts=cohorts)
    assert check_resumable(nine, joined) == Amendment((), ("site-a",))
    with pytest.raises(ConfigError, match="`cohort_size` was 3"):
        check_resumable(nine, tiny_study(9, cohort_size="all"))
    with pytest.raises(ConfigError, match="order of `sites`"):
        check_resumable(nine, nine.model_copy(update={"sites": nine.sites[::-1]}))


def test_a_site_refuses_a_reshuffle_even_if_its_operator_has_pinned_it(tmp_path, monkeypatch):
    config, out = tiny_study(7), tmp_path / "out"
    policies = make_homes(config)
    interrupt(out, config, real=True)
    cohorts = [[f"site-{letter}" for letter in letters] for letters in ("abe", "cdf")]
    amended = keeping(config, *"abcdef", cohorts=cohorts)
    for name in amended.site_names:
        roster = {site: policies[name].roster[site] for site in amended.site_names}
        amend_policy(policies[name], roster=roster, cohorts=amended.cohort_members)
    monkeypatch.setattr("secure_fl.coordinator.folder.check_resumable", lambda old, new: None)
    with pytest.raises(ConfigError, match="site-a began this run under another configuration"):
        Rig(out).run(amended, resume=True)
    assert "would split up" in (site_home("site-a") / "site.log").read_text()


def test_a_site_that_missed_the_agreed_units_adopts_them_after_an_amendment(tmp_path):
    fca = {"warmup_rounds": 1, "specificity": 0}
    everyone = tiny_study(4, rounds=3, merge="fca_binary", fca=fca)
    interrupt(tmp_path, everyone)
    rig = Rig(tmp_path)
    rig.simulate(keeping(everyone, *"abc"), resume=True)
    (first,), (second,) = (entries(rig.site(name), "mask_adopted") for name in ("site-a", "site-b"))
    assert first | {"round": 3} == second
    assert rig.skipped == {2: (0,), 3: ()}


def test_no_site_can_join_after_the_vote(tmp_path):
    everyone = tiny_study(4, merge="fca_binary", fca={"warmup_rounds": 1})
    interrupt(tmp_path, keeping(everyone, *"abc"))
    with pytest.raises(ConfigError, match="'site-d' cannot join"):
        Rig(tmp_path).simulate(everyone, resume=True)


def independent_epsilon(name):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for release in read_ledger(site_home(name) / "ledger").releases():
        step = PoissonSampledDpEvent(release.sample_rate, GaussianDpEvent(release.noise_multiplier))
        accountant.compose(step, release.count)
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(("method", "last"), [("joint", 2), ("separate", 6)])
def test_a_kill_a_resume_and_a_second_run_only_ever_raise_epsilon(tmp_path, method, last):
    dp = {"epsilon": 4, "steps": 1, "method": method}
    config = tiny_study(rounds=6, dp=dp, screening="none")
    policies = make_homes(config, require_dp=True, epsilon_cap=8, share_metrics=True)
    interrupt(tmp_path / "1", config, real=True)
    first = Rig(tmp_path / "1").run(config, resume=True)
    history = [each["epsilon"] for each in entries(run_folder("site-a"), "dp")]
    assert {(site.status, site.rounds) for site in first.sites.values()} == {("finished", 6)}

    # One operator lowers the cap in the middle of a second run.
    interrupt(tmp_path / "2", config, real=True)
    amend_policy(policies["site-a"], epsilon_cap=4)
    rig = Rig(tmp_path / "2")
    second = rig.run(config, resume=True)
    history += [each["epsilon"] for each in entries(run_folder("site-a"), "dp")]
    assert history == sorted(history)
    assert first.sites["site-a"].epsilon <= 4 < second.sites["site-a"].epsilon
    assert second.sites["site-a"].epsilon == pytest.approx(independent_epsilon("site-a"), abs=0.02)
    # It still sends the round that it has paid for. Its mates then train on alone, if they can.
    assert rig.skipped == {2: ()} | dict.fromkeys(range(3, last + 1), (0,))
    results = [(site.status, site.rounds) for site in second.sites.values()]
    assert results == [("capped", 2), ("finished", last), ("finished", last)]

    amend_policy(policies["site-a"], epsilon_cap=20)
    shutil.rmtree(site_home("site-b") / "ledger")
    with pytest.raises(RunError, match="site-b cannot use its privacy ledger"):
        Rig(tmp_path / "3").run(config)


def test_a_ledger_lost_with_all_its_marks_is_still_missed_by_the_journal(tmp_path):
    config = tiny_study(dp={"epsilon": 4, "steps": 1})
    interrupt(tmp_path, config)
    shutil.rmtree(tmp_path / "sites" / "site-a" / "ledger")
    (tmp_path / "sites" / "site-a" / "ledger.mark").unlink()
    with pytest.raises(RunError, match="lacks charges"):
        Rig(tmp_path).simulate(config, resume=True)


def test_a_split_lost_beside_a_charged_ledger_is_not_dealt_again(tmp_path):
    config, split = tiny_study(dp={"epsilon": 4, "steps": 1}), tmp_path / "sites/site-a/split.json"
    interrupt(tmp_path, config)
    split.unlink()
    with pytest.raises(RunError, match=r"split\.json is lost"):
        Rig(tmp_path).simulate(config, resume=True)
    assert not split.exists()


def test_a_second_run_cannot_take_the_budget_of_one_that_is_running(tmp_path):
    config, refusals = tiny_study(dp={"epsilon": 4, "steps": 1}), []
    make_homes(config)

    def meddle(exchange):
        if exchange.at("contribute"):
            with pytest.raises(ConfigError, match="cannot pay for every round") as refusal:
                Rig(tmp_path / "second").run(config)
            refusals.append(refusal)
            return "kills_driver"
        return None

    with pytest.raises(DriverKilled):
        Rig(tmp_path / "first", meddle).run(config)
    assert refusals


def test_the_study_ends_early_once_no_site_has_budget_left(tmp_path):
    config = tiny_study(rounds=3, dp={"epsilon": 4, "steps": 1})
    policies = make_homes(config, epsilon_cap=8)
    Rig(tmp_path / "1").run(config)
    with pytest.raises(DriverKilled):
        Rig(tmp_path / "2", once("kills_driver", "decisions", 1)).run(config)
    for policy in policies.values():
        amend_policy(policy, epsilon_cap=4)
    with pytest.raises(DriverKilled):
        Rig(tmp_path / "2", once("kills_driver", "finish")).run(config, resume=True)
    rig = Rig(tmp_path / "2")
    summary = rig.run(config, resume=True)
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("capped", 1)}
    assert "No site has privacy budget left" in rig.notices


def test_dropping_a_site_whose_round_was_summed_never_sums_that_round_again(tmp_path):
    everyone = tiny_study(4, rounds=4)
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "merge", 3, "site-a")).simulate(everyone)
    rig = Rig(tmp_path)
    rig.simulate(keeping(everyone, *"abc"), resume=True)
    assert rig.skipped == {3: (0,), 4: ()}
    assert [message.round for message in rig.masked_messages()] == [4, 4, 4]
