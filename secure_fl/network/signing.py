"""A site signs each request, so that the coordinator can tell it from a stranger."""

import secrets
from dataclasses import dataclass

from secure_fl.crypto.derive import frame
from secure_fl.crypto.identity import Identity

SIGNATURE_HEADER = "Secure-FL-Signature"
NONCE_HEADER = "Secure-FL-Nonce"
REFUSAL_HEADER = "Secure-FL-Refusal"
UNKNOWN = "-"
"""Stands for the run and the study until a site has accepted the coordinator's offer."""
NO_NONCE = "0" * 32

LABEL = "request/v1"


@dataclass(frozen=True)
class SignedRequest:
    """What a signature covers, besides the server's nonce and a salt that makes it unique."""

    site: str
    run: str
    study: str
    """Its hash, so that one study's coordinator cannot pass a request on to another's."""
    method: str
    path: str
    size: int
    sha256: str
    """Of the body."""

    def header(self, identity: Identity, nonce: str) -> str:
        salt = secrets.token_hex(16)
        signature = identity.sign(LABEL, self.signed_bytes(nonce, salt)).hex()
        sender = f"{self.site} {self.run} {self.study}"
        return f"{sender} {nonce} {salt} {self.size} {self.sha256} {signature}"

    def signed_bytes(self, nonce: str, salt: str) -> bytes:
        fields = self.site, self.run, self.study, self.method, self.path, self.size, self.sha256
        return frame(LABEL, *fields, nonce, salt)
