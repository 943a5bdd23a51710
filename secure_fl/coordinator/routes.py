"""What the server does with a signed request. There is no socket here, so it can be fuzzed."""

from pydantic import ValidationError

from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.network import bodies
from secure_fl.network.bodies import Caller, Delivery, PollResponse, RequestRefused
from secure_fl.network.parts import name_of
from secure_fl.network.served import Served
from secure_fl.network.signing import SignedRequest


def respond(
    board: Switchboard, request: SignedRequest, body: bytes, may_wait: bool
) -> bytes | None:
    """The response's body. None asks the server to hold a poll that has nothing to say yet."""
    if len(body) != request.size or name_of(body) != request.sha256:
        raise RequestRefused("malformed")
    # These two serve `join --check`, so they do not count as a sign that the site is running.
    if (request.method, request.path) == ("GET", bodies.STUDY):
        return board.offer.model_dump_json().encode()
    if (request.method, request.path) == ("PUT", bodies.ECHO):
        return body
    offer = board.offer
    if not offer.asks and (request.run, request.study) != (offer.run, offer.study):
        raise RequestRefused("other_run")
    try:
        if request.path in (bodies.POLL, bodies.HEARTBEAT):
            board.admit(request.site, Caller.model_validate_json(body or b"{}"))
        board.hear(request.site)
        return _respond_in_run(board, request, body, may_wait)
    except ValidationError:
        raise RequestRefused("malformed") from None
    except (OSError, RequestRefused) as error:
        reason = error.reason if isinstance(error, RequestRefused) else "disk"
        if reason in ("disk", "quota"):
            # The coordinator is at fault, so the site must not count as absent.
            board.note_progress(request.site)
        raise RequestRefused(reason) from None


def _respond_in_run(
    board: Switchboard, request: SignedRequest, body: bytes, may_wait: bool
) -> bytes | None:
    site, name = request.site, request.path.removeprefix(bodies.PARTS)
    match request.method, request.path:
        case "POST", bodies.HEARTBEAT:
            board.heartbeat(site)
            return b""
        case "POST", bodies.POLL:
            return _poll(board, site, Caller.model_validate_json(body or b"{}"), may_wait)
        case "POST", bodies.ANSWER:
            delivery = Delivery.model_validate_json(body)
            if delivery.then_poll:
                board.admit(site, delivery.then_poll)
            missing = board.announce(site, delivery.answer, delivery.enclosed)
            if delivery.then_poll and not missing:
                return _poll(board, site, delivery.then_poll, may_wait)
            return PollResponse(offer=board.offer, missing=missing).model_dump_json().encode()
        case "GET", path if path.startswith(bodies.PARTS):
            return board.download(site, name)
        case "PUT", path if path.startswith(bodies.PARTS):
            if name != request.sha256:
                raise RequestRefused("malformed")
            board.upload(site, name, body)
            return b""
    raise RequestRefused("no_such_path")


def _poll(board: Switchboard, site: str, caller: Caller, may_wait: bool) -> bytes | None:
    if caller.served:
        board.served[site] = Served.model_validate_json(caller.served)
        board.news.set()
    polled = board.poll(site)
    knows_offer = polled.offer.asks == bool(caller.served)
    if may_wait and knows_offer and not (polled.call or polled.finished):
        return None
    return polled.model_dump_json().encode()
