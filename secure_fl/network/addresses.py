"""Where the coordinator listens, and where a site dials. Plain HTTP stays on loopback."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from secure_fl.errors import InputError, RunError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Port:
    """A listening socket, and the TLS settings of its connections."""

    socket: socket.socket
    tls: ssl.SSLContext | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http{'s' if self.tls else ''}://{f'[{host}]' if ':' in host else host}:{port}"


def open_port(listen: str, certificate: Path | None, key: Path | None) -> Port:
    """Listen at `HOST:PORT`. Port 0 takes any that is free."""
    host, _, port = listen.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"--listen: {listen!r} is not HOST:PORT. Write 0.0.0.0:8443, for example.")
    tls = _server_tls(certificate, key)
    if tls is None and not is_loopback(host):
        raise InputError(
            f"--listen: plain HTTP is allowed on loopback only, and {host} is not. Add --tls-cert "
            "and --tls-key, or listen on 127.0.0.1 behind a reverse proxy."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return Port(socket.create_server((host, int(port)), family=family, backlog=1024), tls)
    except OSError as error:
        raise RunError(
            f"--listen: cannot listen on {listen} ({error.strerror}). Give an address of this "
            "machine, and a port that is free and that this user may open."
        ) from None


def _server_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise InputError("--tls-cert and --tls-key belong together. Give both, or neither.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"--tls-cert {certificate} and --tls-key {key} cannot be used ({error.strerror}). "
            "Give the certificate chain and its own key as PEM files, without a password."
        ) from None
    return context


@dataclass(frozen=True)
class Destination:
    """The coordinator's URL, and the authorities that a site trusts to vouch for it."""

    url: str
    ca: Path | None = None

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            self.host.encode("idna")
        except ValueError:
            sound = False
        if not sound or parts.username or parts.query or parts.fragment:
            raise InputError("--coordinator: expected a URL such as https://fl.example.org:8443.")
        if not self.is_tls and not is_loopback(self.host):
            raise InputError(
                f"--coordinator: plain HTTP is allowed on loopback only, and {self.host} is not. "
                "Use https://."
            )
        if self.ca is not None and not self.is_tls:
            raise InputError("--ca has no effect on plain HTTP. Use https://, or leave it out.")
        if self.ca is not None:
            require_authorities(self.ca, "--ca")

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_tls(self) -> bool:
        return urlsplit(self.url).scheme == "https"


def require_authorities(path: Path, place: str) -> None:
    """Raise unless `path` is a file of certificates, or a folder in which OpenSSL may look."""
    try:
        if not path.is_dir():
            ssl.create_default_context(cafile=path)
    except OSError as error:
        raise InputError(
            f"{place}: {path} cannot be used ({error.strerror}). Give certificates in PEM form."
        ) from None
