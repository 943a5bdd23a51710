"""Where a site dials. Plain HTTP stays on loopback."""

import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from secure_fl.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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
