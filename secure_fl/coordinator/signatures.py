"""The server's check of a request's signature, made before it reads the body."""

import re
import secrets
from collections import defaultdict
from collections.abc import Callable

from secure_fl.crypto.identity import BadSignature, PublicKey
from secure_fl.liveness import Clock
from secure_fl.network.bodies import RequestRefused
from secure_fl.network.limits import NONCE_SECONDS, PART_BYTES, REQUESTS_A_SECOND, Allowance
from secure_fl.network.proposals import ENROL
from secure_fl.network.signing import LABEL, SignedRequest

_HEADER = re.compile(
    r"(?P<site>[A-Za-z0-9_-]{1,63}) (?P<run>[0-9a-f-]{1,24}) (?P<study>[0-9a-f-]{1,64}) "
    r"(?P<nonce>[0-9a-f]{32}) (?P<salt>[0-9a-f]{32}) "
    r"(?P<size>[0-9]{1,18}) (?P<sha256>[0-9a-f]{64}) "
    r"(?P<signature>[0-9a-f]{128})"
)


def sender_of(request: SignedRequest) -> str:
    """Whose limits a request counts towards. A used invitation must not use up its site's."""
    return f"{request.site}'s invitation" if request.path == ENROL else request.site


class SignatureCheck:
    """Admits each validly signed request once. It stores nothing for a stranger.

    `key_for` takes a site's name and a request's path.
    """

    def __init__(self, key_for: Callable[[str, str], PublicKey | None], clock: Clock) -> None:
        self._key_for, self._clock = key_for, clock
        self._salts: dict[str, set[bytes]] = {}
        """Those already used, under each nonce that is still accepted."""
        self._period: int | None = None
        self._rates: dict[str, Allowance] = defaultdict(
            lambda: Allowance(REQUESTS_A_SECOND, 2 * REQUESTS_A_SECOND, clock)
        )

    def nonce(self) -> str:
        period = int(self._clock() // NONCE_SECONDS)
        if period != self._period:
            previous = list(self._salts.items())[-1:] if period - 1 == self._period else []
            self._salts = {**dict(previous), secrets.token_hex(16): set()}
            self._period = period
        return next(reversed(self._salts))

    def admit(self, method: str, path: str, header: str) -> SignedRequest:
        """Raise `RequestRefused` unless a site of the roster has signed exactly this request."""
        self.nonce()
        if not (found := _HEADER.fullmatch(header)) or not (method + path).isascii():
            raise RequestRefused("unsigned")
        if (salts := self._salts.get(found["nonce"])) is None:
            raise RequestRefused("stale")
        site, run, study = found.group("site", "run", "study")
        request = SignedRequest(site, run, study, method, path, int(found["size"]), found["sha256"])
        if (key := self._key_for(site, path)) is None:
            raise RequestRefused("key")
        try:
            signed = request.signed_bytes(found["nonce"], found["salt"])
            key.verify(LABEL, signed, bytes.fromhex(found["signature"]))
        except BadSignature:
            raise RequestRefused("key") from None
        # Before the rate, so that replaying a site's requests cannot use up its allowance.
        if (salt := bytes.fromhex(found["salt"])) in salts:
            raise RequestRefused("replayed")
        if not self._rates[sender_of(request)].take():
            raise RequestRefused("too_many")
        salts.add(salt)
        if request.size > PART_BYTES:
            raise RequestRefused("too_large")
        return request
