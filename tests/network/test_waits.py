"""No wait lasts for ever in silence: both ends say whom it is for, and why."""

import json
import shutil

import pytest

import secure_fl
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError, RunError
from secure_fl.network import bodies, limits
from secure_fl.network.bodies import Caller, NumberedAnswer, RequestRefused
from secure_fl.network.parts import cut, list_parts
from secure_fl.network.waits import Reminder
from secure_fl.storage.summary import SUMMARY, read_summary
from tests.network.kit import BareServer, Deployment, FakeTime, in_thread, until
from tests.network.test_site import Echo, Puppet
from tests.studies import tiny_study


@pytest.fixture(autouse=True)
def _quick_status(monkeypatch):
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(limits, "POLL_SECONDS", 0.2)


def _has_status(folder):
    return (folder / "status.json").exists() or any(folder.glob("join/*/status.json"))


def shows(folder, text):
    until(lambda: _has_status(folder) and text in str(secure_fl.status(folder)))


def after_step(deployment, site, step, number=1):
    """A list that gets the site's name once it has taken that step so many times."""
    taken, struck = [], []

    def on_step(party, request, moment):
        if (party, request["step"], moment) == (site, step, "after"):
            taken.append(step)
            if len(taken) == number:
                struck.append(site)

    deployment.on_step = on_step
    return struck


def let_pass(deployment, seconds, *sites):
    """In steps, between which these sites are heard, so that they never seem to be away."""
    for _ in range(seconds // 200 + 1):
        deployment.time.now += 200
        seen, start = deployment.relay.seen, len(deployment.relay.seen)
        until(
            lambda seen=seen, start=start: all(
                deployment.futures[site].done()
                or any((s.site, s.path, s.status) == (site, bodies.POLL, 200) for s in seen[start:])
                for site in sites
            )
        )


def test_site_whose_large_bodies_are_refused_counts_as_absent_and_both_ends_say_why(
    stack, tmp_path
):
    config = tiny_study(4, rounds=3, absence="continue")
    deployment, others = Deployment(stack, config, tmp_path), config.site_names[:3]
    blocked = after_step(deployment, "site-d", "contribute")
    deployment.relay.meddle = lambda s: 403 if s.site in blocked and len(s.body) > 3000 else None
    deployment.start()
    shows(deployment.out, "site-d  connected; cannot send its answer")
    shows(deployment.home("site-d"), "cannot send its answer, and counts as absent")
    shows(deployment.home("site-a"), "The study waits for site-d, which cannot send its answer,")
    assert "HTTP 403" in deployment.notices("site-d")
    let_pass(deployment, 600, *config.site_names)
    until(lambda: all("is exported" in deployment.notices(site) for site in others))
    assert "Site site-d is connected, but its call or" in deployment.notices("coordinator")
    assert [r for site, r in deployment.trained if site == "site-d"] == [1]
    blocked.clear()
    summary = deployment.result()
    assert (summary.left_out, summary.missed_rounds) == ({}, {"site-d": (1, 2, 3)})
    assert str(secure_fl.status(deployment.out)).startswith("Incomplete: site-d missed 3 rounds.")


def test_site_that_cannot_download_pauses_the_study_which_goes_on_once_it_can(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setattr("secure_fl.coordinator.switchboard.ENCLOSED_BYTES", 0)
    deployment = Deployment(stack, tiny_study(rounds=1), tmp_path)
    blocked = after_step(deployment, "site-c", "contribute")

    def meddle(seen):
        fetches = seen.path == bodies.ECHO or (seen.method == "GET" and seen.path != bodies.STUDY)
        return 403 if seen.site in blocked and fetches else None

    deployment.relay.meddle = meddle
    deployment.start()
    shows(deployment.out, "cannot fetch its call")
    until(lambda: all("stored round 1" in deployment.notices(s) for s in ("site-a", "site-b")))
    let_pass(deployment, 600, *deployment.config.site_names)
    shows(deployment.out, "Paused, waiting for site-c.")
    blocked.clear()
    assert {site.rounds for site in deployment.result().sites.values()} == {1}
    assert set(deployment.trained.values()) == {1}


def test_only_new_parts_and_heartbeats_of_a_working_site_count_as_progress(stack, tmp_path):
    server = BareServer(stack, tmp_path)
    client, parcel = server.client(), (bytes(limits.PART_BYTES), b"more")
    call = server.board.post("north", "{}", [sums := server.spool.store((b"sums",))], "")
    answer = NumberedAnswer(id=call.numbered.id, reply="{}", parcel=list_parts(parcel))

    def moves(request, *arguments):
        server.time.now += 10
        request(*arguments)
        return not server.board.presence("north").stuck_for

    for request in (
        (client.poll,),
        (client.download, sums.listed.parts[0], 4),
        (client.announce, answer),
        (client.upload, answer.parcel.parts[0], next(iter(cut(parcel)))),
    ):
        assert [moves(*request), moves(*request)] == [True, False]
    assert moves(client.heartbeat)
    client.caller = Caller(blocked="upload")
    assert not moves(client.heartbeat)


def test_pause_names_the_site_and_the_ways_out_at_both_ends_and_is_said_again(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(), tmp_path).start("site-a", "site-b")
    home, waits = deployment.home("site-a"), "The study waits for site-c, which is not connected."
    shows(home, f"{waits} If a site is gone for good, the coordinator can drop it")
    shows(deployment.out, "drop it from `sites`")
    for folder in (home, deployment.out):
        assert "`secure-fl finish`" in str(secure_fl.status(folder))

    def said_again():
        deployment.time.now += 2
        return all("No change for" in deployment.notices(p) for p in ("site-a", "coordinator"))

    until(said_again)
    assert waits in deployment.notices("coordinator")


def test_long_wait_is_said_after_five_minutes_and_then_every_half_hour():
    time, said = FakeTime(), []
    reminder = Reminder(said.append, time)
    for _ in range(66):
        reminder.note("Waiting.")
        time.now += 60
    spans = "5 min 00 s", "35 min 00 s", "1 h 05 min"
    assert said == [f"No change for {span}. Waiting." for span in spans]


def test_site_shows_no_name_that_its_own_study_lacks(stack, tmp_path, monkeypatch):
    puppet = Puppet(stack, tmp_path / "deployed")
    waits = {"Run this command": "away", "site-b": "away"}
    monkeypatch.setattr(puppet.server.board, "waits", lambda: waits)
    puppet.start(Echo())
    shows(puppet.home, "The study waits for site-b, which is not connected.")
    assert "this command" not in str(puppet.events)


def lose_at_the_end(stack, folder):
    """site-d is cut off in round 2 of 2, and the others have reported their models."""
    deployment = Deployment(stack, tiny_study(4, absence="continue"), folder)
    down = after_step(deployment, "site-d", "position", number=2)
    deployment.relay.meddle = lambda seen: "down" if seen.site in down else None
    deployment.start()
    until(lambda: down)
    others = deployment.config.site_names[:3]
    let_pass(deployment, 600, *others)
    shows(deployment.out, "The run ends without them after 1 h 00 min")
    shows(deployment.home("site-a"), "the run will end by itself")
    return deployment, others, down


def test_run_ends_without_a_site_that_is_gone_which_can_get_its_model_later(stack, tmp_path):
    deployment, others, down = lose_at_the_end(stack, tmp_path)
    let_pass(deployment, 3600, *others)
    with pytest.raises(RunError, match=r"^site-d exported no model; the other sites have theirs"):
        deployment.futures.pop("coordinator").result(60)
    for site in others:
        assert (deployment.futures[site].result(60) / "model").is_dir()
        assert "The run has ended without site-d." in deployment.notices(site)
    first = str(secure_fl.status(deployment.out)).splitlines()[0]
    assert first == "Incomplete: site-d has reported no model; site-d missed 1 round."
    assert list(json.loads((deployment.out / SUMMARY).read_text()).items())[1] == (
        "left_out",
        {"site-d": "absent"},
    )
    down.clear()
    deployment.futures["coordinator"] = in_thread(deployment._serve)
    until(deployment.futures["site-d"].done)
    deployment.time.now += 30  # The coordinator stays that long for the sites that have left.
    assert not deployment.result().left_out
    assert (deployment.run_folder("site-d") / "model").is_dir()


def test_others_end_well_if_the_site_that_is_gone_at_the_end_is_dropped(stack, tmp_path):
    deployment, others, _ = lose_at_the_end(stack, tmp_path)
    fields = deployment.config.model_dump(mode="json")
    deployment.config = StudyConfig.model_validate(fields | {"sites": fields["sites"][:3]})
    deployment.kill_coordinator()
    for site in others:
        assert (deployment.futures[site].result(60) / "model").is_dir()
    until(lambda: let_pass(deployment, 30) or deployment.futures["coordinator"].done())
    assert read_summary(deployment.out).left_out == {"site-d": "dropped"}
    assert str(secure_fl.status(deployment.out)).startswith("Incomplete: site-d was dropped")


def test_second_join_from_a_copy_of_a_home_is_refused_and_the_study_goes_on(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(), tmp_path).start("site-a", "site-b")
    shows(deployment.home("site-a"), "The study waits for site-c, which is not")
    copy = shutil.copytree(deployment.home("site-a"), tmp_path / "copy")
    second = in_thread(lambda: deployment.join("site-a", home=copy))
    until(lambda: "from a copy of this home" in deployment.notices(copy))

    def polls():
        return sum(
            (s.site, s.path, s.status) == ("site-a", bodies.POLL, 200)
            for s in deployment.relay.seen
        )

    while not second.done():
        deployment.time.now, before = deployment.time.now + 50, polls()
        until(lambda before=before: polls() > before + 1)
    with pytest.raises(InputError, match="another `join` is serving this site"):
        second.result()
    assert deployment.start("site-c").result().rounds_completed == 2
    assert "A second `join` for site-a" in deployment.notices("coordinator")
    assert deployment.epochs() == 1


def test_restart_takes_over_at_once_but_not_from_a_join_that_is_still_there(stack, tmp_path):
    server = BareServer(stack, tmp_path)

    def admitted(home, start):
        client = server.client()
        client.caller = Caller(home=home, start=start)
        try:
            client.heartbeat()
        except RequestRefused as refusal:
            return refusal.reason
        return "yes"

    assert [admitted("a", "1"), admitted("b", "2"), admitted("a", "3")] == ["yes", "copy", "yes"]
    # So the third ran on a clone of the first one's disk.
    assert [admitted("a", "1"), admitted("a", "3")] == ["yes", "copy"]
    server.time.now += limits.HOLD_SECONDS
    assert [admitted("b", "2"), admitted("a", "1")] == ["yes", "copy"]
