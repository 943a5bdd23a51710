"""What goes wrong while an answer waits, or while several parts are under way."""

import signal
import ssl
import threading
from functools import partial

import pytest

from secure_fl.crypto.certificates import self_signed
from secure_fl.errors import InputError
from secure_fl.gate.client import Failure
from secure_fl.network import bodies, limits
from secure_fl.network.bodies import NumberedAnswer, RequestRefused
from secure_fl.network.parts import list_parts
from secure_fl.prefetch import prefetched
from secure_fl.site.link import Link
from tests.network.kit import BareServer, until
from tests.network.proxy import Relay, plain
from tests.network.test_site import HELLO, OPEN, Echo, Puppet


@pytest.fixture
def server(stack, tmp_path):
    return BareServer(stack, tmp_path)


def link_of(server, client):
    return Link(client, lambda offer: None, lambda text: None, server.time.timing())


def test_a_study_that_is_revoked_while_the_link_is_down_stops_and_never_delivers(
    stack, tmp_path, monkeypatch
):
    puppet = Puppet(stack, tmp_path / "deployed")
    puppet.start(host := Echo()).ask(OPEN)
    host.during = lambda: setattr(puppet.relay, "meddle", lambda seen: "down")
    call = puppet.post(HELLO, (b"update",))
    until(lambda: "Cannot reach" in str(puppet.events))
    monkeypatch.setattr("secure_fl.site.service.is_dismissed", lambda *_: True)
    assert "was revoked" in str(puppet.joined.exception(60))
    assert not call.answer


def test_no_further_part_leaves_once_the_study_is_forbidden(server):
    link, sent = link_of(server, server.client()), []

    def stop_if_forbidden():
        if sent:
            raise InputError("revoked")

    link.stop_if_forbidden = stop_if_forbidden
    with pytest.raises(InputError):
        list(link.together(partial(sent.append, number) for number in range(20)))
    assert 1 <= len(sent) <= limits.PARTS_IN_FLIGHT


def test_parts_go_one_at_a_time_after_a_slow_or_failed_transfer_until_one_is_quick(server):
    link = link_of(server, server.client())

    def goes_alone(seconds):
        def attempt():
            server.time.now += seconds
            return threading.current_thread() is threading.main_thread()

        return all([*link.together([attempt])])

    def fail():
        raise Failure(502)

    assert [goes_alone(seconds) for seconds in (60, 60, 1, 1)] == [False, True, True, False]
    with pytest.raises(Failure):
        list(link.together([fail]))
    assert goes_alone(1)


def test_ctrl_c_does_not_wait_for_the_parts_in_flight():
    begun, release = [], threading.Event()

    def stalled(number):
        begun.append(number)
        return release.wait(60)

    def jobs():
        yield from (partial(stalled, number) for number in range(2))
        until(lambda: len(begun) == 2)
        signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        list(prefetched(jobs(), 2))
    workers = [each for each in threading.enumerate() if "prefetch" in each.name]
    assert len(workers) >= 2
    release.set()


def test_a_password_that_is_refused_during_a_run_is_tried_once_by_all_parts(
    stack, tmp_path, server, monkeypatch
):
    tls = tmp_path / "tls.crt", tmp_path / "tls.key"
    for path, content in zip(tls, self_signed("127.0.0.1"), strict=True):
        path.write_bytes(content)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*tls)
    proxy = stack.enter_context(Relay(plain(lambda: server.address[1]), context))
    monkeypatch.setenv("HTTPS_PROXY", f"http://nurse:old@127.0.0.1:{proxy.server_port}")
    client = server.client(url=f"https://127.0.0.1:{server.address[1]}", ca=tls[0])
    proxy.tunnel_status, together = 407, threading.Barrier(limits.PARTS_IN_FLIGHT, timeout=60)

    def attempt():
        together.wait()
        client.offer()

    with pytest.raises(Failure):
        list(link_of(server, client).together([attempt] * limits.PARTS_IN_FLIGHT))
    assert len(proxy.logins) == 1


def test_heartbeats_keep_the_nonce_fresh_for_the_answer_after_a_long_step(stack, server):
    relay = server.relay()
    client = server.client(url=relay.url)
    client.offer()
    stack.callback((twin := client.twin()).close)
    for _ in range(3):
        server.time.now += limits.NONCE_SECONDS
        twin.heartbeat()
    server.board.post("north", "{}", [], "")
    client.poll()
    assert [seen.status for seen in relay.seen if seen.path == bodies.POLL] == [200]


def test_an_answer_encloses_one_part_at_most(server):
    call, client = server.board.post("north", "{}", [], ""), server.client()
    answer = NumberedAnswer(id=call.numbered.id, reply="{}", parcel=list_parts((b"x",)))
    body = f'{{"answer": {answer.model_dump_json()}, "enclosed": ["eA==", "eA=="]}}'
    with pytest.raises(RequestRefused) as refusal:
        client._request("POST", bodies.ANSWER, body.encode())
    assert refusal.value.reason == "malformed"
