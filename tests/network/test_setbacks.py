"""Full disks, sites that leave early, and proxies that misbehave."""

import re
import shutil
import ssl
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

import secure_fl
from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError, RunError
from secure_fl.federation.messages import Metrics
from secure_fl.federation.progress import Paused, Resumed
from secure_fl.gate.client import Failure
from secure_fl.network import bodies
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import RequestRefused
from secure_fl.network.limits import Timing
from secure_fl.network.signing import NONCE_HEADER
from secure_fl.operations.local import set_up
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.dialling import dial
from secure_fl.site.link import Link
from secure_fl.storage.summary import SUMMARY, read_summary
from tests.network.kit import OFFER, Deployment, in_thread, until
from tests.network.test_site import OPEN, Echo, Puppet
from tests.studies import tiny_study


def test_restarted_coordinator_does_not_wait_for_sites_that_left_with_their_models(stack, tmp_path):
    deployment, down, early = Deployment(stack, tiny_study(rounds=1), tmp_path), set(), {}

    def on_step(party, request, moment):
        if (party, request["step"]) == ("site-c", "finish") and not early:
            down.add(party)

    def finished():
        sites = read_summary(deployment.out).sites if (deployment.out / SUMMARY).exists() else {}
        return {site: result for site, result in sites.items() if result.status == "finished"}

    def have_ended(parties):
        deployment.time.now += 1
        return all(deployment.futures[party].done() for party in parties)

    deployment.on_step = on_step
    deployment.relay.meddle = lambda seen: "down" if seen.site in down else None
    deployment.start()
    until(lambda: len(finished()) == 2 and "exported" in deployment.notices("site-c"))
    early.update(finished())
    # Only a site that is polling knows that its export was heard of.
    latest = lambda site: [s.path for s in deployment.relay.seen if s.site == site][-1]  # noqa: E731
    until(lambda: all(latest(site) == bodies.POLL for site in early))
    down.update(early)
    deployment.kill_coordinator()
    until(lambda: all("Cannot reach" in deployment.notices(site) for site in early))
    deployment.time.now += 600
    until(lambda: have_ended(early))
    assert not deployment.futures["site-c"].done()
    down.clear()
    until(lambda: have_ended(["coordinator", "site-c"]))
    assert early.items() < deployment.result().sites.items()


def test_site_without_room_for_its_update_stops_before_anyone_is_charged(
    stack, tmp_path, monkeypatch
):
    dp = {"epsilon": 8, "each_image_is_a_patient": True, "steps": 2}
    deployment = Deployment(stack, tiny_study(rounds=1, dp=dp), tmp_path)
    free = {"site-b": 1000}
    usage = lambda path: SimpleNamespace(free=free.get(path.parents[1].name, 10**12))  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", usage)
    until(deployment.start().futures["site-b"].done)
    with pytest.raises(RunError, match="no room"):
        deployment.futures["site-b"].result()
    assert not deployment.trained
    free.clear()
    assert deployment.start("site-b").result().rounds_completed == 1
    for site in deployment.config.site_names:
        entries = read_ledger(deployment.home(site) / "ledger").entries
        assert [entry.round for entry in entries if entry.release.kind == "gradients"] == [1]


def test_folder_named_spool_that_no_run_made_is_kept(tmp_path):
    config = set_up(tiny_study(), tmp_path / "deployed", "127.0.0.1")
    (mail := tmp_path / "out" / "spool" / "mail").mkdir(parents=True)
    with pytest.raises(InputError, match="already holds spool"):
        secure_fl.coordinate(config, out=tmp_path / "out", listen="127.0.0.1:0", resume=True)
    assert mail.exists()


def test_site_keeps_no_cookie(stack):
    cookies = []

    class Baker(BaseHTTPRequestHandler):
        def do_POST(self):
            cookies.append(self.headers["Cookie"])
            self.send_response_only(200)
            self.send_header(NONCE_HEADER, "0" * 32)
            self.send_header("Set-Cookie", "a=b")
            self.end_headers()

    server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Baker))
    destination = Destination(f"http://127.0.0.1:{server.server_port}")
    client = dial(destination, "north", Identity.generate())
    for _ in range(2):
        in_thread(server.handle_request)
        client.heartbeat()
    assert cookies == [None, None]


def after_failures(failures, **options):
    """What a site logs when its first tries fail in these ways."""
    events, failures = [], iter(failures)

    def offer():
        if failure := next(failures, None):
            raise failure
        return OFFER

    client = SimpleNamespace(offer=offer, proxy=None, destination=Destination("http://127.0.0.1:1"))
    timing = Timing(sleep=lambda seconds: None)
    Link(client, lambda offer: None, events.append, timing, **options).persist(lambda: None)
    return " ".join(events)


@pytest.mark.parametrize("reason", ["stale", "replayed"])
def test_refusal_that_should_pass_is_reported_once_if_it_lasts(reason):
    assert reason not in after_failures([RequestRefused(reason)] * 2)
    assert after_failures([RequestRefused(reason)] * 20).count(reason) == 1


def test_bad_certificate_ends_only_a_site_that_has_never_joined():
    error = ssl.SSLCertVerificationError()
    error.verify_code = 10
    expired = [Failure(error)]
    with pytest.raises(InputError, match="expired"):
        after_failures(expired)
    assert re.search("will keep trying: .* has expired", after_failures(expired, has_worked=True))


def test_status_shows_a_link_that_breaks_while_the_site_works(stack, tmp_path, monkeypatch):
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    puppet = Puppet(stack, tmp_path / "deployed")
    puppet.relay.meddle = lambda seen: 502 if seen.path == bodies.HEARTBEAT else None
    host = Echo(lambda: until(lambda: "HTTP 502" in str(secure_fl.status(puppet.home))))
    assert puppet.start(host, heartbeat_seconds=0.05).ask(OPEN) == "ok"
    until(lambda: "is connected" in str(secure_fl.status(puppet.home)))


def test_site_cannot_choose_text_for_the_coordinators_terminal():
    assert Metrics(rollback="non_finite")
    with pytest.raises(ValidationError):
        Metrics(rollback="worse\n\x1b[2J")


def test_sites_that_are_only_loading_are_not_reported_as_a_pause(stack, tmp_path):
    def on_step(party, request, moment):
        if (request["step"], moment) == ("open_site", "before"):
            until(lambda: "Still loading" in deployment.notices("coordinator"))

    deployment = Deployment(stack, tiny_study(1, rounds=1), tmp_path)
    deployment.on_step = on_step
    deployment.start().result()
    events = deployment.events["coordinator"]
    loading = next(i for i, e in enumerate(events) if "Still loading" in getattr(e, "text", ""))
    assert not any(isinstance(event, Paused | Resumed) for event in events[loading:])
