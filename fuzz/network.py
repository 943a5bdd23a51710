"""The coordinator's parser of requests, and a site's parser of what a poll returns."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from secure_fl.coordinator.routes import respond
from secure_fl.coordinator.signatures import SignatureCheck
from secure_fl.coordinator.spool import Spool
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.crypto.identity import Identity
from secure_fl.federation.steps import SITE_REQUESTS, Contribute
from secure_fl.network import bodies
from secure_fl.network.bodies import (
    Caller,
    Delivery,
    NumberedAnswer,
    Offer,
    PollResponse,
    RequestRefused,
)
from secure_fl.network.parts import list_parts, name_of
from secure_fl.network.signing import SignedRequest

_OFFER = Offer(release="0", study="ab" * 32, run="20260101-000000-0123abcd")
_UPLOAD, _SUM = b"an upload", b"a sum"


def _board(spool: Spool) -> tuple[Switchboard, NumberedAnswer]:
    """A call is waiting, and its answer has been announced."""
    board = Switchboard(_OFFER, ["north"], spool, lambda: 0.0)
    board._generation = 7
    call = board.post("north", Contribute().model_dump_json(), [spool.store((_SUM,))], "")
    answer = NumberedAnswer(id=call.numbered.id, reply="{}", parcel=list_parts((_UPLOAD,)))
    board.announce("north", answer)
    return board, answer


class Requests:
    """Method, path and signature header on a line each, then the body.

    With no header, a site of the roster signs the request. Any other must never be admitted.
    """

    def __init__(self, folder: Path) -> None:
        self._identity, self._spool = Identity.generate(), Spool(folder / "spool", 2**23)

    def seeds(self) -> list[bytes]:
        stranger = SignedRequest("north", "-", "-", "GET", bodies.STUDY, 0, name_of(b""))
        answer = _board(self._spool)[1]
        whole = Delivery(answer=answer, enclosed=(_UPLOAD,), then_poll=Caller())
        requests = [
            ("GET", bodies.STUDY, stranger.header(Identity.generate(), "0" * 32), b""),
            ("POST", bodies.POLL, "", b""),
            ("POST", bodies.ANSWER, "", Delivery(answer=answer).model_dump_json().encode()),
            ("POST", bodies.ANSWER, "", whole.model_dump_json().encode()),
            ("GET", bodies.PARTS + name_of(_SUM), "", b""),
            ("PUT", bodies.PARTS + name_of(_UPLOAD), "", _UPLOAD),
        ]
        return [b"\n".join([*map(str.encode, lines), body]) for *lines, body in requests]

    def __call__(self, data: bytes) -> None:
        *lines, body = [*data.split(b"\n", 3), b"", b"", b""][:4]
        # As aiohttp decodes them.
        method, path, given = (line.decode(errors="surrogateescape") for line in lines)
        keys = {"north": self._identity.public}
        signatures = SignatureCheck(lambda site, path: keys.get(site), lambda: 0.0)
        header = given.replace("0" * 32, signatures.nonce())
        if not given and (method + path).isascii():
            request = SignedRequest(
                "north", _OFFER.run, _OFFER.study, method, path, len(body), name_of(body)
            )
            header = request.header(self._identity, signatures.nonce())
        with suppress(RequestRefused):
            admitted = signatures.admit(method, path, header)
            if given:
                raise AssertionError("a request that no site signed was admitted")
            respond(_board(self._spool)[0], admitted, body, may_wait=False)


class Polls:
    def __init__(self, folder: Path) -> None:
        self._spool = Spool(folder / "spool", 2**23)

    def seeds(self) -> list[bytes]:
        return [_board(self._spool)[0].poll("north").model_dump_json().encode()]

    def __call__(self, data: bytes) -> None:
        with suppress(ValidationError):
            if call := PollResponse.model_validate_json(data).call:
                SITE_REQUESTS.validate_json(call.request)
