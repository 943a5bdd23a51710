"""Which certificates a site accepts, with and without `--ca`."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from secure_fl.crypto.identity import Identity
from secure_fl.gate.client import Failure
from secure_fl.network.addresses import Destination
from secure_fl.site.diagnosis import of_failure
from secure_fl.site.dialling import dial
from secure_fl.site.trust import tls_context
from tests.network.kit import BareServer
from tests.network.proxy import Relay
from tests.network.test_check import certificate


class Certificate:
    """Without an address it is an authority. None states a key usage, as old roots do not."""

    def __init__(self, path, issuer=None, address=None, days=1):
        self.path, self.key = path, ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.name)])
        signer, now = issuer or self, datetime.now(UTC)
        builder = (
            x509.CertificateBuilder(signer.name, self.name, self.key.public_key(), 1)
            .not_valid_before(now - timedelta(days=2))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.BasicConstraints(not address, None), critical=True)
        )
        if address:
            names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
            builder = builder.add_extension(names, critical=False)
        own = builder.sign(signer.key, hashes.SHA256()).public_bytes(Encoding.PEM)
        self.chain = own + issuer.chain if issuer else b""
        path.write_bytes(own)


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    return Certificate(tmp_path / "root")


@pytest.fixture
def issuing(tmp_path, root):
    return Certificate(tmp_path / "issuing", root)


@pytest.fixture
def verdict(stack, tmp_path):
    """What a site says of a coordinator whose certificate comes from `issuer`."""

    def connect(issuer, ca=None, address="127.0.0.1", days=1):
        own = Certificate(tmp_path / "server", issuer, address, days)
        chain, key = tmp_path / "chain", tmp_path / "key"
        chain.write_bytes(own.chain)
        key.write_bytes(own.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        client = BareServer(stack, tmp_path, tls=(chain, key)).client(ca=ca)
        try:
            client.offer()
        except Failure as failure:
            return str(of_failure(failure, client))
        return "accepted"

    return connect


def test_ca_may_be_the_root_an_intermediate_or_the_server(verdict, root, issuing, tmp_path):
    for ca in (root.path, issuing.path, tmp_path / "server"):
        assert verdict(issuing, ca) == "accepted"
    assert not tls_context(root.path).verify_flags & ssl.VERIFY_X509_STRICT


def test_intermediate_vouches_only_for_what_it_has_issued(verdict, root, issuing, tmp_path):
    for other in (root, Certificate(tmp_path / "sibling", root)):
        assert "not trusted" in verdict(other, issuing.path)
    server = Certificate(tmp_path / "no authority", issuing, "127.0.0.2")
    assert "not trusted" in verdict(server, server.path)
    lapsed = Certificate(tmp_path / "lapsed", root, days=-1)
    assert "expired" in verdict(lapsed, lapsed.path)


@pytest.mark.parametrize("by", ["--ca", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_wrong_authority_date_and_name_are_refused(verdict, issuing, tmp_path, monkeypatch, by):
    ca = issuing.path if by == "--ca" else monkeypatch.setenv(by, str(issuing.path))
    assert verdict(issuing, ca) == "accepted"
    assert "expired" in verdict(issuing, ca, days=-1)
    assert "another name" in verdict(issuing, ca, address="127.0.0.2")
    (tmp_path / "impostor").mkdir()
    assert "not trusted" in verdict(Certificate(tmp_path / "impostor" / "issuing"), ca)


@pytest.mark.parametrize("store", ["system", "public"])
def test_ca_replaces_what_is_trusted_without_it(verdict, root, tmp_path, monkeypatch, store):
    assert "not trusted" in verdict(root)
    if store == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(root.path))
    else:
        for module in ("utils", "adapters"):
            monkeypatch.setattr(f"requests.{module}.DEFAULT_CA_BUNDLE_PATH", str(root.path))
    assert verdict(root) == "accepted"
    assert "not trusted" in verdict(root, Certificate(tmp_path / "other").path)


def test_proxy_that_is_reached_over_tls_is_verified_too(stack, root, tmp_path, monkeypatch):
    own, context = certificate(tmp_path, "proxy"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*own)

    class OverTls(Relay):
        def get_request(self):
            connection, address = super().get_request()
            return context.wrap_socket(connection, server_side=True), address

    proxy = stack.enter_context(OverTls(connect=None))
    proxy.tunnel_status = 403
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("http", "https"))
    for ca, tunnels in ((root.path, 0), (own[0], 1)):
        with pytest.raises(Failure):
            dial(Destination("https://fl.invalid", ca), "north", Identity.generate()).offer()
        assert len(proxy.logins) == tunnels
