"""A site's side of HTTP: it signs each request, and bounds each response in size and time."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

import requests
import urllib3
from pydantic import BaseModel, ValidationError

from secure_fl.crypto.identity import Identity
from secure_fl.network import bodies, limits
from secure_fl.network.addresses import Destination
from secure_fl.network.bodies import (
    Caller,
    Delivery,
    NumberedAnswer,
    Offer,
    PollResponse,
    Reason,
    RequestRefused,
)
from secure_fl.network.parts import name_of
from secure_fl.network.signing import (
    NO_NONCE,
    NONCE_HEADER,
    REFUSAL_HEADER,
    SIGNATURE_HEADER,
    UNKNOWN,
    SignedRequest,
)

_CONNECT_SECONDS = 15.0
_SILENT_SECONDS = 3 * limits.POLL_SECONDS
_REASONS: dict[str, Reason] = {reason: reason for reason in get_args(Reason)}
_Opener = Callable[[], requests.Session]
_Body = TypeVar("_Body", bound=BaseModel)


class Failure(Exception):
    """A request has failed: by an error, by an HTTP status, or because its response was wrong."""

    def __init__(self, cause: Exception | int | Literal["altered", "endless"]) -> None:
        self.cause = cause


class Client:
    """Each method makes one request, and raises `Failure` or `RequestRefused` if that fails."""

    def __init__(
        self, destination: Destination, site: str, identity: Identity, open_session: _Opener
    ) -> None:
        self.destination, self._site, self._identity = destination, site, identity
        self.run, self.study, self._nonce = UNKNOWN, UNKNOWN, [NO_NONCE]
        self.caller = Caller()
        self._open_session, self._session = open_session, open_session()
        self.proxy = requests.utils.select_proxy(destination.url, self._session.proxies)

    def twin(self) -> "Client":
        """A client with a connection of its own. Its requests keep our nonce fresh too."""
        other = Client(self.destination, self._site, self._identity, self._open_session)
        other.run, other.study, other._nonce = self.run, self.study, self._nonce
        other.caller = self.caller
        return other

    def close(self) -> None:
        self._session.close()

    def offer(self) -> Offer:
        return _parse(Offer, self._request("GET", bodies.STUDY))

    def echo(self, data: bytes) -> bytes:
        return self._request("PUT", bodies.ECHO, data)

    def heartbeat(self) -> None:
        self._request("POST", bodies.HEARTBEAT, self.caller.model_dump_json().encode())

    def poll(self) -> PollResponse:
        body = self.caller.model_dump_json().encode()
        return _parse(PollResponse, self._request("POST", bodies.POLL, body))

    def announce(
        self, answer: NumberedAnswer, enclosed: tuple[bytes, ...] = (), then_poll: bool = False
    ) -> PollResponse:
        caller = self.caller if then_poll else None
        body = Delivery(answer=answer, enclosed=enclosed, then_poll=caller).model_dump_json()
        return _parse(PollResponse, self._request("POST", bodies.ANSWER, body.encode()))

    def upload(self, name: str, part: bytes) -> None:
        self._request("PUT", bodies.PARTS + name, part, name)

    def download(self, name: str, size: int) -> bytes:
        part = self._request("GET", bodies.PARTS + name)
        if len(part) != size or name_of(part) != name:
            raise Failure("altered")
        return part

    def _request(self, method: str, path: str, body: bytes = b"", sha256: str = "") -> bytes:
        signed = SignedRequest(
            self._site, self.run, self.study, method, path, len(body), sha256 or name_of(body)
        )
        try:
            return self._send(signed, body)
        except RequestRefused as refusal:
            if refusal.reason != "stale":
                raise
        # That refusal brought the server's current nonce.
        return self._send(signed, body)

    def _send(self, signed: SignedRequest, body: bytes) -> bytes:
        deadline = time.monotonic() + limits.REQUEST_SECONDS
        try:
            response = self._session.request(
                signed.method,
                self.destination.url.rstrip("/") + signed.path,
                data=body,
                headers={
                    SIGNATURE_HEADER: signed.header(self._identity, self._nonce[0]),
                    "Content-Type": "application/octet-stream",
                },
                # The first also bounds the sending of the whole body.
                timeout=(limits.REQUEST_SECONDS if body else _CONNECT_SECONDS, _SILENT_SECONDS),
                stream=True,
            )
            with contextlib.closing(response):
                self._note_headers(response)
                return _read(response, deadline)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise Failure(error) from None

    def _note_headers(self, response: requests.Response) -> None:
        nonce = response.headers.get(NONCE_HEADER, "")
        reason = _REASONS.get(response.headers.get(REFUSAL_HEADER, ""))
        if not re.fullmatch("[0-9a-f]{32}", nonce) or not (reason or response.status_code == 200):
            raise Failure(response.status_code)
        self._nonce[0] = nonce
        if reason:
            raise RequestRefused(reason)


def _read(response: requests.Response, deadline: float) -> bytes:
    chunks, room = [], limits.RESPONSE_BYTES
    while chunk := response.raw.read1(limits.PART_BYTES, decode_content=False):
        if (room := room - len(chunk)) < 0 or time.monotonic() > deadline:
            raise Failure("endless")
        chunks.append(chunk)
    return b"".join(chunks)


def _parse(kind: type[_Body], body: bytes) -> _Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError:
        raise Failure("altered") from None
