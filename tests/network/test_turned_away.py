"""A site tries a refused password once, and waits when it is asked to."""

import contextlib
import time
from email.utils import formatdate

import pytest

from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError
from secure_fl.gate.client import Failure
from secure_fl.network.addresses import Destination
from secure_fl.network.limits import Timing
from secure_fl.site.dialling import dial
from secure_fl.site.link import Link, Unreachable
from tests.network.kit import BareServer
from tests.network.proxy import Relay


class Site:
    """A link whose time passes only while it sleeps."""

    def __init__(self, stack, url, identity=None, has_worked=False):
        self.now, self.said = 0.0, []
        client = dial(Destination(url), "north", identity or Identity.generate(), self.clock)
        self.client = stack.enter_context(contextlib.closing(client))
        timing = Timing(self.clock, self.sleep)
        self.link = Link(client, lambda _: None, self.said.append, timing, has_worked=has_worked)

    def clock(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def try_for(self, seconds):
        self.link.persist(self.client.offer, seconds)


@pytest.fixture
def behind_proxy(stack, monkeypatch):
    def start(status, headers, login="", **options):
        proxy = stack.enter_context(Relay(connect=None))
        proxy.tunnel_status, proxy.refusal_headers = status, headers
        monkeypatch.setenv("HTTPS_PROXY", f"http://{login}127.0.0.1:{proxy.server_port}")
        return proxy, Site(stack, "https://fl.invalid", **options)

    return start


@pytest.mark.parametrize("has_worked", [False, True])
@pytest.mark.parametrize("status", [407, 401])
def test_wrong_password_is_tried_once(behind_proxy, status, has_worked):
    offered = {"Proxy-Authenticate": ["Negotiate", 'Basic realm="a, b"']}
    proxy, site = behind_proxy(status, offered, "nurse:hunter2@", has_worked=has_worked)
    with pytest.raises(InputError, match=r"refuses the login .* lock the account") as caught:
        site.try_for(60)
    assert "hunter2" not in str(caught.value)
    assert (proxy.logins, site.now) == (["Basic bnVyc2U6aHVudGVyMg=="], 0)


def test_password_refused_at_a_heartbeat_is_not_tried_again(behind_proxy):
    proxy, site = behind_proxy(407, {}, "nurse:hunter2@", has_worked=True)
    for _ in range(3):
        with contextlib.closing(site.client.twin()) as twin, pytest.raises(Failure):
            twin.heartbeat()
        site.sleep(3600)
    with pytest.raises(InputError, match="refuses the login"):
        site.try_for(60)
    assert len(proxy.logins) == 1


@pytest.mark.parametrize("login", ["", "nurse:hunter2@"])
@pytest.mark.parametrize(
    ("offered", "named"),
    [
        (["Negotiate", "NTLM"], "NTLM or Negotiate"),
        ("ntlm", "NTLM"),
        ('Digest realm="a, basic b", nonce="c"', "Digest"),
        ("Call-555-0100", "an unknown method"),
    ],
)
def test_other_logins_are_named_as_unsupported(behind_proxy, offered, named, login):
    proxy, site = behind_proxy(407, {"Proxy-Authenticate": offered}, login)
    with pytest.raises(InputError, match=f"by {named}, which is not supported.* without a login"):
        site.try_for(60)
    assert len(proxy.logins) == 1


def test_missing_login_ends_only_a_site_that_has_never_joined(behind_proxy):
    basic = {"Proxy-Authenticate": "Basic"}
    with pytest.raises(InputError, match="USER:PASSWORD"):
        behind_proxy(407, basic)[1].try_for(5)
    proxy, site = behind_proxy(407, basic, has_worked=True)
    with pytest.raises(Unreachable):
        site.try_for(5)
    assert len(proxy.logins) > 1


@pytest.mark.parametrize(
    ("status", "after", "least", "most"),
    [
        (429, "45", 45, 55),
        (503, "45", 45, 55),
        (429, "date", 60, 130),
        (429, "9" * 30, 300, 310),
        (429, "9" * 5000, 0, 1),
        (429, "-5", 0, 1),
        (503, "soon", 0, 1),
        (502, "45", 0, 1),
    ],
    ids=lambda value: str(value)[:8],
)
def test_retry_after_is_obeyed_within_a_bound(stack, tmp_path, status, after, least, most):
    server, times = BareServer(stack, tmp_path), []
    relay = server.relay()
    date = formatdate(time.time() + 120, usegmt=True)
    relay.refusal_headers = {"Retry-After": date if after == "date" else after}
    site = Site(stack, relay.url, server.identities["north"])
    relay.meddle = lambda seen: times.append(site.now) or (status if len(times) == 1 else None)
    site.try_for(600)
    assert least <= times[1] <= most
    assert f"HTTP {status}" in site.said[0]


def test_retry_after_on_a_tunnel_holds_back_heartbeats_too(behind_proxy):
    proxy, site = behind_proxy(429, {"Retry-After": "100"})
    with pytest.raises(Unreachable):
        site.try_for(60)
    for wait, tries in ((0, 1), (100, 2)):
        site.sleep(wait)
        with contextlib.closing(site.client.twin()) as twin, pytest.raises(Failure):
            twin.heartbeat()
        assert len(proxy.logins) == tries
    assert "waits for 100 s" in site.said[0]
