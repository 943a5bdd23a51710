"""`join --check` names the first thing that is wrong, with its remedy."""

import http.client
import socket
import ssl
from datetime import datetime
from types import SimpleNamespace

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.coordinator.port import open_port
from secure_fl.crypto.certificates import self_signed
from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError
from secure_fl.network import bodies
from secure_fl.network.addresses import Destination
from secure_fl.network.signing import SIGNATURE_HEADER
from secure_fl.operations.local import set_up
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import load_identity, site_home
from secure_fl.storage.policy_file import load_policy, write_policy
from tests.network.kit import OFFER, BareServer
from tests.network.proxy import Relay
from tests.studies import tiny_study

ORDER = "policy, data, weights, device, name lookup, proxy, connection, certificate, key, release, study hash, transfer"  # noqa: E501
DP = {"epsilon": 8, "each_image_is_a_patient": True}


def certificate(folder, name, address="127.0.0.1"):
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    for path, content in zip(paths, self_signed(address), strict=True):
        path.write_bytes(content)
    return paths


class Hospital:
    """site-a, set up for a study, and servers for it to check against."""

    def __init__(self, stack, folder, **settings):
        self.stack, self.folder = stack, folder
        self.config = set_up(tiny_study(**settings), folder, "127.0.0.1")
        self.tls, self.home = (folder / "tls.crt", folder / "tls.key"), site_home("site-a")

    def server(self, tls=None, identity=None, **changes):
        ours = {"release": secure_fl.__version__, "study": self.config.digest().hex()}
        identities = {"site-a": identity or load_identity(self.home)}
        offer = OFFER.model_copy(update=ours | changes)
        return BareServer(self.stack, self.folder, identities, tls or self.tls, offer)

    def inspecting_proxy(self, server):
        own = certificate(self.folder, "proxy")
        inward = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        inward.load_cert_chain(*own)
        outward = ssl.create_default_context(cafile=self.tls[0])
        connect = lambda: http.client.HTTPSConnection(*server.address, context=outward)  # noqa: E731
        return self.stack.enter_context(Relay(connect, inward)), own[0]

    def failures(self, url, ca=None, config=None):
        ca = ca or (self.tls[0] if url.startswith("https") else None)
        checks = secure_fl.check_join(config or self.config, site="site-a", coordinator=url, ca=ca)
        assert ", ".join(check.name for check in checks) == ORDER
        self.skipped = [check.name for check in checks if check.result == "skipped"]
        return {check.name: check.text for check in checks if check.result == "failed"}


@pytest.fixture
def hospital(stack, tmp_path):
    return Hospital(stack, tmp_path / "deployed")


@pytest.fixture
def closed_port(stack):
    """Ours, and not listening."""
    unused = stack.enter_context(socket.socket())
    unused.bind(("127.0.0.1", 0))
    return unused.getsockname()[1]


def only(failures, name):
    assert list(failures) == [name]
    return failures[name]


def test_sound_site_passes_and_neither_joins_nor_spends(stack, tmp_path, capsys):
    hospital = Hospital(stack, tmp_path / "deployed", dp=DP)
    server, before = hospital.server(), set(hospital.home.iterdir())
    dial = ["--coordinator", server.port.url, "--ca", str(hospital.tls[0])]
    study = str(hospital.folder / "study.yaml")
    assert main(["join", study, "--site", "site-a", *dial, "--check"]) == 0
    assert capsys.readouterr().out.count(" ok ") == len(ORDER.split(","))
    assert {path.suffix for path in set(hospital.home.iterdir()) - before} <= {".png"}
    assert not server.board.presence("site-a").connected
    assert main(["join", study, "--site", "site-a", *dial, "--check", "--set", "seed=1"]) == 2
    assert "see policy, study hash above" in capsys.readouterr().err


def test_refused_study_reads_no_data_but_the_link_is_still_tried(hospital):
    policy = load_policy(hospital.home)
    write_policy(hospital.home, policy.model_copy(update={"smallest_cohort": 4}))
    assert "`smallest_cohort`" in only(hospital.failures(hospital.server().port.url), "policy")
    assert hospital.skipped == ["data", "weights"]


def test_require_dp_needs_a_cap(stack, tmp_path):
    hospital = Hospital(stack, tmp_path / "deployed", dp=DP)
    write_policy(hospital.home, load_policy(hospital.home).model_copy(update={"epsilon_cap": None}))
    url = hospital.server().port.url
    assert "needs an `epsilon_cap`" in only(hospital.failures(url), "policy")
    with pytest.raises(InputError, match="needs an `epsilon_cap`"):
        secure_fl.join(hospital.config, site="site-a", coordinator=url)


def test_data_weights_and_device_are_each_named(stack, tmp_path):
    model = {"backbone": "resnet18", "weights": str(tmp_path / "absent")}
    hospital = Hospital(stack, tmp_path / "deployed", model=model, resources={"device": "mps"})
    policy = load_policy(hospital.home)
    write_policy(hospital.home, policy.model_copy(update={"data": str(tmp_path / "lost.csv")}))
    failures = hospital.failures(hospital.server().port.url)
    assert "lost.csv" in failures["data"]
    assert "absent does not exist" in failures["weights"]
    assert "resources.device=cpu" in failures["device"]


def test_unknown_name_suggests_a_proxy(hospital, monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "HTTPS_PROXY" in only(hospital.failures("https://fl.invalid"), "name lookup")
    assert hospital.skipped == ORDER.split(", ")[5:]


def test_closed_port_and_wrong_scheme_are_told_apart(hospital, closed_port):
    closed = hospital.failures(f"https://127.0.0.1:{closed_port}")
    assert "nothing listens" in only(closed, "connection")
    plain = hospital.server(tls=(None, None)).port.url.replace("http", "https")
    assert "does not speak TLS" in only(hospital.failures(plain), "certificate")
    tls = hospital.server().port.url.replace("https", "http")
    assert "scheme" in only(hospital.failures(tls), "connection")


def test_each_fault_of_a_certificate_has_its_own_remedy(hospital, monkeypatch):
    misnamed = certificate(hospital.folder, "misnamed", "127.0.0.2")
    long_ago = SimpleNamespace(now=lambda zone: datetime(2000, 1, 1, tzinfo=zone))
    monkeypatch.setattr("secure_fl.crypto.certificates.datetime", long_ago)
    expired = certificate(hospital.folder, "expired")
    for faulty, remedy in ((expired, "clock"), (misnamed, "another name")):
        failures = hospital.failures(hospital.server(faulty).port.url, ca=faulty[0])
        assert remedy in only(failures, "certificate")


def test_inspecting_proxy_needs_its_authority_and_then_works(hospital, monkeypatch):
    server = hospital.server()
    proxy, authority = hospital.inspecting_proxy(server)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    assert "inspects TLS" in only(hospital.failures(server.port.url), "certificate")
    with pytest.raises(InputError, match="inspects TLS"):
        secure_fl.join(hospital.config, site="site-a", coordinator=server.port.url)
    assert hospital.failures(server.port.url, ca=authority) == {}
    assert len(proxy.seen[-1].body) == 2**20


def test_proxy_faults_never_show_its_password(hospital, monkeypatch, closed_port):
    server = hospital.server()
    proxy, authority = hospital.inspecting_proxy(server)
    cases = ((proxy.server_port, 407, "login"), (proxy.server_port, 403, "allow"))
    for port, proxy.tunnel_status, remedy in (*cases, (closed_port, 200, "cannot be reached")):
        monkeypatch.setenv("HTTPS_PROXY", f"http://nurse:hunter2@127.0.0.1:{port}")
        text = only(hospital.failures(server.port.url, ca=authority), "proxy")
        assert remedy in text
        assert "hunter2" not in text


def test_refused_password_is_not_tried_again_for_the_weights(stack, tmp_path, monkeypatch):
    model = {"backbone": "resnet18", "weights": "nobody/no-model"}
    hospital = Hospital(stack, tmp_path / "deployed", model=model)
    proxy = stack.enter_context(Relay(connect=None))
    proxy.tunnel_status = 407
    monkeypatch.setenv("HTTPS_PROXY", f"http://nurse:hunter2@127.0.0.1:{proxy.server_port}")
    failures = hospital.failures("https://fl.invalid")
    assert "refuses the login" in failures["proxy"]
    assert "is not on this machine" in failures["weights"]
    assert len(proxy.logins) == 1


def test_what_a_reverse_proxy_gets_wrong_is_named(hospital):
    relay = hospital.server(tls=(None, None)).relay()
    for relay.meddle, name, remedy in (
        (lambda seen: 413 if seen.path == bodies.ECHO else None, "transfer", "client_max_body"),
        (lambda seen: 502, "connection", "is running"),
        (lambda seen: 200, "connection", "not as a secure-fl coordinator"),
        (lambda seen: seen.headers.pop(SIGNATURE_HEADER) and None, "proxy", "removes"),
    ):
        assert remedy in only(hospital.failures(relay.url), name)


def test_key_release_hash_and_run_are_each_compared(hospital):
    def failures(**changes):
        return hospital.failures(hospital.server(**changes).port.url)

    assert "keygen" in only(failures(identity=Identity.generate()), "key")
    assert "0.0.9" in only(failures(release="0.0.9"), "release")
    assert "cd" * 32 in only(failures(study="cd" * 32), "study hash")
    Enrolment("site-a", hospital.config, hospital.home).record(OFFER.run, "joined")
    assert "--new-run" in only(failures(run="20270101-000000-00000000"), "study hash")


def test_plain_http_stays_on_loopback(hospital, monkeypatch, closed_port):
    with pytest.raises(InputError, match="loopback only"):
        Destination("http://fl.invalid")
    with pytest.raises(InputError, match="loopback only"):
        open_port("0.0.0.0:0", None, None)
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_port}")
    assert hospital.failures(hospital.server(tls=(None, None)).port.url) == {}


@pytest.mark.parametrize(
    "url", ["fl.invalid:8443", "https://", "https://a:b", "https://u:p@a", "https://a..b"]
)
def test_malformed_url_is_bad_input(url):
    with pytest.raises(InputError, match="expected a URL"):
        Destination(url)


def test_unusable_listen_options_are_bad_input(tmp_path):
    cert, key = certificate(tmp_path, "one")
    other_key = certificate(tmp_path, "other")[1]
    for options, text in (
        (("8443", None, None), "HOST:PORT"),
        (("127.0.0.1:0", cert, None), "belong together"),
        (("127.0.0.1:0", cert, other_key), "its own key"),
        (("127.0.0.1:0", tmp_path / "absent", key), "No such file"),
    ):
        with pytest.raises(InputError, match=text):
            open_port(*options)
