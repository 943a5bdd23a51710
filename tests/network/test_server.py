"""The server assumes that strangers reach it."""

import contextlib
import http.client
import socket
from dataclasses import replace

import pytest

from secure_fl.coordinator.connections import Connections
from secure_fl.crypto.identity import Identity
from secure_fl.network import bodies, limits
from secure_fl.network.bodies import NumberedAnswer, RequestRefused
from secure_fl.network.parts import list_parts, name_of
from secure_fl.network.signing import NONCE_HEADER, REFUSAL_HEADER, SIGNATURE_HEADER, SignedRequest
from tests.network.kit import OFFER, BareServer, FakeTime, in_thread, until

HEARTBEAT = SignedRequest(
    "north", OFFER.run, OFFER.study, "POST", bodies.HEARTBEAT, 0, name_of(b"")
)


@pytest.fixture
def server(stack, tmp_path):
    return BareServer(stack, tmp_path)


def exchange(server, method, path, header=None, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(*server.address, timeout=60)) as connection:
        connection.request(
            method, path, body, headers | ({SIGNATURE_HEADER: header} if header else {})
        )
        response = connection.getresponse()
        response.data = response.read()
        return response


def refusal(*arguments, **options):
    return exchange(*arguments, **options).headers.get(REFUSAL_HEADER)


def header(server, request=HEARTBEAT, identity=None):
    nonce = exchange(server, "GET", "/").headers[NONCE_HEADER]
    return request.header(identity or server.identities["north"], nonce)


def dial(stack, server):
    return stack.enter_context(socket.create_connection(server.address, timeout=60))


def is_cut(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(2**16):
            pass
    return True


@pytest.mark.parametrize("path", [bodies.STUDY, bodies.POLL, "/", "/v1/parts/../../run.json"])
def test_unsigned_request_is_refused_and_learns_nothing(server, path):
    response = exchange(server, "GET", path)
    assert (response.status, response.data) == (401, b"unsigned")
    assert OFFER.run not in str(response.headers)
    assert not server.board.presence("north").connected


def test_signed_request_is_served_once(server):
    signed = header(server)
    assert exchange(server, "POST", bodies.HEARTBEAT, signed).status == 200
    assert refusal(server, "POST", bodies.HEARTBEAT, signed) == "replayed"
    server.time.now += limits.NONCE_SECONDS
    assert refusal(server, "POST", bodies.HEARTBEAT, signed) == "replayed"
    server.time.now += limits.NONCE_SECONDS
    assert refusal(server, "POST", bodies.HEARTBEAT, signed) == "stale"


def test_request_cannot_be_replayed_to_a_restarted_server(stack, server, tmp_path):
    restarted = BareServer(stack, tmp_path, server.identities)
    assert refusal(restarted, "POST", bodies.HEARTBEAT, header(server)) == "stale"


def test_signature_covers_method_path_site_run_and_body(server):
    assert refusal(server, "GET", bodies.HEARTBEAT, header(server)) == "key"
    assert refusal(server, "POST", bodies.POLL, header(server)) == "key"
    for old, new in (
        ("north", "south"),
        (OFFER.run, "-"),
        (OFFER.study, "-"),
        (name_of(b""), name_of(b"x")),
    ):
        assert refusal(server, "POST", bodies.HEARTBEAT, header(server).replace(old, new)) == "key"
    echo = replace(HEARTBEAT, method="PUT", path=bodies.ECHO, size=2, sha256=name_of(b"ab"))
    assert refusal(server, "PUT", bodies.ECHO, header(server, echo), b"ac") == "malformed"
    assert refusal(server, "PUT", bodies.ECHO, header(server, echo), b"abc") == "too_large"


def test_unknown_site_and_wrong_key_get_the_same_refusal(server):
    for request in (HEARTBEAT, replace(HEARTBEAT, site="nobody")):
        signed = header(server, request, Identity.generate())
        assert refusal(server, "POST", bodies.HEARTBEAT, signed) == "key"


@pytest.mark.parametrize("other", [{"run": "20260101-000000-ffffffff"}, {"study": "cd" * 32}])
def test_request_for_another_run_or_study_is_refused(server, other):
    signed = header(server, replace(HEARTBEAT, **other))
    assert refusal(server, "POST", bodies.HEARTBEAT, signed) == "other_run"


@pytest.mark.parametrize("signed", [False, True])
def test_oversized_request_is_refused_before_its_body_is_sent(server, signed):
    size = limits.PART_BYTES + 1
    large = header(server, replace(HEARTBEAT, size=size)) if signed else None
    response = exchange(server, "POST", bodies.HEARTBEAT, large, **{"Content-Length": str(size)})
    assert response.status == (413 if signed else 401)


def test_endless_chunked_body_ends_at_the_signed_size(stack, server):
    connection = dial(stack, server)
    start = f"POST {bodies.HEARTBEAT} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n"
    connection.sendall(f"{start}{SIGNATURE_HEADER}: {header(server)}\r\n\r\n1\r\nx\r\n".encode())
    assert b" 413 " in connection.recv(100)
    assert is_cut(connection)


@pytest.mark.parametrize("start", [b"", b"GET / HTTP/1.1\r\nHost: x\r\nX-Slow: "])
def test_stranger_who_never_finishes_is_cut_and_a_site_is_not(stack, server, start):
    connection, site = dial(stack, server), server.client()
    connection.sendall(start)
    site.heartbeat()
    poll = in_thread(site.poll)
    server.time.now += limits.STRANGER_SECONDS
    assert is_cut(connection)
    server.board.post("north", "{}", (), "")
    assert poll.result().call


def test_nonsense_is_refused_without_a_line_in_the_log(stack, server, capfd, caplog):
    for nonsense in (b"\x16\x03\x01\x00\x05hello", b"GET /\xff HTTP/1.1\r\n" + b"A: b\r\n" * 200):
        connection = dial(stack, server)
        connection.sendall(nonsense + b"\r\n\r\n")
        assert is_cut(connection)
    server.client().heartbeat()
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_site_gets_in_while_strangers_hold_every_connection(stack, server, monkeypatch):
    monkeypatch.setattr(limits, "STRANGER_CONNECTIONS", 8)
    strangers = [dial(stack, server) for _ in range(20)]
    assert server.client().offer() == OFFER
    assert all(map(is_cut, strangers[:12]))


def test_crowd_from_one_address_displaces_only_its_own(stack, monkeypatch):
    monkeypatch.setattr(limits, "STRANGER_CONNECTIONS", 4)
    connections, pairs = Connections(FakeTime()), []
    for address in ["hospital", *["crowd"] * 10]:
        pairs.append([stack.enter_context(end) for end in socket.socketpair()])
        connections.add(pairs[-1][0], address)
    pairs[0][0].sendall(b"still here")
    assert pairs[0][1].recv(10) == b"still here"
    assert pairs[1][1].recv(10) == b""


def test_handshakes_from_one_address_are_limited():
    time = FakeTime()
    connections = Connections(time)
    assert sum(connections.may_shake_hands("crowd") for _ in range(1000)) == 200
    assert connections.may_shake_hands("hospital")
    time.now += 1
    assert sum(connections.may_shake_hands("crowd") for _ in range(1000)) == 50


def test_one_sites_flood_slows_only_that_site(stack, tmp_path, monkeypatch):
    monkeypatch.setattr("secure_fl.coordinator.signatures.REQUESTS_A_SECOND", 5)
    server = BareServer(stack, tmp_path)
    north = server.client()
    for _ in range(10):
        north.heartbeat()
    with pytest.raises(RequestRefused, match="too_many"):
        north.heartbeat()
    server.client("south").heartbeat()
    server.time.now += 1
    north.heartbeat()


def test_a_site_holds_only_a_few_connections(server):
    polls = [in_thread(server.client().poll) for _ in range(limits.CONNECTIONS_A_SITE + 3)]
    until(lambda: sum(poll.done() for poll in polls) >= 3)
    assert all(poll.exception() for poll in polls if poll.done())
    server.client("south").heartbeat()


def test_disk_takes_only_announced_parts_within_the_quota(server):
    north, call = server.client(), server.board.post("north", "{}", (), "")
    with pytest.raises(RequestRefused, match="gone"):
        north.upload(name_of(b"unasked"), b"unasked")
    large = list_parts((bytes(2**22),) * 3)
    with pytest.raises(RequestRefused, match="quota"):
        north.announce(NumberedAnswer(id=call.numbered.id, reply="{}", parcel=large))
    for filling in (b"a", b"b", b"c"):
        parcel = list_parts((filling * 2**22,) * 2)
        north.announce(NumberedAnswer(id=call.numbered.id, reply="{}", parcel=parcel))
        north.upload(parcel.parts[0], filling * limits.PART_BYTES)
    assert sum(path.stat().st_size for path in server.folder.iterdir()) == 2**23
    with pytest.raises(RequestRefused, match="malformed"):
        north._request("PUT", bodies.PARTS + parcel.parts[0], b"another content")


def test_site_can_neither_fetch_nor_answer_anothers_call(server):
    call = server.board.post("north", "{}", [server.spool.store((b"for north",))], "")
    south = server.client("south")
    with pytest.raises(RequestRefused, match="gone"):
        south.download(name_of(b"for north"), 9)
    with pytest.raises(RequestRefused, match="gone"):
        south.announce(NumberedAnswer(id=call.numbered.id, reply="{}"))
    assert server.client().download(name_of(b"for north"), 9) == b"for north"


def test_answer_to_an_abandoned_call_or_an_earlier_start_is_refused(stack, server, tmp_path):
    old, new = (server.board.post("north", "{}", (), "") for _ in range(2))
    earlier = BareServer(stack, tmp_path).board
    earlier.post("north", "{}", (), "")
    for call in (old, earlier.post("north", "{}", (), "")):
        with pytest.raises(RequestRefused, match="gone"):
            server.client().announce(NumberedAnswer(id=call.numbered.id, reply="{}"))
    assert old.answer is new.answer is None
