"""What a site does, and does not do, for a coordinator whose every call the test chooses."""

import contextlib
import json
import signal
import socket
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import secure_fl
from secure_fl.crypto.identity import Identity
from secure_fl.errors import ConfigError, DataError, InputError, RunError
from secure_fl.federation.host import Host
from secure_fl.federation.steps import Contribute, OpenSite, ShakeHands
from secure_fl.gate.client import Failure
from secure_fl.liveness import note_progress
from secure_fl.network import bodies, limits
from secure_fl.network.addresses import Destination
from secure_fl.network.parts import list_parts
from secure_fl.network.signing import NONCE_HEADER
from secure_fl.operations.local import set_up
from secure_fl.site.diagnosis import of_failure
from secure_fl.site.dialling import dial
from secure_fl.site.enrolment import Enrolment
from secure_fl.site.join import serve_site
from secure_fl.storage.home import load_identity, site_home
from secure_fl.storage.policy_file import load_policy, write_policy
from secure_fl.storage.site_state import read_site_state
from tests.network.kit import OFFER, BareServer, ThreadJob, in_thread, until
from tests.studies import tiny_study

SITE, OTHER_RUN = "site-a", "20270101-000000-00000000"
OPEN = OpenSite(run=OFFER.run, config={})
HELLO = ShakeHands(step="hello")


class Echo:
    """A stand-in host that sends back what it is given."""

    def __init__(self, during=lambda: None):
        self.calls, self.during = [], during

    def call(self, party, request, parcels):
        self.calls.append(json.loads(request)["step"])
        self.during()
        reply = b'{"version":1,"code":"ok","shared_parameters":1000000}'
        return reply, tuple(message for parcel in parcels for message in parcel)

    def close(self):
        pass


class Puppet:
    """site-a under `join`, against a server whose calls are written by hand."""

    def __init__(self, stack, folder, **settings):
        self._stack, self.folder, self.home = stack, folder, site_home(SITE)
        self.config = set_up(tiny_study(**settings), folder, "127.0.0.1")
        self.events = []
        self.serve()

    def pass_time(self, seconds):
        self.server.time.now += seconds

    def serve(self, **changes):
        ours = {"release": secure_fl.__version__, "study": self.config.digest().hex()}
        offer, identities = (
            OFFER.model_copy(update=ours | changes),
            {SITE: load_identity(self.home)},
        )
        self.server = BareServer(self._stack, self.folder, identities, offer=offer)
        self.relay = self.server.relay()

    def join(self, host=None, new_run=None, heartbeat_seconds=3600):
        enrolment = Enrolment(SITE, self.config, self.home, new_run)
        jobs, make_host = contextlib.nullcontext(ThreadJob), lambda sites: host or Host(sites)
        timing = self.server.time.timing(heartbeat_seconds)
        return serve_site(
            enrolment, Destination(self.relay.url), jobs, self.events.append, timing, make_host
        )

    def start(self, *arguments, **options):
        self.joined = in_thread(lambda: self.join(*arguments, **options))
        self._stack.callback(self.stop, self.server, self.joined)
        return self

    def stop(self, server=None, joined=None):
        server, joined = server or self.server, joined or self.joined
        server.time.over = True

        def ended():
            # Each time, since a poll that was still on its way would be held for 20 s.
            server.board.ring(SITE)
            return joined.done()

        until(ended)

    def post(self, request, *parcels):
        text = request if isinstance(request, str) else request.model_dump_json()
        return self.server.board.post(SITE, text, [*map(self.server.spool.store, parcels)], "")

    def ask(self, request, *parcels):
        self.call = self.post(request, *parcels)
        until(lambda: self.call.answer or (self.joined.done() and self.joined.result()))
        return json.loads(self.call.answer.reply)["code"]


@pytest.fixture
def puppet(stack, tmp_path):
    return Puppet(stack, tmp_path / "deployed")


@contextlib.contextmanager
def opened_paths():
    """Every path that this process opens or lists. An audit hook cannot be removed, only muted."""
    paths, events = [], {"open", "os.listdir", "os.scandir", "os.mkdir"}
    sys.addaudithook(lambda event, args: event in events and paths.append(str(args[0])))
    try:
        yield paths
    finally:
        events.clear()


def test_no_request_makes_a_site_import_code_or_read_another_path(puppet, tmp_path, monkeypatch):
    (bait := tmp_path / "bait").mkdir()
    (bait / "planted.py").write_text("factory = None")
    monkeypatch.syspath_prepend(bait)
    policy = load_policy(puppet.home)
    # Even a policy that would allow all of it: starting `join` approved only one study.
    lax = {"configurations": (), "model_code": ("planted:factory",), "model_weights": (str(bait),)}
    write_policy(puppet.home, policy.model_copy(update=lax))
    theirs = puppet.config.model_dump(mode="json") | {"rounds": 999, "tensorboard": True}
    theirs["model"] = {"backbone": "planted:factory", "weights": str(bait)}
    theirs["sites"][0]["data"] = str(bait / "scans.csv")
    puppet.start()
    with opened_paths() as paths:
        assert puppet.ask(OPEN.model_copy(update={"config": theirs})) == "ok"
        for request in (
            OPEN.model_dump() | {"run": f"../../../{bait}"},
            OPEN.model_dump() | {"site": "site-b", "home": str(bait)},
            {"version": 1, "step": "open_aggregator", "run": OFFER.run, "config": theirs},
            {"version": 1, "step": "planted:factory"},
        ):
            assert puppet.ask(json.dumps(request)) == "protocol"
    assert any(str(puppet.home) in path for path in paths)
    assert not [path for path in paths if "planted" in path or "scans" in path or "site-b" in path]
    assert "planted" not in sys.modules
    ran = read_site_state(puppet.home / "runs" / OFFER.run).config
    assert (ran.digest(), ran.tensorboard) == (puppet.config.digest(), False)


def test_site_opens_only_the_run_that_it_joined(puppet):
    assert puppet.start().ask(OPEN.model_copy(update={"run": OTHER_RUN})) == "protocol"
    assert not (puppet.home / "runs").exists()


def test_another_study_is_refused_at_the_start_and_later(puppet):
    puppet.serve(study="cd" * 32)
    with pytest.raises(ConfigError, match="this site's copy has the hash"):
        puppet.join(Echo())
    puppet.serve()
    assert puppet.start(host := Echo()).ask(OPEN) == "ok"
    puppet.server.board.offer = puppet.server.board.offer.model_copy(update={"study": "cd" * 32})
    puppet.post(HELLO)
    assert isinstance(puppet.joined.exception(), ConfigError)
    assert host.calls == ["open_site"]


def test_second_run_needs_the_operator_to_name_it(puppet):
    assert puppet.start(Echo()).ask(OPEN) == "ok"
    puppet.stop()
    puppet.serve(run=OTHER_RUN)
    for named in (None, "20280101-000000-00000000"):
        with pytest.raises(InputError, match=f"--new-run {OTHER_RUN}"):
            puppet.join(Echo(), new_run=named)
    assert puppet.start(new_run=OTHER_RUN).ask(OPEN.model_copy(update={"run": OTHER_RUN})) == "ok"


def test_finished_site_says_so_without_dialling(puppet):
    Enrolment(SITE, puppet.config, puppet.home).record(OFFER.run, "finished")
    assert puppet.join(Echo()) == puppet.home / "runs" / OFFER.run
    assert not puppet.relay.seen


def test_site_with_its_model_ends_once_the_coordinator_stays_away(puppet):
    Enrolment(SITE, puppet.config, puppet.home).record(OFFER.run, "exported")
    puppet.relay.meddle = lambda seen: (
        setattr(puppet.server.time, "now", puppet.server.time.now + 200) or "down"
    )
    assert puppet.join(Echo()).name == OFFER.run


def test_run_that_ends_without_this_sites_model_is_an_error(puppet):
    puppet.server.board.finish()
    with pytest.raises(RunError, match="has not seen its end"):
        puppet.join(Echo())


def test_second_join_in_one_home_is_refused(puppet):
    puppet.start(Echo()).ask(OPEN)
    with pytest.raises(InputError, match="already running"):
        puppet.join(Echo())


def test_site_that_cannot_read_its_data_tells_a_code_and_ends(puppet):
    policy = load_policy(puppet.home)
    write_policy(puppet.home, policy.model_copy(update={"data": "Jane-Doe.csv"}))
    call = puppet.start().post(OPEN)
    assert isinstance(error := puppet.joined.exception(), DataError)
    assert json.loads(call.answer.reply)["code"] == "data"
    assert "Jane" not in str(error) + str(puppet.relay.seen)


def test_cut_transfer_resumes_by_part_and_the_call_is_made_once(puppet):
    parcel, moved = tuple(bytes([n]) * (limits.PART_BYTES * 3 // 4) for n in range(4)), Counter()
    last = list_parts(parcel).parts[-1]

    def meddle(seen):
        if seen.path.startswith(bodies.PARTS):
            moved[seen.method, seen.path] += 1
            if seen.path.endswith(last) and moved[seen.method, seen.path] == 1:
                return "cut_upload" if seen.method == "PUT" else "cut_download"
        return None

    puppet.start(host := Echo()).ask(OPEN)
    puppet.relay.meddle = meddle
    assert puppet.ask(HELLO, parcel) == "ok"
    assert tuple(puppet.call.answer.parcel) == parcel
    # Three parts in each direction, and the last of them again.
    assert len(moved) == 6
    assert all(count == 1 + path.endswith(last) for (_, path), count in moved.items())
    assert host.calls == ["open_site", "hello"]


def test_large_parts_are_in_flight_together_in_both_directions(puppet):
    parcel = tuple(bytes([n]) * limits.PART_BYTES for n in range(limits.PARTS_IN_FLIGHT))
    all_here = threading.Barrier(limits.PARTS_IN_FLIGHT, timeout=60)

    def meddle(seen):
        if seen.path.startswith(bodies.PARTS):
            all_here.wait()

    puppet.start(Echo()).ask(OPEN)
    puppet.relay.meddle = meddle
    assert puppet.ask(HELLO, parcel) == "ok"
    assert tuple(puppet.call.answer.parcel) == parcel
    assert not all_here.broken


@pytest.mark.parametrize("fate", [None, "lose_response", "cut_download"])
def test_small_parts_travel_with_their_call_and_alone_if_that_is_lost(puppet, fate):
    parcel, fates = (b"small",), [fate]
    # The response to the first answer brings the second call.
    puppet.relay.meddle = lambda seen: fates.pop() if seen.path == bodies.ANSWER and fates else None
    puppet.start(Echo()).ask(OPEN)
    assert puppet.ask(HELLO, parcel) == "ok"
    assert tuple(puppet.call.answer.parcel) == parcel
    alone = [seen.method for seen in puppet.relay.seen if seen.path.startswith(bodies.PARTS)]
    assert alone == ["GET"] * bool(fate)


def test_site_fetches_nothing_larger_than_its_models_sums(puppet):
    assert puppet.start().ask(HELLO, (bytes(10),)) == "not_open"
    assert puppet.ask(OPEN) == "ok"
    assert puppet.ask(HELLO, (bytes(2**21),)) == "protocol"
    assert puppet.ask(HELLO, (b"",) * 1000) == "protocol"
    assert not [seen for seen in puppet.relay.seen if seen.path.startswith(bodies.PARTS)]


def test_calls_without_progress_are_slowed_down(puppet, monkeypatch):
    monkeypatch.setattr(limits, "CALLS_AT_ONCE", 2)
    puppet.start(host := Echo()).ask(OPEN)
    puppet.ask(HELLO)
    call = puppet.post(HELLO)
    threading.Event().wait(0.2)
    assert len(host.calls) == 2
    puppet.server.time.now += 1
    until(lambda: call.answer)


def test_heartbeats_come_while_the_site_works(puppet):
    def work():
        for _ in range(3):
            puppet.pass_time(3000)
            note_progress()
            until(lambda: puppet.server.board.presence(SITE).connected)

    assert puppet.start(Echo(work), heartbeat_seconds=0.02).ask(OPEN) == "ok"


def test_heartbeats_stop_while_the_gate_itself_hangs(puppet, monkeypatch):
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    presence = lambda: puppet.server.board.presence(SITE)  # noqa: E731

    def hang():
        puppet.pass_time(puppet.config.deadlines.stall + 1)
        until(lambda: "has made no progress" in str(secure_fl.status(puppet.home)))
        puppet.pass_time(600)
        threading.Event().wait(0.2)
        assert presence().stuck_for >= 600
        note_progress()
        until(lambda: not presence().stuck_for)

    assert puppet.start(Echo(hang), heartbeat_seconds=0.02).ask(OPEN) == "ok"
    assert str(puppet.events).count("has made no progress") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.parametrize("dp", [None, {"epsilon": 8, "each_image_is_a_patient": True}])
def test_first_signal_waits_only_for_a_round_whose_budget_is_spent(
    stack, tmp_path, dp, signals, number
):
    puppet, ended = Puppet(stack, tmp_path / "deployed", dp=dp), []

    def work():
        if host.calls == ["open_site"]:
            puppet.post(Contribute())
        else:
            for _ in range(signals):
                signal.raise_signal(number)
            ended.append("the round")

    stack.callback(signal.signal, number, signal.getsignal(number))
    signal.signal(number, signal.default_int_handler)
    puppet.post(OPEN)
    with pytest.raises(KeyboardInterrupt):
        puppet.join(host := Echo(work))
    assert ended == (["the round"] if dp and signals == 1 else [])


@pytest.mark.parametrize(("status", "text"), [(200, "larger than 4 MiB"), (302, "HTTP 302")])
def test_endless_response_and_redirect_are_not_followed(stack, status, text):
    class Endless(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            self.send_header(NONCE_HEADER, "0" * 32)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            with contextlib.suppress(OSError):
                while True:
                    self.wfile.write(bytes(2**16))

    server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Endless))
    in_thread(server.handle_request)
    client = dial(Destination(f"http://127.0.0.1:{server.server_port}"), SITE, Identity.generate())
    with pytest.raises(Failure) as caught:
        client.offer()
    assert text in str(of_failure(caught.value, client))


def test_join_downloads_no_weights(stack, tmp_path, monkeypatch):
    hub = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    model = {"backbone": "resnet18", "weights": "nobody/no-model"}
    puppet = Puppet(stack, tmp_path / "deployed", model=model)
    puppet.post(OPEN)
    with pytest.raises(ConfigError, match=r"downloads nothing.*join --check"):
        secure_fl.join(puppet.config, site=SITE, coordinator=puppet.relay.url, progress=False)
    hub.setblocking(False)
    with pytest.raises(BlockingIOError):
        hub.accept()


def test_unusable_bundle_in_the_environment_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(InputError, match=r"REQUESTS_CA_BUNDLE.*absent\.pem"):
        dial(Destination("https://fl.invalid"), SITE, Identity.generate())
