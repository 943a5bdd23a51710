"""An invitation: one line with a site's name, a one-time secret and the coordinator's address."""

import base64
import re
import secrets
import ssl
from dataclasses import dataclass, field
from typing import Self

from secure_fl.crypto.identity import Identity
from secure_fl.crypto.invitation_key import invitation_key
from secure_fl.errors import InputError

PREFIX = "secure-fl:"
_LINE = re.compile(
    PREFIX + r"(?P<site>[A-Za-z0-9][A-Za-z0-9_-]{0,62}):(?P<secret>[0-9a-f]{32})"
    r"(?P<authorities>(?::[A-Za-z0-9_-]+)*)@(?P<url>https?://[!-~]+)"
)
_DAMAGED = (
    "the invitation is not whole. Paste all of it: it begins with `secure-fl:`, and ends with the "
    "coordinator's address."
)


@dataclass(frozen=True)
class Invitation:
    site: str
    url: str
    authorities: tuple[bytes, ...] = ()
    """In DER form, the only certificates that may vouch for the coordinator. Usually none."""
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(16), repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Errors never quote the text, since it holds a secret. Mail may have broken the line."""
        if not (found := _LINE.fullmatch("".join(text.split()))):
            raise InputError(_DAMAGED)
        try:
            encoded = found["authorities"].split(":")[1:]
            authorities = tuple(base64.urlsafe_b64decode(each + "==") for each in encoded)
            for each in authorities:
                ssl.create_default_context(cadata=each)
        except (ValueError, OSError):
            raise InputError(_DAMAGED) from None
        return cls(found["site"], found["url"], authorities, bytes.fromhex(found["secret"]))

    @property
    def line(self) -> str:
        encoded = (base64.urlsafe_b64encode(each).decode().rstrip("=") for each in self.authorities)
        return f"{PREFIX}{':'.join((self.site, self.secret.hex(), *encoded))}@{self.url}"

    @property
    def key(self) -> Identity:
        return invitation_key(self.secret)
