"""A coordinator that has lost its folder takes up the run from the sites, over real HTTP."""

import itertools
import shutil
from unittest.mock import Mock

import pytest

import secure_fl
from secure_fl.config.load import load_config
from secure_fl.coordinator.folder import take_up
from secure_fl.coordinator.which_run import ask_which_run, choose_run
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.progress import Paused
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.network.bodies import Offer
from secure_fl.network.served import Served
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.run_state import RunState, read_run_state
from secure_fl.storage.summary import SUMMARY, read_summary
from tests.federation.harness import DriverKilled, Rig, entries, make_homes, once
from tests.network.kit import OFFER, Deployment, Killed, ThreadJob, in_thread, until
from tests.network.test_site import OPEN, OTHER_RUN, Echo, Puppet
from tests.releases.test_upgrade import rounds_paid, unpack  # noqa: F401
from tests.studies import tiny_study

DP = {"epsilon": 8, "each_image_is_a_patient": True, "steps": 1}
NEW, OLD, BOGUS = (f"2026010{day}-000000-00000000" for day in (3, 1, 2))


def lose_folder(deployment, step, count=1, copy_at=None):
    """At that step of the aggregator, its folder is lost, or goes back to an earlier copy."""
    seen, copy = [], deployment.folder / "copy"

    def on_step(party, request, moment):
        if (party, request["step"], moment) == (AGGREGATOR, step, "after"):
            seen.append(read_run_state(deployment.out).run)
            if len(seen) == copy_at:
                shutil.copytree(deployment.out, copy)
            if len(seen) == count:
                deployment.out = copy
                raise Killed

    deployment.on_step = on_step
    return seen


def audit(deployment):
    (extracts := deployment.folder / "extracts").mkdir()
    for site in deployment.config.site_names:
        secure_fl.make_extract(deployment.run_folder(site), extracts / site)
    result = secure_fl.audit_run(deployment.out, extracts=extracts, leakage=False)
    assert result.passed, result.findings
    return {finding.code: finding.text for finding in result.findings}


def amend(deployment, **changes):
    config = deployment.config
    deployment.config = type(config).model_validate(config.model_dump(exclude_unset=True) | changes)
    for site in deployment.config.site_names:
        secure_fl.approve(deployment.config, site=site, loosen=True)


def stop(deployment):
    deployment._end()
    deployment.time.over, deployment.futures = False, {}


def lose_folder_and_stop_after_round_1(deployment):
    lose_folder(deployment, "decisions")
    deployment.relay.meddle = lambda seen: "down" if deployment.out.name == "copy" else None
    deployment.start()
    until(lambda: deployment.starts["coordinator"] == 2)
    stop(deployment)
    deployment.relay.meddle = lambda seen: None


@pytest.fixture
def deploy(stack, tmp_path):
    return lambda *sites, **more: Deployment(
        stack, tiny_study(*sites, **more), tmp_path / "deployed"
    )


def test_new_coordinator_goes_on_with_the_sites_run_and_no_round_is_paid_twice(deploy):
    deployment = deploy(rounds=3, dp=DP)
    runs = lose_folder(deployment, "decisions", 2)
    summary = deployment.start().result()
    assert {(site.status, site.rounds) for site in summary.sites.values()} == {("finished", 3)}
    assert f"takes up run {runs[0]}" in deployment.notices("coordinator")
    assert set(deployment.trained.values()) == {1}
    for site in deployment.config.site_names:
        assert (deployment.starts[site], deployment.run_folder(site).name) == (1, runs[0])
        assert rounds_paid(deployment.home(site)) == [1, 2, 3]
    alone = secure_fl.audit_run(deployment.out, leakage=False)
    assert audit(deployment)["journal_gap"] in [finding.text for finding in alone.findings]
    assert any("journal lacks rounds 1 and 2," in finding.text for finding in alone.findings)


def test_old_copy_of_the_folder_is_a_warning_and_fails_no_site(deploy):
    deployment = deploy(rounds=3)
    lose_folder(deployment, "decisions", 2, copy_at=1)
    assert deployment.start().result().rounds_completed == 3
    assert "journal lacks round 2," in audit(deployment)["journal_gap"]


def test_restarted_site_waits_for_a_second_one_and_an_absent_one_holds_up_nobody(deploy):
    deployment = deploy(4, rounds=2, absence="continue")
    lose_folder_and_stop_after_round_1(deployment)
    deployment.start("site-a")
    until(lambda: "site-a serves the earlier run" in deployment.notices("coordinator"))
    assert read_run_state(deployment.out).status == "starting"
    deployment.start("site-b", "site-c")
    until(lambda: read_run_state(deployment.out).completed == 2)
    assert deployment.start("site-d").result().sites["site-d"].rounds == 1


def test_amended_and_extended_runs_are_taken_up_too(deploy):
    deployment = deploy(4, rounds=2)
    lose_folder_and_stop_after_round_1(deployment)
    amend(deployment, sites=deployment.config.sites[:3])
    assert deployment.start().result().rounds_completed == 2
    stop(deployment)
    amend(deployment, rounds=3)
    deployment.out = deployment.folder / "third"
    assert deployment.start().result().rounds_completed == 3
    assert set(deployment.trained.values()) == {1}
    assert entries(deployment.run_folder("site-a"), "extended")


def test_run_that_had_played_its_last_round_ends_without_a_site_that_has_left(tmp_path):
    config = tiny_study(rounds=1)
    make_homes(config)
    with pytest.raises(DriverKilled):
        Rig(tmp_path / "lost", once("kills_driver", "finish")).coordinate(config)
    lost, out = read_run_state(tmp_path / "lost"), tmp_path / "new"
    answer = Served(study=config.digest().hex(), run=lost.run, opened=True)
    take_up(out, config, lambda new: choose_run(new, {"site-b": answer, "site-c": answer}))

    def meddle(exchange):
        if (out / SUMMARY).exists() and read_summary(out).sites["site-c"].status == "finished":
            raise DriverKilled
        return "away" if exchange.party == "site-a" else None

    with pytest.raises(DriverKilled):
        Rig(out, meddle).coordinate(config)
    summary = read_summary(out)
    assert [site.status for site in summary.sites.values()] == ["absent", "finished", "finished"]
    assert summary.rounds_completed == 1


def test_site_that_has_run_finish_joins_only_to_let_the_others_go_on(deploy, monkeypatch):
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda config: ThreadJob())
    deployment = deploy(rounds=2)
    lose_folder_and_stop_after_round_1(deployment)
    secure_fl.finish(deployment.run_folder("site-a"))
    assert [site.rounds for site in deployment.start().result().sites.values()] == [1, 2, 2]
    assert "after round 1. It trains no more" in deployment.notices("site-a")
    assert "site-a has ended its run after round 1" in deployment.notices("coordinator")


def test_deliberate_second_run_is_not_mistaken_for_the_first(deploy):
    deployment = deploy(rounds=1)
    deployment.start().result()
    stop(deployment)
    deployment.out = deployment.folder / "second"
    deployment.start("site-a")
    until(lambda: (deployment.out / "run.json").exists() and deployment.futures["site-a"].done())
    assert "has finished" in deployment.notices("site-a")
    run = read_run_state(deployment.out).run
    for site in deployment.config.site_names:
        deployment.futures[site] = in_thread(deployment.join, site, run)
    assert deployment.result().rounds_completed == 1
    assert deployment.futures["site-a"].result().name == run
    assert set(deployment.trained.values()) == {2}


def test_others_start_when_a_site_is_dropped_before_round_1(deploy):
    deployment = deploy(4, rounds=1)
    deployment.start("site-a", "site-b", "site-c")
    until(lambda: len(list(deployment.folder.glob("homes/*/runs/*/site.json"))) == 3)
    stop(deployment)
    amend(deployment, sites=deployment.config.sites[:3])
    summary = deployment.start().result()
    assert [site.rounds for site in summary.sites.values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("said", "chosen"),
    [
        ([OLD], None),
        ([BOGUS, OLD], None),
        ([BOGUS, OLD, OLD], OLD),
        ([None, OLD, NEW], None),
        ([None, OLD, NEW, OLD], OLD),
        ([None], None),
        ([None, NEW], NEW),
        ([BOGUS, None, None, None], NEW),
    ],
)
def test_one_sites_word_neither_chooses_nor_blocks_a_run(said, chosen):
    config = tiny_study(4)
    answers = [Served(study=config.digest().hex(), run=run) for run in said]
    new = RunState(run=NEW, simulated=False, config=config)
    found = choose_run(new, dict(zip(config.site_names, answers, strict=False)))
    assert (found and found.run) == chosen


@pytest.mark.parametrize(("run", "advice"), [(None, "must approve"), (OLD, "secure-fl finish")])
def test_the_wait_for_sites_speaks_of_an_earlier_run_only_if_a_site_serves_one(run, advice):
    config, said = tiny_study(), []
    answer = Served(study=config.digest().hex(), run=run)
    board = Mock(sites=config.site_names, served={"site-a": answer})
    board.news.wait = lambda _: board.served.update({"site-b": answer})
    new = RunState(run=NEW, simulated=False, config=config)
    ask_which_run(new, board, said.append, itertools.count(step=60).__next__)
    (pause,) = (each for each in said if isinstance(each, Paused))
    assert pause.missing == ("site-b", "site-c") and advice in pause.reason


@pytest.mark.parametrize("kept", [{"rounds": 9}, {"sites": 1}, {"sites": [1]}, {"unknown": 0}])
def test_sites_cannot_change_a_setting_that_the_coordinators_file_states(kept):
    config = tiny_study()
    answer = Served(study=tiny_study(rounds=9).digest().hex(), run=OLD, kept=kept)
    new = RunState(run=NEW, simulated=False, config=config)
    assert choose_run(new, dict.fromkeys(config.site_names, answer)) is None


def test_run_of_the_last_release_is_taken_up_with_the_settings_that_it_began_with(unpack):  # noqa: F811
    folder = unpack("joined")
    file, lost = load_config(folder / "study.yaml"), read_run_state(folder / "coordinator")
    offer = Offer(release=secure_fl.__version__, study=file.digest().hex(), run=NEW, asks=True)
    answers = {
        site: Enrolment(site, file, folder / "homes" / site).resuming().answer(offer, print)
        for site in file.site_names[:2]
    }
    found = choose_run(RunState(run=NEW, simulated=False, config=file), answers)
    assert (found.run, found.status) == (lost.run, "running")
    assert found.config.digest() == lost.config.digest() != file.digest()


def test_site_with_its_model_leaves_a_coordinator_that_never_learns_its_run(stack, tmp_path):
    puppet = Puppet(stack, tmp_path / "deployed")
    Enrolment("site-a", puppet.config, puppet.home).record(OTHER_RUN, "exported")
    puppet.serve(asks=True)
    puppet.start(Echo())

    def has_left():
        puppet.pass_time(60)
        puppet.server.board.ring("site-a")
        return puppet.joined.done()

    until(has_left)
    assert puppet.joined.result().name == OTHER_RUN


def test_asking_moves_no_site_to_another_run_and_ends_none_that_has_begun(stack, tmp_path):
    puppet = Puppet(stack, tmp_path / "deployed")
    puppet.serve(asks=True, study="cd" * 32)
    with pytest.raises(ConfigError, match="this site's copy has the hash"):
        puppet.join(Echo())
    puppet.serve()
    assert puppet.start().ask(OPEN) == "ok"
    board = puppet.server.board
    ours = board.offer.model_copy(update={"run": OTHER_RUN})
    for study in ("cd" * 32, ours.study):
        board.served.clear()
        board.offer = ours.model_copy(update={"asks": True, "study": study})
        assert puppet.ask(OPEN.model_copy(update={"run": OTHER_RUN})) == "protocol"
        until(lambda: board.served)
        assert board.served["site-a"].run == OFFER.run
    board.offer = ours
    board.ring("site-a")
    assert isinstance(puppet.joined.exception(), InputError)
    assert Enrolment("site-a", puppet.config, puppet.home).current().run == OFFER.run
