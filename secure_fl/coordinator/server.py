"""The coordinator's HTTP server. It runs in a thread of its own, beside the round loop."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from aiohttp import web

from secure_fl.coordinator.connections import Connections
from secure_fl.coordinator.lobby import Lobby
from secure_fl.coordinator.port import Port
from secure_fl.coordinator.routes import respond
from secure_fl.coordinator.signatures import SignatureCheck, sender_of
from secure_fl.coordinator.switchboard import Switchboard
from secure_fl.liveness import Clock
from secure_fl.network import limits
from secure_fl.network.bodies import Reason, RequestRefused
from secure_fl.network.signing import NONCE_HEADER, REFUSAL_HEADER, SIGNATURE_HEADER, SignedRequest

STATUS_CODES: dict[Reason, int] = {
    "unsigned": 401,
    "stale": 401,
    "key": 401,
    "replayed": 401,
    "malformed": 400,
    "too_large": 413,
    "too_many": 429,
    "no_such_path": 404,
    "other_run": 409,
    "gone": 409,
    "quota": 413,
    "disk": 507,
    "copy": 409,
}


_SWEEP_SECONDS = 0.5
_CLOSING_SECONDS = 2.0
# aiohttp logs a traceback for each malformed request, so a stranger could fill the log.
_SILENT = logging.Logger("secure_fl.network", logging.CRITICAL + 1)


class Server:
    """`refused` is told of each refusal, with the site's name if its signature was valid.

    There is no `board` until every site has enrolled.
    """

    def __init__(
        self,
        port: Port,
        signatures: SignatureCheck,
        board: Switchboard | None,
        refused: Callable[[Reason, str | None], None],
        clock: Clock,
        lobby: Lobby | None = None,
    ) -> None:
        self._port, self._signatures, self._board, self._refused = port, signatures, board, refused
        self._lobby, self._connections = lobby, Connections(clock)
        self._bells: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._under_way: Counter[str] = Counter()
        self._stop = asyncio.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        loop = runner.get_loop()
        if self._board:
            self._board.ring = lambda site: loop.call_soon_threadsafe(self._ring, site)

        def work() -> None:
            with runner:
                runner.run(self._serve())

        thread = threading.Thread(target=work, name="secure-fl server", daemon=True)
        thread.start()
        try:
            yield
        finally:
            if self._board:
                self._board.ring = lambda site: None
            loop.call_soon_threadsafe(self._stop.set)
            thread.join()

    def _ring(self, site: str) -> None:
        """Wake the site's polls. An event is used once, so that no poll clears it for another."""
        self._bells.pop(site, asyncio.Event()).set()

    async def _serve(self) -> None:
        http = web.Server(
            self._handle,
            handler_cancellation=True,
            logger=_SILENT,
            access_log=None,
            auto_decompress=False,
            lingering_time=0,
            max_headers=64,
            read_bufsize=2**16,
        )
        accepting = asyncio.create_task(self._accept(http))
        while not self._stop.is_set():
            self._connections.cut_overdue()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), _SWEEP_SECONDS)
        accepting.cancel()
        for bell in self._bells.values():
            bell.set()
        http.pre_shutdown()
        await http.shutdown(_CLOSING_SECONDS)
        self._connections.cut_all()

    async def _accept(self, http: web.Server) -> None:
        """Our own loop, since asyncio's reports a connection only after its TLS handshake."""
        loop, greeting = asyncio.get_running_loop(), set()
        self._port.socket.setblocking(False)
        while True:
            try:
                accepted, (address, *_) = await loop.sock_accept(self._port.socket)
            except OSError:  # Out of file descriptors, or the peer has left already.
                await asyncio.sleep(0.05)
                continue
            if self._port.tls and not self._connections.may_shake_hands(address):
                accepted.close()
            else:
                task = asyncio.create_task(self._greet(http, accepted, address))
                greeting.add(task)
                task.add_done_callback(greeting.discard)
            # `sock_accept` does not yield while connections are queued.
            await asyncio.sleep(0)

    async def _greet(self, http: web.Server, accepted: socket.socket, address: str) -> None:
        self._connections.add(accepted, address)
        with contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(http, accepted, ssl=self._port.tls)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        signed = None
        try:
            header = request.headers.get(SIGNATURE_HEADER, "")
            signed = self._signatures.admit(request.method, request.raw_path, header)
            if carrier := request.get_extra_info("socket"):
                self._connections.vouch(carrier.fileno(), sender_of(signed))
            with self._counted(sender_of(signed)):
                response = web.Response(body=await self._answer(request, signed))
        except RequestRefused as refusal:
            self._refused(refusal.reason, signed.site if signed else None)
            response = web.Response(status=STATUS_CODES[refusal.reason], text=refusal.reason)
            response.headers[REFUSAL_HEADER] = refusal.reason
            if signed is None:
                response.force_close()
        response.headers[NONCE_HEADER] = self._signatures.nonce()
        response.headers["Cache-Control"] = "no-store, no-transform"
        response.headers["Server"] = "secure-fl"
        return response

    async def _answer(self, request: web.BaseRequest, signed: SignedRequest) -> bytes:
        body, bell = await _read_body(request, signed.size), self._bells[signed.site]
        if self._lobby and signed.path in Lobby.PATHS:
            return self._lobby.respond(signed, body)
        if self._board is None:
            raise RequestRefused("gone")
        if (response := respond(self._board, signed, body, not self._stop.is_set())) is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), limits.POLL_SECONDS)
            response = self._board.poll(signed.site).model_dump_json().encode()
        return response

    @contextlib.contextmanager
    def _counted(self, site: str) -> Iterator[None]:
        if self._under_way[site] >= limits.CONNECTIONS_A_SITE:
            raise RequestRefused("too_many")
        self._under_way[site] += 1
        try:
            yield
        finally:
            self._under_way[site] -= 1


async def _read_body(request: web.BaseRequest, size: int) -> bytes:
    """Read at most the `size` that was signed for. `Connections` cuts a body that is too slow."""
    chunks = []
    try:
        async for chunk in request.content.iter_any():
            if (size := size - len(chunk)) < 0:
                raise RequestRefused("too_large")
            chunks.append(chunk)
    except (web.RequestPayloadError, OSError):
        raise RequestRefused("malformed") from None
    return b"".join(chunks)
