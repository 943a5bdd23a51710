"""Where the coordinator listens. Plain HTTP stays on loopback."""

import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from secure_fl.errors import InputError, RunError
from secure_fl.network.addresses import is_loopback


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
